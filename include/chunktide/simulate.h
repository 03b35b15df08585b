#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

namespace chunktide {

struct RecordedTrace;

// Each option defaults to its value in the traced training run.
struct SimulationOptions {
  std::optional<std::string> policy;  // One of EvictionPolicies().
  std::optional<int64_t> device_budget;
  std::optional<int64_t> host_budget;
  std::optional<int64_t> chunk_size;
  // For a single-rank trace: the world size and ZeRO stage. Each rank gets the traced batch.
  std::optional<int> ranks;
  std::optional<int> stage;
  std::filesystem::path profile;  // If not empty, the output directory for a simulated profile.
};

// The simulated result of the trace's last step.
struct Simulation {
  std::string policy;
  int64_t device_budget = 0;
  int64_t chunk_size = 0;
  int64_t bytes_to_device = 0;
  int64_t bytes_to_host = 0;
  int64_t bytes_to_ranks = 0;
  int64_t misses = 0;
  double stall_seconds = 0;
  double step_seconds = 0;
  // Lower bounds on the mean, for any policy that retains the same activations.
  int64_t least_bytes_to_device = 0;
  double least_step_seconds = 0;
};

// A trace file, which a profile writes. Errors are chunktide::Error.
class TraceFile {
 public:
  explicit TraceFile(const std::filesystem::path& path);

  // Replays the trace through the engine's chunk manager, planner and policies, on a model of the
  // machine that recorded it. Throws OutOfBudget if the trace does not fit the budgets.
  Simulation Simulate(const SimulationOptions& options = {}) const;

 private:
  std::shared_ptr<const RecordedTrace> recording_;
};

}  // namespace chunktide
