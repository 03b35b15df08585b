#pragma once

#include <vector>

#include "plan/planner_input.h"

namespace chunktide {

// A schedule of a step's transfers. It affects only speed: no result depends on following it.
struct Plan {
  // The h2d copy of `item` is issued at event `start`, for its use at event `use`.
  struct Prefetch {
    ItemId item;
    int start = 0;
    int use = 0;
    bool operator==(const Prefetch&) const = default;
  };

  IdVector<ChunkGroupId, StatePlacement> offload_modes;
  IdVector<ChunkGroupId, bool> starts_on_device;  // Whether the weights stay between micro-batches.
  std::vector<bool> evict_after;                  // For each event: evict its item on release.
  std::vector<Prefetch> prefetches;               // Sorted by `start`.

  double min_prefetch_probability = 0;  // The item of a less probable use is fetched on demand.
  bool on_demand = false;  // An eviction policy decides, and only `offload_modes` applies.

  bool operator==(const Plan&) const = default;
};

}  // namespace chunktide
