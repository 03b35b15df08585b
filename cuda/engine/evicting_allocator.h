#pragma once

namespace chunktide {

// Wraps PyTorch's CUDA allocator, so that the engines evict chunks for an allocation that does not
// fit. Without an engine it only forwards. Idempotent. Throws unless the backend is "native".
void InstallEvictingAllocator();

}  // namespace chunktide
