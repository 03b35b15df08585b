#pragma once

#include <cstdint>
#include <string>

namespace chunktide {

// The result of Engine::Step. Peaks and traffic cover the time since the previous update.
struct StepReport {
  bool boundary = false;  // False in mid-accumulation, when the other fields are not set.
  bool skipped = false;   // A gradient was not finite, so nothing was updated.
  int64_t step = 0;       // Accumulation boundaries so far, including skipped steps.
  double grad_norm = 0;   // Unscaled, before clipping.
  double lr = 0;          // Of the first parameter group.
  double loss_scale = 1;  // The scale of this step's gradients.
  int64_t device_peak_bytes = 0;
  int64_t host_peak_bytes = 0;
  int64_t bytes_to_device = 0;
  int64_t bytes_to_host = 0;
  int64_t bytes_to_ranks = 0;  // Sent from this rank to its peers.
  int64_t misses = 0;          // Accesses that needed an on-demand fetch.
  double stall_seconds = 0;    // The model thread's waits for copies, updates and collectives.

  // Device time by phase, if one of Config::reports needs it. forward_seconds includes updates.
  double forward_seconds = 0;
  double backward_seconds = 0;
  double step_seconds = 0;
};

struct LossScaleState {
  double scale = 1;
  int hysteresis = 0;       // Overflows remaining until the scale is halved.
  int64_t clean_steps = 0;  // Steps since the last overflow.
};

// The global step counters. Each weight also has its own: see Engine::UpdateCount.
struct Progress {
  int64_t steps = 0;    // Accumulation boundaries, including skipped steps.
  int64_t updates = 0;  // Steps that were not skipped. A schedule counts these.
  LossScaleState loss_scale;
  int64_t schedule_start = 0;  // The value of `updates` when the schedule last started.
};

// The placement of the model's state. docs/architecture.md explains the offload modes.
struct PlanReport {
  int64_t version = 0;  // Plans made so far. The first follows the first Backward.
  std::string device;
  int64_t device_budget = 0;
  int64_t host_budget = 0;
  int64_t chunk_size = 0;  // In elements.
  int64_t chunks = 0;
  double padding = 0;  // The fraction of chunk elements that belong to no tensor.

  int ranks = 1;
  int stage = 0;

  // Parameter counts by offload mode. From ZeRO stage 1 on, only this rank's shards are counted.
  int64_t resident = 0;  // No offload.
  int64_t parked = 0;    // Gradient offload.
  int64_t streamed = 0;  // Optimizer offload.
  int64_t cpu = 0;       // CPU update.
  int64_t frozen = 0;

  int64_t split = 0;   // Those of `cpu` with a two-phase update: moments are stored in backward.
  int64_t cached = 0;  // Parameters whose weights are evicted during a micro-batch.
  int64_t offloaded_input_bytes = 0;  // Checkpoint inputs that are offloaded to the host.
  int64_t regions = 0;                // Retainable checkpointed regions in a micro-batch.
  int64_t kept_regions = 0;           // Those whose activations are retained.
  int64_t activation_bytes = 0;       // The peak, including retained activations.
  int64_t device_bytes = 0;           // The planned peak, with activations.
  int64_t host_bytes = 0;
  double predicted_step_seconds = 0;  // Without collectives. Zero under an eviction policy.
  bool pageable = false;              // Pinning failed, so copies are slower.

  // Returns a human-readable summary of several lines.
  std::string ToString() const;
};

}  // namespace chunktide
