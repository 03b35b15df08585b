#pragma once

#include <cuda_runtime_api.h>

#include "kernel/args.h"

namespace chunktide {

cudaError_t LaunchOnGpu(cudaStream_t stream, const UpdateArgs& args);
cudaError_t LaunchOnGpu(cudaStream_t stream, const AccumulateArgs& args);
cudaError_t LaunchOnGpu(cudaStream_t stream, const SumArgs& args);

}  // namespace chunktide
