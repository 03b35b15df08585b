#include "command/simulate.h"

#include <algorithm>
#include <cmath>
#include <iostream>
#include <map>

#include "absl/strings/str_format.h"
#include "base/file.h"
#include "base/json.h"
#include "base/throw.h"
#include "chunktide/eviction.h"
#include "chunktide/simulate.h"
#include "command/console.h"
#include "report/chart.h"

namespace chunktide::command {
namespace {

using Rows = std::vector<Simulation>;

constexpr const char* kLowerBoundLabel = "lower bound";  // Replaces the policy name.

template <typename T>
std::vector<std::optional<T>> MakeSweepValues(const std::vector<T>& values) {
  if (values.empty()) return {std::nullopt};
  return {values.begin(), values.end()};
}

int64_t ParseByteCount(const std::string& text) { return OrThrow(ParseBytes(text)).count(); }

Rows SimulateSweep(const SweepOptions& options) {
  std::vector<int64_t> budgets(options.device_budgets.size());
  std::ranges::transform(options.device_budgets, budgets.begin(), ParseByteCount);
  const bool all_policies = std::ranges::count(options.policies, "all") > 0;
  const std::filesystem::path path = options.trace;
  const TraceFile trace(std::filesystem::is_directory(path) ? path / "trace.json" : path);

  Rows rows;
  std::vector<std::string> budget_errors;
  SimulationOptions simulation_options;
  if (!options.host_budget.empty()) {
    simulation_options.host_budget = ParseByteCount(options.host_budget);
  }
  for (const auto& chunk_size : MakeSweepValues(options.chunk_sizes)) {
    for (const auto& budget : MakeSweepValues(budgets)) {
      for (const auto& policy :
           MakeSweepValues(all_policies ? EvictionPolicies() : options.policies)) {
        std::tie(simulation_options.policy, simulation_options.device_budget,
                 simulation_options.chunk_size) = std::tie(policy, budget, chunk_size);
        try {
          rows.push_back(trace.Simulate(simulation_options));
        } catch (const OutOfBudget& error) {
          budget_errors.emplace_back(error.what());
        }
      }
    }
  }
  if (rows.empty()) throw OutOfBudget(budget_errors.back());
  budget_errors.erase(std::ranges::unique(budget_errors).begin(), budget_errors.end());
  for (const std::string& error : budget_errors) PrintWarning("a row is omitted: " + error);
  return rows;
}

bool IsSameGroup(const Simulation& a, const Simulation& b) {
  return a.device_budget == b.device_budget && a.chunk_size == b.chunk_size;
}

bool IsLastInGroup(const Rows& rows, size_t i) {
  return i + 1 == rows.size() || !IsSameGroup(rows[i], rows[i + 1]);
}

// The bound depends on which activations a policy retains. Returns the minimum over `member`'s
// group.
Simulation ComputeLowerBound(const Rows& rows, const Simulation& member) {
  Simulation bound = member;
  bound.policy = kLowerBoundLabel;
  bound.bytes_to_device = member.least_bytes_to_device;
  bound.step_seconds = member.least_step_seconds;
  for (const Simulation& row : rows) {
    if (!IsSameGroup(row, member)) continue;
    bound.bytes_to_device = std::min(bound.bytes_to_device, row.least_bytes_to_device);
    bound.step_seconds = std::min(bound.step_seconds, row.least_step_seconds);
  }
  return bound;
}

void PrintTable(const Rows& rows) {
  constexpr const char* kFormat = "%-12s %11s %10s %11s %11s %7s %10s %10s\n";
  const auto format_size = [](int64_t bytes) { return ToString(Bytes(bytes)); };
  const auto format_time = [](double seconds) { return absl::StrFormat("%.2f", seconds * 1e3); };
  absl::PrintF("Simulated: the trace's last step\n");
  absl::PrintF(kFormat, "policy", "budget", "chunk size", "to device", "to host", "misses",
               "stall (ms)", "step (ms)");
  for (size_t i = 0; i < rows.size(); ++i) {
    const Simulation& row = rows[i];
    absl::PrintF(kFormat, row.policy, format_size(row.device_budget),
                 std::to_string(row.chunk_size), format_size(row.bytes_to_device),
                 format_size(row.bytes_to_host), std::to_string(row.misses),
                 format_time(row.stall_seconds), format_time(row.step_seconds));
    if (!IsLastInGroup(rows, i)) continue;
    const Simulation bound = ComputeLowerBound(rows, row);
    absl::PrintF(kFormat, bound.policy, "", "", format_size(bound.bytes_to_device), "", "", "",
                 format_time(bound.step_seconds));
  }
}

void PrintJson(const Rows& rows) {
  Json::Value list;
  for (const Simulation& row : rows) {
    Json::Value& json = list.append(Json::objectValue);
    json["policy"] = row.policy;
    json["device_budget"] = row.device_budget;
    json["chunk_size"] = row.chunk_size;
    json["bytes_to_device"] = row.bytes_to_device;
    json["bytes_to_host"] = row.bytes_to_host;
    json["misses"] = row.misses;
    json["stall_s"] = row.stall_seconds;
    json["step_s"] = row.step_seconds;
    json["least_bytes_to_device"] = row.least_bytes_to_device;
    json["least_step_s"] = row.least_step_seconds;
  }
  std::cout << ToJson(list, /*indent=*/true) << '\n';
}

// Draws one line for each policy, against the device budget or the chunk size.
Chart DrawChart(const Rows& rows, bool by_chunk_size, const std::string& title,
                const std::string& unit, double (*get_value)(const Simulation&)) {
  const auto get_x = [&](const Simulation& row) {
    return by_chunk_size ? std::log2(row.chunk_size)
                         : Bytes(row.device_budget).ToDouble() / MiB(1).ToDouble();
  };
  std::map<std::string, std::vector<Chart::Point>> lines;
  for (size_t i = 0; i < rows.size(); ++i) {
    for (const Simulation& row :
         IsLastInGroup(rows, i) ? Rows{rows[i], ComputeLowerBound(rows, rows[i])} : Rows{rows[i]}) {
      lines[row.policy].push_back({get_x(row), get_value(row)});
    }
  }
  Chart chart(
      title + (by_chunk_size ? "" : ", with chunks of " + std::to_string(rows[0].chunk_size)),
      {by_chunk_size ? "log2 of the chunk size" : "device budget, MiB",
       0.97 * get_x(std::ranges::min(rows, {}, get_x)),
       1.03 * get_x(std::ranges::max(rows, {}, get_x))},
      {unit, 0, 1.06 * get_value(std::ranges::max(rows, {}, get_value))}, 320);
  size_t color_index = 0;
  for (auto& [name, points] : lines) {
    std::ranges::sort(points, {}, &Chart::Point::x);
    chart.DrawLine(points, Chart::GetColor(color_index), /*dashed=*/name == kLowerBoundLabel,
                   /*dots=*/true);
    chart.AddLegend(name, Chart::GetColor(color_index++));
  }
  return chart;
}

std::string RenderSvg(const Rows& all_rows) {
  const auto is_swept = [&](int64_t Simulation::* field) {
    return std::ranges::count(all_rows, all_rows[0].*field, field) != std::ssize(all_rows);
  };
  const bool by_chunk_size =
      is_swept(&Simulation::chunk_size) && !is_swept(&Simulation::device_budget);
  std::map<int64_t, Rows> panels;
  for (const Simulation& row : all_rows) panels[by_chunk_size ? 0 : row.chunk_size].push_back(row);
  std::string charts;
  int height = 0;
  for (const auto& [chunk_size, rows] : panels) {
    for (const Chart& chart :
         {DrawChart(rows, by_chunk_size, "Simulated step", "milliseconds",
                    [](const Simulation& row) { return row.step_seconds * 1e3; }),
          DrawChart(rows, by_chunk_size, "Host-to-device bytes per step", "MiB",
                    [](const Simulation& row) {
                      return Bytes(row.bytes_to_device).ToDouble() / MiB(1).ToDouble();
                    })}) {
      charts += chart.ToSvg(std::exchange(height, height + chart.height()));
    }
  }
  return absl::StrFormat(
      R"(<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d"><rect width="100%%" height="100%%" fill="#fff"/>%s</svg>)",
      Chart::kWidth, height, charts);
}

}  // namespace

void RunSimulateCommand(const SweepOptions& options) {
  if (!options.plot.empty() && !options.plot.ends_with(".svg")) {
    throw Error("--plot must end in .svg");
  }
  const Rows rows = SimulateSweep(options);
  options.json ? PrintJson(rows) : PrintTable(rows);
  if (!options.plot.empty()) OrThrow(ReplaceFile(options.plot, RenderSvg(rows)));
}

}  // namespace chunktide::command
