#pragma once

#include "chunk/chunk_manager.h"
#include "plan/planner_input.h"

// Both functions use only free memory within the budgets, and at most an eighth of `state_size`.
namespace chunktide {

// Measures MachineBandwidths::device_update, the only bandwidth that a resident step depends on.
absl::StatusOr<double> MeasureDeviceUpdate(ChunkManager& chunks, StateDtypes dtypes,
                                           Bytes state_size);
// Measures the interconnect and both updates, alone and concurrently, in tens of milliseconds.
absl::StatusOr<MachineBandwidths> MeasureMachine(ChunkManager& chunks, StateDtypes dtypes,
                                                 Bytes state_size);

}  // namespace chunktide
