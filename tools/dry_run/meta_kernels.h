#pragma once

namespace chunktide::dry_run {

// PyTorch implements many meta kernels only in Python. This registers those that tools/models
// needs, and selects fused operators as on a GPU if `gpu`, or else as on the CPU.
void RegisterMetaKernels(bool gpu);

}  // namespace chunktide::dry_run
