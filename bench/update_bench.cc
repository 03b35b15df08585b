// Compares the CPU update with PyTorch's, with the memory bandwidth, and with both phases of a
// two-phase update. They alternate on the same threads, and the counters are ratios of median
// times.

#include <ATen/Parallel.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <ATen/ops/randn.h>
#include <benchmark/benchmark.h>

#include <cstring>
#include <thread>

#include "backend/host_backend.h"
#include "base/system.h"
#include "base/throw.h"
#include "kernel/cpu.h"
#include "optim/optimizer.h"
#include "plan/planner_input.h"
#include "timing.h"

namespace chunktide::bench {
namespace {

const Hyperparameters kGroup{.lr = 1e-4, .weight_decay = 0.1};

// Allocates every array in huge pages, as the engine does.
class ArrayAllocator {
 public:
  explicit ArrayAllocator(int thread_count)
      : backend_({.host_capacity = GetAvailableMemory(), .thread_count = thread_count}) {}

  at::Tensor AllocateRandom(int64_t element_count, at::ScalarType type) {
    const Bytes size(element_count * static_cast<int64_t>(c10::elementSize(type)));
    at::Tensor array = at::from_blob(
        buffers_.emplace_back(OrThrow(backend_.budget(Tier::kHost).Allocate(size))).data(),
        {element_count}, type);
    const at::Tensor pattern = at::randn({1 << 12}).abs_();
    array.view({-1, pattern.numel()}).copy_(pattern);
    return array;
  }
  ThreadPool& thread_pool() { return backend_.thread_pool(); }

 private:
  HostBackend backend_;
  std::vector<Allocation> buffers_;
};

// Reads and writes each byte once, with the widest vectors that the processor has.
__attribute__((target_clones("avx512f", "avx2", "default"))) void IncrementElements(int32_t* data,
                                                                                    int64_t begin,
                                                                                    int64_t end) {
  for (int64_t i = begin; i < end; ++i) ++data[i];
}

void MeasureUpdate(benchmark::State& state, Precision precision, at::ScalarType type) {
  const int64_t element_count = state.range(0);
  const int thread_count = static_cast<int>(state.range(1));
  const StateDtypes dtypes{precision, precision};
  at::set_num_threads(thread_count);
  ArrayAllocator arrays(thread_count);

  const at::Tensor gradient = arrays.AllocateRandom(element_count, type);
  const at::Tensor weight = arrays.AllocateRandom(element_count, type);
  const at::Tensor moment1 = arrays.AllocateRandom(element_count, at::kFloat);
  const at::Tensor moment2 = arrays.AllocateRandom(element_count, at::kFloat);
  const at::Tensor master = arrays.AllocateRandom(
      element_count, precision == Precision::kFp16 ? at::kFloat : at::kBFloat16);
  const UpdateArgs args{dtypes,
                        ComputeScalars(kGroup, 100, {.gradient_scale = 0.5}),
                        element_count,
                        gradient.data_ptr(),
                        weight.data_ptr(),
                        master.data_ptr(),
                        moment1.data_ptr<float>(),
                        moment2.data_ptr<float>()};

  // PyTorch's best case: no allocation, and the scaling folded into the fused kernel.
  const at::Tensor fp32_gradient =
      type == at::kFloat ? gradient : arrays.AllocateRandom(element_count, at::kFloat);
  const at::Tensor fp32_weight =
      type == at::kFloat ? weight : arrays.AllocateRandom(element_count, at::kFloat);
  const auto run_pytorch = [&] {
    fp32_gradient.copy_(gradient);
    at::_fused_adamw_({fp32_weight}, {fp32_gradient}, {moment1}, {moment2}, {},
                      {at::full({}, 100.0)}, kGroup.lr, kGroup.beta1, kGroup.beta2,
                      kGroup.weight_decay, kGroup.eps, /*amsgrad=*/false, /*maximize=*/false,
                      /*grad_scale=*/at::full({}, 1.0001));
    weight.copy_(fp32_weight);
  };

  // The same traffic as RunOnCpu: half reads and half writes.
  const Bytes traffic = GetUpdateTraffic(dtypes) * element_count;
  const at::Tensor stream = arrays.AllocateRandom(traffic.count() / 8, at::kInt);
  const auto run_streaming = [&, data = stream.data_ptr<int32_t>()] {
    arrays.thread_pool().ParallelFor(stream.numel(), 1 << 18, [=](int64_t begin, int64_t end) {
      IncrementElements(data, begin, end);
    });
  };

  std::vector<double> update_seconds;
  std::vector<double> pytorch_seconds;
  std::vector<double> streaming_seconds;
  std::vector<double> master_phase_seconds;
  std::vector<double> moment_phase_seconds;
  const auto time_phase = [&](UpdatePhase phase) {
    UpdateArgs phase_args = args;
    phase_args.phase = phase;
    return MeasureSeconds([&] { RunOnCpu(arrays.thread_pool(), phase_args); });
  };
  for ([[maybe_unused]] auto iteration : state) {
    pytorch_seconds.push_back(MeasureSeconds(run_pytorch));
    // OpenMP's threads spin for a while after their loop, on the cores that the next measurement
    // needs.
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    streaming_seconds.push_back(MeasureSeconds(run_streaming));
    update_seconds.push_back(time_phase(UpdatePhase::kUpdate));
    master_phase_seconds.push_back(time_phase(UpdatePhase::kMaster));
    moment_phase_seconds.push_back(time_phase(UpdatePhase::kMoments));
    state.SetIterationTime(update_seconds.back());
  }
  state.counters["GB/s"] = traffic.ToDouble() / ComputeMedian(update_seconds) / 1e9;
  state.counters["vs_pytorch"] = ComputeMedian(pytorch_seconds) / ComputeMedian(update_seconds);
  state.counters["of_streaming"] = ComputeMedian(streaming_seconds) / ComputeMedian(update_seconds);
  state.counters["master_phase"] =
      ComputeMedian(master_phase_seconds) / ComputeMedian(update_seconds);
  state.counters["moment_phase"] =
      ComputeMedian(moment_phase_seconds) / ComputeMedian(update_seconds);
}

void ConfigureSizes(benchmark::internal::Benchmark* benchmark) {
  benchmark->ArgNames({"elements", "threads"})
      ->ArgsProduct({{1 << 24, 1 << 27}, {1, GetAvailableCoreCount()}});
  benchmark->Iterations(11)->UseManualTime()->Unit(benchmark::kMillisecond);
}

BENCHMARK_CAPTURE(MeasureUpdate, bf16, Precision::kBf16, at::kBFloat16)->Apply(ConfigureSizes);
BENCHMARK_CAPTURE(MeasureUpdate, fp16, Precision::kFp16, at::kHalf)->Apply(ConfigureSizes);
BENCHMARK_CAPTURE(MeasureUpdate, fp32, Precision::kFp32, at::kFloat)->Apply(ConfigureSizes);

}  // namespace
}  // namespace chunktide::bench
