#pragma once

// The state that the kernels store, and how many bytes they read and write.

#include <optional>
#include <span>

#include "base/bytes.h"
#include "base/ids.h"
#include "kernel/args.h"

namespace chunktide {

// All types share one layout, so an offset denotes the same element in each. The moments are the
// optimizer's states, in the order of OptimizerSpec::state_names.
enum class StateType : uint8_t { kWeight, kGradient, kMaster, kMoment1, kMoment2 };
inline constexpr std::array kStateTypes = {StateType::kWeight, StateType::kGradient,
                                           StateType::kMaster, StateType::kMoment1,
                                           StateType::kMoment2};
template <typename T>
using PerState = EnumArray<StateType, T, kStateTypes.size()>;

enum class Access : uint8_t {
  kRead,
  kWrite,      // May also read.
  kOverwrite,  // Does not read, so the previous contents need not be fetched.
};

inline constexpr EnumArray<Precision, const char*, 3> kPrecisionNames = {"fp32", "bf16", "fp16"};
constexpr Bytes GetByteSize(Precision dtype) { return Bytes(dtype == Precision::kFp32 ? 4 : 2); }
inline Bytes GetByteSize(std::span<const float> values) { return Bytes(4) * std::ssize(values); }

// Zero for a state that does not exist, such as the master of an fp32 weight.
constexpr Bytes GetElementSize(StateDtypes dtypes, StateType type) {
  if (type == StateType::kWeight) return GetByteSize(dtypes.weight);
  if (type == StateType::kGradient) return GetByteSize(dtypes.gradient);
  if (type == StateType::kMoment1) return Bytes(4);
  if (type == StateType::kMoment2) return Bytes(dtypes.moment_count > 1 ? 4 : 0);
  if (dtypes.weight == Precision::kFp32) return {};
  return Bytes(dtypes.weight == Precision::kBf16 ? 2 : 4);
}

// How `phase` accesses each state type.
constexpr PerState<std::optional<Access>> GetAccesses(UpdatePhase phase) {
  using enum Access;
  switch (phase) {
    case UpdatePhase::kWeightNorm:
      return {{kRead, {}, kRead}};
    case UpdatePhase::kDirectionNorm:
      return {{kRead, kRead, kRead, kRead, kRead}};
    case UpdatePhase::kUpdate:
      return {{kWrite, kRead, kWrite, kWrite, kWrite}};
    case UpdatePhase::kMaster:
      return {{kWrite, kRead, kWrite, kRead, kRead}};
    case UpdatePhase::kMoments:
      return {{std::nullopt, kRead, std::nullopt, kWrite, kWrite}};
    default:
      return {};
  }
}

// The bytes that `phase` reads and writes for one element.
constexpr Bytes GetUpdateTraffic(StateDtypes dtypes, UpdatePhase phase = UpdatePhase::kUpdate) {
  const PerState<std::optional<Access>> accesses = GetAccesses(phase);
  Bytes traffic;
  for (const StateType type : kStateTypes) {
    if (!accesses[type]) continue;
    traffic += GetElementSize(dtypes, type) * (accesses[type] == Access::kWrite ? 2 : 1);
  }
  return traffic;
}

inline Bytes GetTraffic(const UpdateArgs& args) {
  return GetUpdateTraffic(args.dtypes, args.phase) * args.element_count;
}

inline Bytes GetTraffic(const AccumulateArgs& args) {
  const int sum_access_count = args.sum == nullptr ? 0 : 2 - static_cast<int>(args.overwrite);
  return (GetByteSize(args.dtypes.weight) + GetByteSize(args.dtypes.gradient) * sum_access_count) *
         args.element_count;
}

inline Bytes GetTraffic(const SumArgs& args) {
  return (GetByteSize(args.source_dtype) * args.array_count + GetByteSize(args.sum_dtype)) *
         args.element_count;
}

}  // namespace chunktide
