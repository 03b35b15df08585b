#pragma once

// The kernels' arguments. nvcc reads this header, so it has few includes and stays C++20.

#include <cstdint>

#include "chunktide/precision.h"

namespace chunktide {

// How one engine stores its state.
struct StateDtypes {
  Precision weight = Precision::kFp32;
  Precision gradient = Precision::kFp32;  // `weight` or fp32.
  int moment_count = 2;                   // The optimizer's fp32 states: 1 or 2.
};

// Selects the function of ElementwiseOps that computes the new moments and the step direction.
enum class KernelRule : uint8_t { kAdam, kSgd };

// The coefficients of one tensor's update. With g = clamp(gradient * gradient_scale) + l2 * master,
// the rule computes a direction, and then master = master * decay - step_size * direction.
struct UpdateScalars {
  KernelRule rule = KernelRule::kAdam;
  float gradient_scale = 1;  // The product of unscaling and clipping.
  float clamp = 0;           // The limit on each gradient element. Zero disables it.
  float l2 = 0;
  float decay = 1;
  float step_size = 0;
  // moment1 = beta1 * moment1 + one_minus_beta1 * g, and likewise moment2 with g squared.
  float beta1 = 0;
  float one_minus_beta1 = 1;
  float beta2 = 0;
  float one_minus_beta2 = 1;
  float inverse_sqrt_bias2 = 1;
  float eps = 1;
  float direction_decay = 0;  // The master's coefficient in the direction.
  float min_trust_ratio = 1;
  float max_trust_ratio = 1;
  // For kSgd, the coefficients of moment1 and g in the direction.
  float momentum_factor = 1;
  float gradient_factor = 0;
};

// An optimizer with a trust ratio runs the first three phases, which only read state, before
// kUpdate.
enum class UpdatePhase : uint8_t {
  kWeightNorm,     // Fills `block_norms` for the masters.
  kDirectionNorm,  // Fills `block_norms` for the step direction.
  kTrustRatio,     // Reads both arrays, concatenated at `block_norms`, and sets `trust_ratio`.
  kUpdate,
  // On the CPU, these two in sequence equal kUpdate, provided that `l2` is zero.
  kMaster,   // Stores only the weights and masters.
  kMoments,  // Stores only the moments.
};

// Unscales, clips, updates and rounds in one kernel. All pointers are aligned to four elements.
struct UpdateArgs {
  StateDtypes dtypes;
  UpdateScalars scalars;
  int64_t element_count = 0;
  const void* gradient = nullptr;
  void* weight = nullptr;
  void* master = nullptr;  // fp32: unused. bf16: 16-bit remainders. fp16: fp32 values.
  float* moment1 = nullptr;
  float* moment2 = nullptr;

  UpdatePhase phase = UpdatePhase::kUpdate;
  float* block_norms = nullptr;
  float* trust_ratio = nullptr;  // Multiplies `step_size`, if not null.
};

// A tensor's squared norm is computed in blocks from its start. In a block, element i is added to
// partial sum i % kNormLaneCount, so the order of additions is the same on every processor.
inline constexpr int64_t kNormBlockSize = 8192;
inline constexpr int kNormLaneCount = 128;

// Adds the gradient `source` to `sum`, and computes the squared norm of the result.
struct AccumulateArgs {
  StateDtypes dtypes;  // `source` has the weight dtype, and `sum` the gradient dtype.
  int64_t element_count = 0;
  const void* source = nullptr;
  void* sum = nullptr;    // If null, only the norm of `source` is computed.
  bool overwrite = true;  // Assigns to `sum` without reading it.
  float* block_norms = nullptr;
};

// Adds `array_count` consecutive arrays at `source`, in order and in fp32. With one array, it
// converts the dtype. The pointers need only their elements' alignment.
struct SumArgs {
  Precision source_dtype = Precision::kFp32;
  Precision sum_dtype = Precision::kFp32;
  int64_t element_count = 0;
  const void* source = nullptr;
  void* sum = nullptr;
  int array_count = 1;
};

// Storage types, for overload resolution.
struct Bf16 {
  uint16_t bits;
};
struct Fp16 {
  uint16_t bits;
};

// Calls `visit(Weight{}, Gradient{})` with the storage types of `dtypes`.
template <typename Visit>
void VisitDtypes(StateDtypes dtypes, Visit visit) {
  const bool is_fp32 = dtypes.gradient == Precision::kFp32;
  switch (dtypes.weight) {
    case Precision::kFp32:
      return visit(float{}, float{});
    case Precision::kBf16:
      return is_fp32 ? visit(Bf16{}, float{}) : visit(Bf16{}, Bf16{});
    case Precision::kFp16:
      return is_fp32 ? visit(Fp16{}, float{}) : visit(Fp16{}, Fp16{});
  }
}

// Calls `visit(Source{}, Sum{})`.
template <typename Visit>
void VisitDtypes(const SumArgs& args, Visit visit) {
  VisitDtypes(StateDtypes{args.source_dtype}, [&](auto source, auto /*gradient*/) {
    VisitDtypes(StateDtypes{args.sum_dtype},
                [&](auto destination, auto /*gradient*/) { visit(source, destination); });
  });
}

}  // namespace chunktide
