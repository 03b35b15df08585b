#pragma once

// The kernels on the CPU: multithreaded, with the best SIMD target that the processor supports.

#include "base/thread_pool.h"
#include "kernel/args.h"

namespace chunktide {

void RunOnCpu(ParallelExecutor& executor, const UpdateArgs& args);
void RunOnCpu(ParallelExecutor& executor, const AccumulateArgs& args);
void RunOnCpu(ParallelExecutor& executor, const SumArgs& args);

// The conversions below read and write state outside a step, on the calling thread.
// Between fp32 values and the weights and masters that store them, laid out as in UpdateArgs.
void JoinMasters(Precision dtype, const void* weight, const void* master, int64_t count,
                 float* values);
void SplitMasters(Precision dtype, const float* values, int64_t count, void* weight, void* master);

// Between fp32 values and values of `dtype`.
void ToFloat(Precision dtype, const void* source, int64_t count, float* destination);
void FromFloat(Precision dtype, const float* source, int64_t count, void* destination);

}  // namespace chunktide
