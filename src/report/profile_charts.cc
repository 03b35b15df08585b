#include "report/profile_charts.h"

#include <algorithm>
#include <format>
#include <numeric>

#include "report/chart.h"

namespace chunktide {
namespace {

// These bound the page's size, for any step time and any number of chunk groups.
constexpr int kColumnCount = 440;
constexpr int64_t kMaxRowCount = 300;

enum Category : uint8_t { kOptimizer, kWeights, kGradients, kInputs, kStaging, kActivations };
constexpr std::array kCategoryNames = {"optimizer state",   "weights", "gradients",
                                       "checkpoint inputs", "staging", "activations"};
using Usage = std::array<Bytes, kCategoryNames.size()>;
using TimeSpans = std::vector<std::pair<double, double>>;

Category GetCategory(const Profile& profile, BufferId buffer) {
  if (std::ranges::contains(profile.staging_buffers, buffer)) return kStaging;
  const auto owner = profile.owners.find(buffer);
  if (owner == profile.owners.end()) return kInputs;
  if (owner->second.state_type == StateType::kWeight) return kWeights;
  return owner->second.state_type == StateType::kGradient ? kGradients : kOptimizer;
}

Bytes SumUsage(const Usage& usage) { return std::ranges::fold_left(usage, Bytes(), std::plus()); }

Chart::Axis MakeTimeAxis(const Profile::StepWindow& step) {
  return {std::format("milliseconds into step {}", step.step), 0, step.seconds() * 1e3};
}

Chart::Point MakePoint(const Profile::StepWindow& step, double time, double y) {
  return {(time - step.begin) * 1e3, y};
}

// Returns, for each column, the usage of `tier` at the time of its highest total.
std::vector<Usage> SampleUsage(const Profile& profile, const Profile::StepWindow& step, Tier tier) {
  struct Change {
    double time;
    Category category;
    Bytes size;  // The new value for kActivations, and otherwise a difference.
  };
  std::vector<Change> changes;
  for (const ChunkManager::AllocationEvent& event : profile.changes) {
    if (event.tier != tier) continue;
    changes.push_back({event.time, GetCategory(profile, event.buffer), event.size});
  }
  const std::vector<RecordedCall>& calls = profile.recorded_trace.calls;
  for (const MemoryTracer::ComputeSpan& span : profile.compute) {
    if (tier != Tier::kDevice) break;
    // Chunks are evicted between compute spans, where activations are lowest, so peaks go mid-span.
    const double time = std::midpoint(span.begin, span.end);
    const RecordedCall& next_call = calls[std::min(span.call_index + 1, calls.size() - 1)];
    changes.push_back({time, kActivations, calls[span.call_index].peak_activations});
    changes.push_back({time, kActivations, next_call.activations});
  }
  std::ranges::stable_sort(changes, {}, &Change::time);

  std::vector<Usage> columns;
  Usage usage{};
  auto change = changes.begin();
  for (int column = 0; column <= kColumnCount; ++column) {
    const double end_time = step.begin + step.seconds() * column / kColumnCount;
    Usage peak = usage;
    for (; change != changes.end() && change->time <= end_time; ++change) {
      if (change->category == kActivations) usage[kActivations] = Bytes();
      usage[change->category] += change->size;
      if (SumUsage(usage) > SumUsage(peak)) peak = usage;
    }
    if (column > 0) columns.push_back(peak);
  }
  return columns;
}

// Draws `spans` in the row from `y` to `y + 1`. Gaps far below one pixel are filled.
void DrawSpans(Chart& chart, const Profile::StepWindow& step, const TimeSpans& spans, double y,
               const char* color) {
  const double max_gap = step.seconds() / (20 * kColumnCount);
  for (auto span = spans.begin(); span != spans.end();) {
    auto [begin, end] = *span;
    for (++span; span != spans.end() && span->first <= end + max_gap; ++span) {
      end = std::max(end, span->second);
    }
    chart.DrawBox(MakePoint(step, begin, y + 0.12), MakePoint(step, end, y + 0.88), color, "");
  }
}

}  // namespace

std::string RenderMemoryChart(const Profile& profile, const Profile::StepWindow& step, Tier tier) {
  const bool is_device = tier == Tier::kDevice;
  const RecordedTrace& trace = profile.recorded_trace;
  const Bytes budget = is_device ? trace.device_capacity : trace.host_capacity;
  const std::vector<Usage> columns = SampleUsage(profile, step, tier);
  const Bytes peak = SumUsage(std::ranges::max(columns, {}, SumUsage));
  // A budget far above the peak would compress the areas, so the axis then omits it.
  const Bytes top = budget < peak * 3 ? std::max(budget, peak) : peak;
  const auto to_y = [unit = top >= GiB(2) ? GiB(1) : MiB(1)](Bytes size) {
    return size.ToDouble() / unit.ToDouble();
  };
  const Chart::Axis time_axis = MakeTimeAxis(step);
  Chart chart(std::format("{} memory: peak {}, budget {}", is_device ? "Device" : "Host",
                          ToString(peak), ToString(budget)),
              time_axis, {top >= GiB(2) ? "GiB" : "MiB", 0, 1.06 * to_y(top)},
              is_device ? 290 : 210);

  // Each area extends down to the x axis, so the highest is drawn first.
  for (int category = kActivations; category >= 0; --category) {
    const auto is_unused = [&](const Usage& usage) { return usage[category] == Bytes(); };
    if (std::ranges::all_of(columns, is_unused)) continue;
    std::vector<Chart::Point> outline = {{time_axis.max, 0}, {0, 0}};
    for (int column = 0; const Usage& usage : columns) {
      const Bytes stacked = std::accumulate(usage.begin(), usage.begin() + category + 1, Bytes());
      outline.push_back({time_axis.max * column++ / (kColumnCount - 1), to_y(stacked)});
    }
    chart.DrawArea(outline, Chart::GetColor(category));
    chart.AddLegend(kCategoryNames[category], Chart::GetColor(category));
  }
  if (budget <= top) {
    chart.DrawLine({{0, to_y(budget)}, {time_axis.max, to_y(budget)}}, "#222", /*dashed=*/true);
    chart.AddLegend("budget", "#222");
  }
  return chart.ToSvg();
}

std::string RenderTimelineChart(const Profile& profile, const Profile::StepWindow& step) {
  struct Row {
    const char* name;
    size_t color_index;
    TimeSpans spans;
  };
  std::vector<Row> rows = {{"compute", 2}, {"stalls", 5}};
  for (const auto& span : profile.compute) rows[0].spans.emplace_back(span.begin, span.end);
  for (const auto& stall : step.stalls) rows[1].spans.emplace_back(stall.begin, stall.end());
  for (size_t queue = 0; queue < kQueueCount; ++queue) {
    TimeSpans spans;
    for (const FinishedJob& job : profile.jobs) {
      if (static_cast<size_t>(job.queue) != queue || job.end_time <= step.begin) continue;
      spans.emplace_back(job.start_time, job.end_time);
    }
    if (!spans.empty()) rows.push_back({kQueueNames[queue], 0, std::move(spans)});
  }
  auto y = static_cast<double>(rows.size());
  Chart chart("Timeline", MakeTimeAxis(step), {"", 0, y, /*ticks=*/false},
              90 + 22 * static_cast<int>(rows.size()));
  for (const auto& [name, color_index, spans] : rows) {
    DrawSpans(chart, step, spans, --y, Chart::GetColor(color_index));
    chart.DrawRowLabel(y + 0.5, name);
  }
  return chart.ToSvg();
}

std::string RenderResidencyChart(const Profile& profile, const Profile::StepWindow& step,
                                 StateType state_type) {
  const int64_t stride = CeilDiv(std::ssize(profile.group_tensors), kMaxRowCount);
  const auto row_count = static_cast<int>(CeilDiv(std::ssize(profile.group_tensors), stride));
  Chart chart(std::format("Residency of {}{}", GetStateLabel(state_type),
                          stride > 1 ? std::format(", for one chunk group in {}", stride) : ""),
              MakeTimeAxis(step),
              {"chunk groups, top to bottom", 0, static_cast<double>(row_count), /*ticks=*/false},
              90 + std::clamp(5 * row_count, 130, 300));
  constexpr std::array<std::pair<const char*, size_t>, 3> kLegend = {
      {{"device", 0}, {"host", 1}, {"both", 4}}};
  for (const auto& [name, color] : kLegend) chart.AddLegend(name, Chart::GetColor(color));

  struct Residency {
    double start_time = 0;
    PerTier<int> replica_counts;
  };
  IdVector<ChunkGroupId, Residency> residencies(profile.group_tensors.size());
  const auto draw_until = [&](ChunkGroupId group, double time) {
    const auto [start_time, counts] = residencies[group];
    residencies[group].start_time = time;
    const int tier_mask = (counts[Tier::kDevice] > 0 ? 1 : 0) | (counts[Tier::kHost] > 0 ? 2 : 0);
    if (tier_mask == 0 || group.index() % stride != 0 || time <= step.begin) return;
    const auto& [name, color] = kLegend[tier_mask - 1];
    const int y = row_count - static_cast<int>(group.index() / stride);
    chart.DrawBox(MakePoint(step, start_time, y - 1), MakePoint(step, time, y),
                  Chart::GetColor(color), profile.GetName(group) + ": " + name);
  };
  for (const ChunkManager::AllocationEvent& event : profile.changes) {
    const auto owner = profile.owners.find(event.buffer);
    if (owner == profile.owners.end() || owner->second.state_type != state_type) continue;
    draw_until(owner->second.group, event.time);
    residencies[owner->second.group].replica_counts[event.tier] += event.size > Bytes() ? 1 : -1;
  }
  for (const ChunkGroupId group : residencies.ids()) draw_until(group, step.end);
  return chart.ToSvg();
}

}  // namespace chunktide
