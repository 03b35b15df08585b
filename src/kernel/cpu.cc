#include "kernel/cpu.h"

#include <algorithm>
#include <array>

#include "hwy/cache_control.h"
#include "kernel/portable.h"

// Highway compiles the rest of this file once for each SIMD target.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernel/cpu.cc"
#include "hwy/foreach_target.h"
// This must come after foreach_target.h.
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace chunktide::HWY_NAMESPACE {
namespace {

#if HWY_NATIVE_FMA && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
namespace hn = hwy::HWY_NAMESPACE;

struct Lanes {
  using FloatTag = hn::CappedTag<float, 16>;
  using WordTag = hn::RebindToUnsigned<FloatTag>;
  using HalfTag = hn::Rebind<uint16_t, FloatTag>;
  using Fp16Tag = hn::Rebind<hwy::float16_t, FloatTag>;
  using Floats = hn::Vec<FloatTag>;
  using Words = hn::Vec<WordTag>;

  static HWY_INLINE Floats Float(float x) { return hn::Set(FloatTag(), x); }
  static HWY_INLINE Words Word(uint32_t x) { return hn::Set(WordTag(), x); }
  static HWY_INLINE Floats AsFloats(Words a) { return hn::BitCast(FloatTag(), a); }
  static HWY_INLINE Words AsWords(Floats a) { return hn::BitCast(WordTag(), a); }

  static HWY_INLINE Floats Load(const float* source) { return hn::LoadU(FloatTag(), source); }
  static HWY_INLINE void Store(Floats a, float* destination) {
    hn::StoreU(a, FloatTag(), destination);
  }
  static HWY_INLINE Words LoadWords(const uint16_t* source) {
    return hn::PromoteTo(WordTag(), hn::LoadU(HalfTag(), source));
  }
  static HWY_INLINE void StoreWords(Words a, uint16_t* destination) {
    hn::StoreU(hn::TruncateTo(HalfTag(), a), HalfTag(), destination);
  }
  static HWY_INLINE Floats LoadFp16(const uint16_t* source) {
    return hn::PromoteTo(FloatTag(),
                         hn::LoadU(Fp16Tag(), reinterpret_cast<const hwy::float16_t*>(source)));
  }
  static HWY_INLINE void StoreFp16(Floats a, uint16_t* destination) {
    hn::StoreU(hn::BitCast(HalfTag(), hn::DemoteTo(Fp16Tag(), a)), HalfTag(), destination);
  }
  static HWY_INLINE Floats RoundToFp16(Floats a) {
    return hn::PromoteTo(FloatTag(), hn::DemoteTo(Fp16Tag(), a));
  }

  static HWY_INLINE Words Add(Words a, Words b) { return hn::Add(a, b); }
  static HWY_INLINE Words Sub(Words a, Words b) { return hn::Sub(a, b); }
  static HWY_INLINE Words And(Words a, Words b) { return hn::And(a, b); }
  static HWY_INLINE Words ShiftLeft16(Words a) { return hn::ShiftLeft<16>(a); }
  static HWY_INLINE Words ShiftRight16(Words a) { return hn::ShiftRight<16>(a); }

  static HWY_INLINE Floats Add(Floats a, Floats b) { return hn::Add(a, b); }
  static HWY_INLINE Floats Mul(Floats a, Floats b) { return hn::Mul(a, b); }
  static HWY_INLINE Floats Div(Floats a, Floats b) { return hn::Div(a, b); }
  static HWY_INLINE Floats Sqrt(Floats a) { return hn::Sqrt(a); }
  static HWY_INLINE Floats Fma(Floats a, Floats b, Floats c) { return hn::MulAdd(a, b, c); }
  static HWY_INLINE Floats IfEqual(Floats a, Floats b, Floats if_true, Floats if_false) {
    return hn::IfThenElse(hn::Eq(a, b), if_true, if_false);
  }
  static HWY_INLINE Floats Clamp(Floats a, Floats low, Floats high) {
    return hn::Min(hn::Max(a, low), high);
  }
  static HWY_INLINE Floats ZeroIfSmaller(Floats a, Floats limit) {
    return hn::IfThenZeroElse(hn::Lt(hn::Abs(a), limit), a);
  }
};
int64_t GetLaneCount() { return static_cast<int64_t>(hn::Lanes(Lanes::FloatTag())); }
#else
// Highway would round twice here.
using Lanes = portable::Lanes<1>;
int64_t GetLaneCount() { return 1; }
#endif

#include "kernel/elementwise_ops-inl.h"

// Calls `body(lanes, i)` for full vectors, and then for single elements.
template <typename Body>
HWY_INLINE void ForEach(int64_t i, int64_t end, Body body) {
  for (; i + GetLaneCount() <= end; i += GetLaneCount()) body(Lanes(), i);
  for (; i < end; ++i) body(portable::Lanes<1>(), i);
}

// In elements of the narrowest operand. With five arrays, the hardware prefetcher alone leaves a
// tenth of a core's bandwidth unused.
constexpr int64_t kCacheLineElements = 32;
constexpr int64_t kPrefetchDistance = 16 * kCacheLineElements;

// Prefetches the kCacheLineElements elements that are kPrefetchDistance after `i`.
template <typename T>
HWY_INLINE void Prefetch(const void* array, int64_t i) {
  constexpr int64_t kStride = kCacheLineElements * sizeof(uint16_t) / sizeof(T);
  for (int64_t offset = 0; offset < kCacheLineElements; offset += kStride) {
    hwy::Prefetch(static_cast<const T*>(array) + i + kPrefetchDistance + offset);
  }
}

// `args` is a copy, so that the compiler knows that no store changes it.
template <typename Weight, typename Gradient, UpdatePhase kPhase>
void UpdateLoop(const UpdateArgs args, int64_t i, int64_t end) {
  const auto update = [&]<typename L>(L, int64_t index) {
    ElementwiseOps<L>::template Update<Weight, Gradient, kPhase>(args, index);
  };
  for (; i + kPrefetchDistance + kCacheLineElements <= end; i += kCacheLineElements) {
    Prefetch<Gradient>(args.gradient, i);
    Prefetch<float>(args.moment1, i);
    if (args.dtypes.moment_count > 1) Prefetch<float>(args.moment2, i);
    if constexpr (kPhase != UpdatePhase::kMoments) {
      Prefetch<Weight>(args.weight, i);
      if constexpr (std::is_same_v<Weight, Bf16>) Prefetch<uint16_t>(args.master, i);
      if constexpr (std::is_same_v<Weight, Fp16>) Prefetch<float>(args.master, i);
    }
    for (int64_t j = 0; j < kCacheLineElements; j += GetLaneCount()) update(Lanes(), i + j);
  }
  ForEach(i, end, update);
}

template <typename Weight, typename Gradient, typename Args>
void NormLoop(const Args args, int64_t i, int64_t end) {
  while (i < end) {
    const int64_t block = i / kNormBlockSize;
    const int64_t block_end = std::min(end, i + kNormBlockSize);
    std::array<float, kNormLaneCount> squares{};
    for (; i + GetLaneCount() <= block_end; i += GetLaneCount()) {
      ElementwiseOps<Lanes>::AddSquares<Weight, Gradient>(args, i, &squares[i % kNormLaneCount]);
    }
    for (; i < block_end; ++i) {
      portable::ScalarOps::AddSquares<Weight, Gradient>(args, i, &squares[i % kNormLaneCount]);
    }
    args.block_norms[block] = portable::SumLanes(squares.data());
  }
}

// In the Range functions, `begin` is a multiple of kNormBlockSize.
void UpdateRange(const UpdateArgs& args, int64_t begin, int64_t end) {
  VisitDtypes(args.dtypes, [&]<typename W, typename G>(W, G) {
    switch (args.phase) {
      case UpdatePhase::kUpdate:
        return UpdateLoop<W, G, UpdatePhase::kUpdate>(portable::ApplyTrustRatio(args), begin, end);
      case UpdatePhase::kMaster:
        return UpdateLoop<W, G, UpdatePhase::kMaster>(portable::ApplyTrustRatio(args), begin, end);
      case UpdatePhase::kMoments:
        return UpdateLoop<W, G, UpdatePhase::kMoments>(args, begin, end);
      default:
        return NormLoop<W, G>(args, begin, end);
    }
  });
}

void AccumulateRange(const AccumulateArgs& args, int64_t begin, int64_t end) {
  VisitDtypes(args.dtypes, [&]<typename W, typename G>(W, G) { NormLoop<W, G>(args, begin, end); });
}

void SumRange(const SumArgs& original_args, int64_t begin, int64_t end) {
  VisitDtypes(original_args, [&]<typename From, typename To>(From, To) {
    ForEach(begin, end, [args = original_args]<typename L>(L, int64_t i) {
      ElementwiseOps<L>::template Sum<From, To>(args, i);
    });
  });
}

void JoinRange(Precision dtype, const void* weight, const void* master, int64_t count,
               float* values) {
  VisitDtypes(StateDtypes{dtype}, [=]<typename W>(W, auto /*gradient*/) {
    ForEach(0, count, [=]<typename L>(L, int64_t i) {
      L::Store(ElementwiseOps<L>::LoadMaster(static_cast<const W*>(weight), master, i), values + i);
    });
  });
}

void SplitRange(Precision dtype, const float* values, int64_t count, void* weight, void* master) {
  VisitDtypes(StateDtypes{dtype}, [=]<typename W>(W, auto /*gradient*/) {
    ForEach(0, count, [=]<typename L>(L, int64_t i) {
      ElementwiseOps<L>::StoreMaster(L::Load(values + i), static_cast<W*>(weight), master, i);
    });
  });
}

}  // namespace
}  // namespace chunktide::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace chunktide {
namespace {

// Long enough for the hardware prefetcher, short enough to balance threads of unequal speed.
constexpr int64_t kGrainSize = 8 * kNormBlockSize;

HWY_EXPORT(UpdateRange);
HWY_EXPORT(AccumulateRange);
HWY_EXPORT(SumRange);
HWY_EXPORT(JoinRange);
HWY_EXPORT(SplitRange);

}  // namespace

void RunOnCpu(ParallelExecutor& executor, const UpdateArgs& args) {
  if (args.phase == UpdatePhase::kTrustRatio) return portable::ComputeTrustRatio(args);
  executor.ParallelFor(args.element_count, kGrainSize, [&](int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(UpdateRange)(args, begin, end);
  });
}

void RunOnCpu(ParallelExecutor& executor, const AccumulateArgs& args) {
  executor.ParallelFor(args.element_count, kGrainSize, [&](int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(AccumulateRange)(args, begin, end);
  });
}

void RunOnCpu(ParallelExecutor& executor, const SumArgs& args) {
  executor.ParallelFor(args.element_count, kGrainSize, [&](int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(SumRange)(args, begin, end);
  });
}

void JoinMasters(Precision dtype, const void* weight, const void* master, int64_t count,
                 float* values) {
  HWY_DYNAMIC_DISPATCH(JoinRange)(dtype, weight, master, count, values);
}

void SplitMasters(Precision dtype, const float* values, int64_t count, void* weight, void* master) {
  HWY_DYNAMIC_DISPATCH(SplitRange)(dtype, values, count, weight, master);
}

void ToFloat(Precision dtype, const void* source, int64_t count, float* destination) {
  HWY_DYNAMIC_DISPATCH(SumRange)({dtype, Precision::kFp32, count, source, destination}, 0, count);
}

void FromFloat(Precision dtype, const float* source, int64_t count, void* destination) {
  HWY_DYNAMIC_DISPATCH(SumRange)({Precision::kFp32, dtype, count, source, destination}, 0, count);
}

}  // namespace chunktide
#endif
