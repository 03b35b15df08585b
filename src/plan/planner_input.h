#pragma once

#include <optional>

#include "backend/machine_bandwidths.h"
#include "chunk/layout.h"
#include "optim/update_jobs.h"
#include "trace/trace.h"

namespace chunktide {

// Everything that a plan depends on.
struct PlannerInput {
  struct ChunkGroup {
    int64_t element_count = 0;
    bool trainable = true;
    bool cpu_embedding = false;  // Its rows are read on the host, so the CPU updates it.
    // For a shard: the group into which it is all-gathered after each update.
    std::optional<ChunkGroupId> unsharded_group;
  };

  IdVector<ChunkGroupId, ChunkGroup> groups;
  UpdateTraits update;
  Trace trace;
  int micro_batch_count = 1;
  MachineBandwidths machine;

  Bytes device_capacity;
  Bytes host_capacity;
  Bytes device_granularity{1};
  Bytes host_granularity{1};
  Bytes device_staging;  // Needed by kGradientOffload and kOptimizerOffload.
  Bytes host_staging;    // Needed to accumulate gradients on the host.

  bool offload_optimizer = true;
  bool offload_weights = true;
  std::optional<StatePlacement> forced_mode;  // Applies to every trainable chunk group.
  Bytes min_activations;                      // A lower bound on each event's activations.
  std::optional<Bytes> max_device_state;

  Bytes GetActivationBytes(int event_index) const {
    return std::max(trace.events[event_index].activations, min_activations);
  }

  Bytes GetStateBytes(ChunkGroupId group, StateType type) const {
    return GetElementSize(update.dtypes, type) * groups[group].element_count;
  }
  Bytes RoundUpForDevice(Bytes size) const { return RoundUp(size, device_granularity); }
  Bytes RoundUpForHost(Bytes size) const { return RoundUp(size, host_granularity); }

  // The master weights and the moments, each rounded up to `granularity`.
  Bytes GetOptimizerBytes(ChunkGroupId group, Bytes granularity) const {
    return RoundUp(GetStateBytes(group, StateType::kMaster), granularity) +
           RoundUp(GetStateBytes(group, StateType::kMoment1), granularity) +
           RoundUp(GetStateBytes(group, StateType::kMoment2), granularity);
  }
};

}  // namespace chunktide
