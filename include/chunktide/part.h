#pragma once

#include <cstdint>

namespace chunktide {

// The state tensors that the engine stores for a weight.
enum class Part : uint8_t {
  kValue,     // The value that operators read, in the compute precision.
  kMaster,    // The fp32 master weight. kValue is its rounding.
  kGradient,  // Accumulated in the current step. Unscaled, and not yet clipped.
  kMoment1,   // Adam's exp_avg, or SGD's momentum_buffer.
  kMoment2,   // Adam's exp_avg_sq. With SGD it reads as zeros.
};

}  // namespace chunktide
