#include "cuda/kernels.h"
#include "kernel/portable.h"

namespace chunktide {
namespace {

constexpr int kBlockSize = 256;
// One warp computes each block of the norm.
constexpr int kWarpSize = kNormLaneCount / portable::kThreadLaneCount;
constexpr int kWarpsPerBlock = kBlockSize / kWarpSize;
static_assert(kWarpSize == 32);

unsigned GetGridSize(int64_t element_count, int64_t elements_per_block) {
  return static_cast<unsigned>((element_count + elements_per_block - 1) / elements_per_block);
}

template <typename Weight, typename Gradient>
__global__ void UpdateKernel(const UpdateArgs args) {
  portable::RunUpdateThread<Weight, Gradient>(args, int64_t{blockIdx.x} * kBlockSize + threadIdx.x);
}

template <typename Source, typename Destination>
__global__ void SumKernel(const SumArgs args) {
  const int64_t i = int64_t{blockIdx.x} * kBlockSize + threadIdx.x;
  if (i < args.element_count) portable::ScalarOps::Sum<Source, Destination>(args, i);
}

__global__ void TrustKernel(const UpdateArgs args) { portable::ComputeTrustRatio(args); }

template <typename Weight, typename Gradient, typename Args>
__global__ void NormKernel(const Args args) {
  __shared__ __align__(16) float squares[kWarpsPerBlock][kNormLaneCount];
  const int warp = threadIdx.x / kWarpSize;
  const int thread = threadIdx.x % kWarpSize;
  const int64_t block = int64_t{blockIdx.x} * kWarpsPerBlock + warp;
  if (block * kNormBlockSize >= args.element_count) return;
  portable::RunNormThread<Weight, Gradient>(args, block, thread, squares[warp]);
  __syncwarp();
  if (thread == 0) args.block_norms[block] = portable::SumLanes(squares[warp]);
}

template <typename Args>
cudaError_t LaunchNorm(cudaStream_t stream, const Args& args) {
  VisitDtypes(args.dtypes, [&](auto weight, auto gradient) {
    NormKernel<decltype(weight), decltype(gradient)>
        <<<GetGridSize(args.element_count, kWarpsPerBlock * kNormBlockSize), kBlockSize, 0,
           stream>>>(args);
  });
  return cudaGetLastError();
}

}  // namespace

cudaError_t LaunchOnGpu(cudaStream_t stream, const UpdateArgs& args) {
  if (args.element_count == 0) return cudaSuccess;
  if (args.phase == UpdatePhase::kTrustRatio) {
    TrustKernel<<<1, 1, 0, stream>>>(args);
    return cudaGetLastError();
  }
  if (args.phase != UpdatePhase::kUpdate) return LaunchNorm(stream, args);
  VisitDtypes(args.dtypes, [&](auto weight, auto gradient) {
    UpdateKernel<decltype(weight), decltype(gradient)>
        <<<GetGridSize(args.element_count, kBlockSize * portable::kThreadLaneCount), kBlockSize, 0,
           stream>>>(args);
  });
  return cudaGetLastError();
}

cudaError_t LaunchOnGpu(cudaStream_t stream, const AccumulateArgs& args) {
  return args.element_count == 0 ? cudaSuccess : LaunchNorm(stream, args);
}

cudaError_t LaunchOnGpu(cudaStream_t stream, const SumArgs& args) {
  if (args.element_count == 0) return cudaSuccess;
  VisitDtypes(args, [&](auto source, auto destination) {
    SumKernel<decltype(source), decltype(destination)>
        <<<GetGridSize(args.element_count, kBlockSize), kBlockSize, 0, stream>>>(args);
  });
  return cudaGetLastError();
}

}  // namespace chunktide
