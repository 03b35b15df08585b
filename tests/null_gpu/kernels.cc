// Kernel launches on the null GPU. Only the kernels of cuda/kernels.cu can execute: their portable
// source runs for each thread of the launch's grid.

#include <cuda_runtime_api.h>

#include <array>
#include <map>
#include <string_view>

#include "kernel/portable.h"
#include "null_gpu/settings.h"

namespace chunktide::null_gpu {
namespace {

constexpr int kWarpSize = 32;

// Mangled names, by the address of the host stub. Written only while libraries are loaded.
std::map<const void*, std::string_view>& GetKernelNames() {
  static std::map<const void*, std::string_view> names;
  return names;
}

template <typename Args>
void RunNormKernel(const Args& args, int64_t thread_count) {
  VisitDtypes(args.dtypes, [&]<typename Weight, typename Gradient>(Weight, Gradient) {
    for (int64_t block = 0;
         block < thread_count / kWarpSize && block * kNormBlockSize < args.element_count; ++block) {
      alignas(16) std::array<float, kNormLaneCount> squares{};
      for (int thread = 0; thread < kWarpSize; ++thread) {
        portable::RunNormThread<Weight, Gradient>(args, block, thread, squares.data());
      }
      args.block_norms[block] = portable::SumLanes(squares.data());
    }
  });
}

void RunUpdateKernel(const UpdateArgs& args, int64_t thread_count) {
  VisitDtypes(args.dtypes, [&]<typename Weight, typename Gradient>(Weight, Gradient) {
    for (int64_t thread = 0; thread < thread_count; ++thread) {
      portable::RunUpdateThread<Weight, Gradient>(args, thread);
    }
  });
}

void RunSumKernel(const SumArgs& args, int64_t thread_count) {
  VisitDtypes(args, [&]<typename Source, typename Destination>(Source, Destination) {
    for (int64_t index = 0; index < std::min(thread_count, args.element_count); ++index) {
      portable::ScalarOps::Sum<Source, Destination>(args, index);
    }
  });
}

cudaError_t RunKernel(std::string_view name, int64_t thread_count, const void* args) {
  if (name.contains("SumKernel")) {
    RunSumKernel(*static_cast<const SumArgs*>(args), thread_count);
  } else if (name.contains("UpdateKernel")) {
    RunUpdateKernel(*static_cast<const UpdateArgs*>(args), thread_count);
  } else if (name.contains("TrustKernel")) {
    portable::ComputeTrustRatio(*static_cast<const UpdateArgs*>(args));
  } else if (name.contains("NormKernel") && name.contains("AccumulateArgs")) {
    RunNormKernel(*static_cast<const AccumulateArgs*>(args), thread_count);
  } else if (name.contains("NormKernel")) {
    RunNormKernel(*static_cast<const UpdateArgs*>(args), thread_count);
  } else {
    return cudaErrorInvalidDeviceFunction;
  }
  return cudaSuccess;
}

struct LaunchShape {
  dim3 grid;
  dim3 block;
};
thread_local LaunchShape launch_shape;

}  // namespace

// The calls that nvcc generates for `kernel<<<grid, block>>>(args)`.
// NOLINTBEGIN(*-identifier-naming, *-reserved-identifier, misc-use-internal-linkage)
extern "C" {

void __cudaRegisterFunction(void* /*module*/, const void* stub, const char* name) {
  if (IsExecuting() && std::string_view(name).contains("chunktide")) GetKernelNames()[stub] = name;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return cudaSuccess;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block) {
  launch_shape = {grid, block};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block) {
  *grid = launch_shape.grid;
  *block = launch_shape.block;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** args) {
  const auto name = GetKernelNames().find(kernel);
  if (name == GetKernelNames().end()) return cudaSuccess;
  return RunKernel(name->second, int64_t{grid.x} * block.x, args[0]);
}
}
// NOLINTEND(*-identifier-naming, *-reserved-identifier, misc-use-internal-linkage)

}  // namespace chunktide::null_gpu
