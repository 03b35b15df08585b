#pragma once

// The kernels' arithmetic over plain scalars: for CUDA, for the tails of SIMD loops, and for
// processors without a fused multiply-add instruction.

#include <cmath>
#include <cstdint>
#include <cstring>

#include "kernel/args.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define CT_LANE_FUNCTION __host__ __device__ __forceinline__
#else
#define CT_LANE_FUNCTION inline __attribute__((always_inline))
#endif

namespace chunktide::portable {

#ifdef __CUDACC__
using NativeFp16 = __half;
#else
using NativeFp16 = _Float16;
#endif

template <typename To, typename From>
CT_LANE_FUNCTION To BitCast(From source) {
  To destination;
  memcpy(static_cast<void*>(&destination), &source, sizeof destination);
  return destination;
}

// `N` lanes, which a GPU thread loads and stores with one instruction.
template <int N>
struct Lanes {
  template <typename T>
  struct __attribute__((aligned(sizeof(T) * N), may_alias)) Pack {
    T lane[N];  // NOLINT(modernize-avoid-c-arrays): std::array has no device functions.
  };
  using Floats = Pack<float>;
  using Words = Pack<uint32_t>;
  using Halves = Pack<uint16_t>;

  template <typename T, typename Function>
  static CT_LANE_FUNCTION Pack<T> MapLanes(Function function) {
    Pack<T> result;
    for (int i = 0; i < N; ++i) result.lane[i] = static_cast<T>(function(i));
    return result;
  }

  static CT_LANE_FUNCTION Floats Float(float x) {
    return MapLanes<float>([=](int) { return x; });
  }
  static CT_LANE_FUNCTION Words Word(uint32_t x) {
    return MapLanes<uint32_t>([=](int) { return x; });
  }
  static CT_LANE_FUNCTION Floats AsFloats(Words a) { return BitCast<Floats>(a); }
  static CT_LANE_FUNCTION Words AsWords(Floats a) { return BitCast<Words>(a); }

  static CT_LANE_FUNCTION Floats Load(const float* source) {
    return *reinterpret_cast<const Floats*>(source);
  }
  static CT_LANE_FUNCTION void Store(Floats a, float* destination) {
    *reinterpret_cast<Floats*>(destination) = a;
  }
  static CT_LANE_FUNCTION Words LoadWords(const uint16_t* source) {
    const Halves a = *reinterpret_cast<const Halves*>(source);
    return MapLanes<uint32_t>([&](int i) { return a.lane[i]; });
  }
  static CT_LANE_FUNCTION void StoreWords(Words a, uint16_t* destination) {
    *reinterpret_cast<Halves*>(destination) = MapLanes<uint16_t>([&](int i) { return a.lane[i]; });
  }
  static CT_LANE_FUNCTION Floats LoadFp16(const uint16_t* source) {
    const Halves a = *reinterpret_cast<const Halves*>(source);
    return MapLanes<float>([&](int i) { return BitCast<NativeFp16>(a.lane[i]); });
  }
  static CT_LANE_FUNCTION void StoreFp16(Floats a, uint16_t* destination) {
    *reinterpret_cast<Halves*>(destination) = MapLanes<uint16_t>(
        [&](int i) { return BitCast<uint16_t>(static_cast<NativeFp16>(a.lane[i])); });
  }
  static CT_LANE_FUNCTION Floats RoundToFp16(Floats a) {
    return MapLanes<float>([&](int i) { return static_cast<NativeFp16>(a.lane[i]); });
  }

  template <typename T>
  static CT_LANE_FUNCTION Pack<T> Add(Pack<T> a, Pack<T> b) {
    return MapLanes<T>([&](int i) { return a.lane[i] + b.lane[i]; });
  }
  static CT_LANE_FUNCTION Words Sub(Words a, Words b) {
    return MapLanes<uint32_t>([&](int i) { return a.lane[i] - b.lane[i]; });
  }
  static CT_LANE_FUNCTION Words And(Words a, Words b) {
    return MapLanes<uint32_t>([&](int i) { return a.lane[i] & b.lane[i]; });
  }
  static CT_LANE_FUNCTION Words ShiftLeft16(Words a) {
    return MapLanes<uint32_t>([&](int i) { return a.lane[i] << 16; });
  }
  static CT_LANE_FUNCTION Words ShiftRight16(Words a) {
    return MapLanes<uint32_t>([&](int i) { return a.lane[i] >> 16; });
  }

  static CT_LANE_FUNCTION Floats Mul(Floats a, Floats b) {
    return MapLanes<float>([&](int i) { return a.lane[i] * b.lane[i]; });
  }
  static CT_LANE_FUNCTION Floats Div(Floats a, Floats b) {
    return MapLanes<float>([&](int i) { return a.lane[i] / b.lane[i]; });
  }
  static CT_LANE_FUNCTION Floats Sqrt(Floats a) {
    return MapLanes<float>([&](int i) { return sqrtf(a.lane[i]); });
  }
  static CT_LANE_FUNCTION Floats Fma(Floats a, Floats b, Floats c) {
    return MapLanes<float>([&](int i) { return fmaf(a.lane[i], b.lane[i], c.lane[i]); });
  }
  static CT_LANE_FUNCTION Floats IfEqual(Floats a, Floats b, Floats if_true, Floats if_false) {
    return MapLanes<float>(
        [&](int i) { return a.lane[i] == b.lane[i] ? if_true.lane[i] : if_false.lane[i]; });
  }
  static CT_LANE_FUNCTION Floats Clamp(Floats a, Floats low, Floats high) {
    return MapLanes<float>(
        [&](int i) { return fminf(fmaxf(a.lane[i], low.lane[i]), high.lane[i]); });
  }
  static CT_LANE_FUNCTION Floats ZeroIfSmaller(Floats a, Floats limit) {
    return MapLanes<float>(
        [&](int i) { return fabsf(a.lane[i]) < limit.lane[i] ? 0.0F : a.lane[i]; });
  }
};

#include "kernel/elementwise_ops-inl.h"

using ScalarOps = ElementwiseOps<Lanes<1>>;

// Reduces a block's partial sums to its squared norm.
CT_LANE_FUNCTION float SumLanes(const float* squares) {
  double sum = 0;
  for (int lane = 0; lane < kNormLaneCount; ++lane) sum += squares[lane];
  return static_cast<float>(sum);
}

// LAMB's ratio of the weights' norm to the direction's.
CT_LANE_FUNCTION void ComputeTrustRatio(const UpdateArgs& args) {
  const int64_t block_count = (args.element_count + kNormBlockSize - 1) / kNormBlockSize;
  double weights = 0;
  double direction = 0;
  for (int64_t block = 0; block < block_count; ++block) {
    weights += args.block_norms[block];
    direction += args.block_norms[block_count + block];
  }
  const auto ratio = static_cast<float>(sqrt(weights / direction));
  *args.trust_ratio =
      weights == 0 || direction == 0
          ? 1
          : fminf(fmaxf(ratio, args.scalars.min_trust_ratio), args.scalars.max_trust_ratio);
}

CT_LANE_FUNCTION UpdateArgs ApplyTrustRatio(UpdateArgs args) {
  if (args.trust_ratio != nullptr) args.scalars.step_size *= *args.trust_ratio;
  return args;
}

// The work of one GPU thread is defined here so that tests can run it on a CPU.
inline constexpr int kThreadLaneCount = 4;

template <typename Weight, typename Gradient>
CT_LANE_FUNCTION void RunUpdateThread(const UpdateArgs& original_args, int64_t thread) {
  const UpdateArgs args = ApplyTrustRatio(original_args);
  const int64_t begin = thread * kThreadLaneCount;
  if (begin + kThreadLaneCount <= args.element_count) {
    ElementwiseOps<Lanes<kThreadLaneCount>>::Update<Weight, Gradient>(args, begin);
    return;
  }
  for (int64_t i = begin; i < args.element_count; ++i) ScalarOps::Update<Weight, Gradient>(args, i);
}

// `thread` is in [0, kNormLaneCount / kThreadLaneCount), and sets its lanes of `squares`.
template <typename Weight, typename Gradient, typename Args>
CT_LANE_FUNCTION void RunNormThread(const Args& args, int64_t block, int thread, float* squares) {
  using L = Lanes<kThreadLaneCount>;
  const int64_t block_end = (block + 1) * kNormBlockSize;
  const int64_t end = block_end < args.element_count ? block_end : args.element_count;
  const int first_lane = thread * kThreadLaneCount;
  L::Floats partial_sums = L::Float(0);
  int64_t i = block * kNormBlockSize + first_lane;
  for (; i + kThreadLaneCount <= end; i += kNormLaneCount) {
    ElementwiseOps<L>::AddSquares<Weight, Gradient>(args, i, partial_sums.lane);
  }
  L::Store(partial_sums, squares + first_lane);
  for (; i < end; ++i) {
    ScalarOps::AddSquares<Weight, Gradient>(args, i, squares + i % kNormLaneCount);
  }
}

}  // namespace chunktide::portable
