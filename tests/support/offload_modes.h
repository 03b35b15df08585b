#pragma once

#include <array>

#include "optim/state_placement.h"

namespace chunktide {

inline constexpr std::array kTrainableOffloadModes = {
    offload_mode::kResident, offload_mode::kGradientOffload, offload_mode::kOptimizerOffload,
    offload_mode::kCpuUpdate, offload_mode::kTwoPhaseCpuUpdate};

}  // namespace chunktide
