#pragma once

#include <optional>
#include <vector>

#include "runtime/plan_executor.h"
#include "trace/drift_detector.h"

namespace chunktide {

struct RuntimeContext;

// Planner inputs that a Config cannot express.
struct RuntimeOptions {
  // For every trainable chunk group. By default the planner chooses.
  std::optional<StatePlacement> offload_mode;
  // By default they are measured.
  std::optional<MachineBandwidths> machine;
  // Whether host buffers take this machine's RAM, so that its available memory limits plans too.
  bool uses_physical_memory = true;
};

// Memory that a ParameterStore uses outside the plan.
struct UnplannedMemory {
  Bytes host_bytes;
  // Chunk groups whose gradient buffers are placed together in one tier, and their total size.
  std::vector<ChunkGroupId> gradient_groups;
  Bytes gradient_bytes;
};

// Decides when to plan, builds the planner's input, and installs the result in the PlanExecutor.
// Thread-compatible.
class PlanManager {
 public:
  // The members of `context` that are declared before this one must be initialized.
  explicit PlanManager(RuntimeContext& context);

  void set_unplanned_memory(UnplannedMemory memory) { unplanned_ = std::move(memory); }
  void set_micro_batch_count(int count) { micro_batch_count_ = count; }

  // Rejects state that exceeds the budgets even without activations, and selects the tiers of
  // loaded weights.
  absl::Status Prepare();
  // Whether the next micro-batch's trace must include times.
  bool NeedsTiming() const;
  // Call after each micro-batch. Fails only if there is still no plan afterwards.
  absl::Status UpdatePlan(Trace trace);
  // They are measured once, when first needed.
  absl::StatusOr<MachineBandwidths> GetBandwidths();

 private:
  PlannerInput BuildPlannerInput(Trace trace) const;
  Bytes GetHostCapacity(const Trace& trace) const;
  bool GrowFragmentationMargin();
  absl::Status Replan(Trace trace, std::string_view reason);
  absl::StatusOr<ActivePlan> SearchPlan(PlannerInput input);
  absl::StatusOr<double> GetDeviceUpdateBandwidth();
  Tier GetUnplannedGradientTier(bool resident) const;

  RuntimeContext& context_;
  const Config& config_;
  ModelState& state_;
  ChunkManager& chunks_;
  std::optional<MachineBandwidths> machine_;
  UnplannedMemory unplanned_;
  std::optional<double> device_update_bandwidth_;  // The only one that a resident plan measures.
  DriftDetector drift_detector_;
  int micro_batch_count_;
  Bytes fragmentation_margin_;  // Device memory that plans leave free, beyond the allocator's own.
  int fragmented_batch_count_ = 0;  // Consecutive micro-batches in which fragmentation evicted.
  bool on_demand_ = false;
};

}  // namespace chunktide
