#include <algorithm>
#include <format>
#include <ranges>

#include "report/chart.h"
#include "report/profile_charts.h"

namespace chunktide {
namespace {

constexpr int kMaxStallRows = 10;

// The Content-Security-Policy forbids JavaScript and requests, whatever a tensor's name contains.
constexpr const char* kHead = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>chunktide profile</title>
<style>
body { font: 15px/1.45 sans-serif; color: #222; background: #fff; max-width: 1000px; margin: 20px auto; padding: 0 16px }
h1 { font-size: 22px; margin: 0 } h2 { font-size: 17px; margin: 22px 0 6px }
p, ul { margin: 6px 0 } svg { display: block; max-width: 100%; height: auto; margin-top: 10px }
rect { shape-rendering: crispEdges } pre { overflow-x: auto; font-size: 13px }
dl { display: flex; flex-wrap: wrap; gap: 8px 34px; margin: 12px 0 } dt { color: #555; font-size: 13px }
dd { margin: 0; font-size: 20px; font-weight: 600 }
table { border-collapse: collapse; width: 100% } th, td { text-align: left; padding: 3px 14px 3px 0; border-bottom: 1px solid #e4e4e4 }
td { overflow-wrap: anywhere } .n { text-align: right; white-space: nowrap }
</style>
)";

std::string FormatDuration(double seconds) {
  return seconds >= 1 ? std::format("{:.2f} s", seconds) : std::format("{:.3g} ms", seconds * 1e3);
}

std::string RenderSummary(const Profile& profile, const Profile::StepWindow& step) {
  PerTier<Bytes> traffic;
  for (const FinishedJob& job : profile.jobs) {
    if (job.end_time <= step.begin || job.end_time > step.end) continue;
    if (job.queue == QueueId::kH2d) traffic[Tier::kDevice] += job.info.bytes;
    if (job.queue == QueueId::kD2h) traffic[Tier::kHost] += job.info.bytes;
  }
  std::string html = profile.simulated ? "<p><b>Simulated</b>, not measured"
                                       : "<p>Measured on " + EscapeHtml(profile.plan.device);
  html += ".</p>\n<dl>";
  for (const auto& [name, value] : {std::pair("Step", FormatDuration(step.seconds())),
                                    {"Compute", FormatDuration(step.compute_seconds)},
                                    {"Stalls", FormatDuration(step.stall_seconds)},
                                    {"Host to device", ToString(traffic[Tier::kDevice])},
                                    {"Device to host", ToString(traffic[Tier::kHost])}}) {
    html += std::format("<div><dt>{}</dt><dd>{}</dd></div>", name, value);
  }
  return html + "</dl>\n";
}

std::string RenderStallTable(Profile::StepWindow step) {
  if (step.stalls.empty()) return "<p>The step has no stalls.</p>\n";
  std::ranges::stable_sort(step.stalls, std::greater(), &Profile::Stall::seconds);
  std::string html = "<table><tr><th class=n>Duration<th class=n>Start<th>Waiting for<th>Tensor\n";
  for (const auto& [begin, seconds, cause, tensor] :
       step.stalls | std::views::take(kMaxStallRows)) {
    html += std::format("<tr><td class=n>{}<td class=n>{}<td>{}<td>{}\n", FormatDuration(seconds),
                        FormatDuration(std::max(begin - step.begin, 0.0)), EscapeHtml(cause),
                        EscapeHtml(tensor));
  }
  return html + "</table>\n";
}

}  // namespace

std::string RenderReportPage(const Profile& profile) {
  const Profile::StepWindow step = profile.GetLastStep();
  const auto [bottleneck, advice] = DiagnoseProfile(profile);
  std::string page = kHead;
  page += std::format("<h1>Step {} is limited by {}</h1>\n", step.step, EscapeHtml(bottleneck));
  page += RenderSummary(profile, step);
  page += RenderMemoryChart(profile, step, Tier::kDevice);
  page += RenderMemoryChart(profile, step, Tier::kHost);
  page += RenderTimelineChart(profile, step) + "<h2>Recommendations</h2>\n<ul>";
  for (const std::string& sentence : advice) page += "<li>" + EscapeHtml(sentence) + "\n";
  page += "</ul>\n<h2>Longest stalls</h2>\n" + RenderStallTable(step);
  page += "<h2>Residency of each chunk group</h2>\n";
  page += "<p>The color shows the memory tier. Hover over a row to see its tensor.</p>\n";
  for (const StateType type : {StateType::kWeight, StateType::kGradient, StateType::kMoment1}) {
    page += RenderResidencyChart(profile, step, type);
  }
  page += "<h2>Plan</h2>\n<pre>";
  for (const auto line : std::views::split(profile.plan.ToString(), '\n')) {
    page += EscapeHtml(std::string_view(line)) + "\n";
  }
  return page + "</pre>\n</html>\n";
}

}  // namespace chunktide
