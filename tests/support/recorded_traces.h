#pragma once

#include <numeric>
#include <random>
#include <vector>

#include "trace/recorded_trace.h"

// Synthetic traces. Each function is deterministic.
namespace chunktide {

// The bandwidths of a machine with an H100, PCIe 5 and 16 cores.
inline constexpr MachineBandwidths kH100Bandwidths{39e9, 41e9, 46e9, 86e9, 100e9, 2990e9, 80e9};

// A bf16 model whose forward uses the tensors `get_uses(step)` in order. Backward uses them in
// reverse. A use takes `seconds` per element in forward, and twice that in backward.
RecordedTrace MakeRecordedTrace(const std::vector<int64_t>& sizes, int step_count, double seconds,
                                auto get_uses) {
  using enum RecordedCall::Type;
  RecordedTrace trace{
      .device_capacity = GiB(1000), .host_capacity = GiB(1000), .machine = kH100Bandwidths};
  trace.config.precision = Precision::kBf16;
  for (const int64_t size : sizes) {
    trace.tensors.Add({"tensor" + std::to_string(trace.tensors.size()), size});
  }
  const auto add_call = [&](RecordedCall::Type type, int tensor = 0, double element_seconds = 0,
                            Bytes activations = Bytes()) {
    trace.calls.push_back(
        {type, tensor, type == kAcquire ? 1 : 0, type == kAcquire ? Bytes() : activations,
         type == kGradient ? Bytes() : activations,
         static_cast<int64_t>(element_seconds * 1e9 * static_cast<double>(sizes[tensor]))});
  };
  for (int step = 0; step < step_count; ++step) {
    const std::vector<int> order = get_uses(step);
    for (const int tensor : order) {
      add_call(kAcquire, tensor, seconds);
      add_call(kRelease, tensor);
    }
    add_call(kBackward);
    for (auto tensor = order.rbegin(); tensor != order.rend(); ++tensor) {
      const Bytes gradient(2 * sizes[*tensor]);
      add_call(kAcquire, *tensor, 2 * seconds, gradient);
      add_call(kRelease, *tensor, 0, gradient);
      if (std::find(tensor + 1, order.rend(), *tensor) == order.rend()) {
        add_call(kGradient, *tensor, 0, gradient);
      }
    }
    add_call(kEndBackward);
    add_call(kStep);
  }
  return trace;
}

enum class ModelFamily : uint8_t { kDense, kShared, kExperts };

inline RecordedTrace MakeRandomTrace(ModelFamily family, uint64_t seed) {
  std::mt19937_64 random(seed);
  const auto tensor_count = static_cast<int>(10 * (3 + random() % 8));
  std::vector<int64_t> sizes(tensor_count);
  for (int64_t& size : sizes) size = static_cast<int64_t>(1 + random() % 4) << 22;
  const double seconds = 2 * static_cast<double>(512 << (random() % 6)) / 6e14;
  return MakeRecordedTrace(
      sizes, family == ModelFamily::kExperts ? 24 : 6, seconds, [&](int /*step*/) {
        std::vector<int> order;
        for (int tensor = 0; tensor < tensor_count; ++tensor) {
          // kExperts: 8 of each 10 tensors are experts. kShared: each 10 are used 3 times.
          if (family != ModelFamily::kExperts || tensor % 10 < 2 || random() % 2 == 0) {
            order.push_back(tensor);
          }
          for (int repeat = 0; family == ModelFamily::kShared && tensor % 10 == 9 && repeat < 20;
               ++repeat) {
            order.push_back(tensor - 9 + repeat % 10);
          }
        }
        return order;
      });
}

// Returns a working set plus 1/8 to 30/8 of the weights' size, depending on `seed`.
inline int64_t ChooseDeviceBudget(const RecordedTrace& trace, uint64_t seed) {
  int64_t weight_bytes = 0;
  for (const TensorSpec& tensor : trace.tensors) weight_bytes += 2 * tensor.element_count;
  return MiB(160).count() + weight_bytes * std::array{1, 3, 6, 12, 30}[seed % 5] / 8;
}

// Returns the mean of the second half of `values`, since steps with experts vary widely.
inline double ComputeSteadyStateMean(const std::vector<double>& values) {
  const auto half = std::ssize(values) / 2;
  return std::accumulate(values.end() - half, values.end(), 0.0) / static_cast<double>(half);
}

}  // namespace chunktide
