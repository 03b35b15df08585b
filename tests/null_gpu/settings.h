#pragma once

#include <cstddef>
#include <cstdlib>

namespace chunktide::null_gpu {

// If NULL_GPU_EXECUTE is set, copies and chunktide's own kernels run on the calling thread.
// Otherwise device memory is never touched, so it costs no RAM, and it reads as zeros.
inline bool IsExecuting() {
  static const bool kIsExecuting = std::getenv("NULL_GPU_EXECUTE") != nullptr;
  return kIsExecuting;
}

inline size_t GetTotalBytes() {
  const char* gibibytes = std::getenv("NULL_GPU_GIB");
  return static_cast<size_t>((gibibytes != nullptr ? std::strtod(gibibytes, nullptr) : 79) *
                             0x1p30);
}

}  // namespace chunktide::null_gpu
