#pragma once

#include <array>
#include <cmath>
#include <random>
#include <vector>

#include "chunk/layout.h"
#include "kernel/cpu.h"
#include "optim/optimizer.h"

namespace chunktide {

inline constexpr std::array kAllDtypes =
    std::to_array<StateDtypes>({{Precision::kFp32, Precision::kFp32},
                                {Precision::kBf16, Precision::kBf16},
                                {Precision::kBf16, Precision::kFp32},
                                {Precision::kFp16, Precision::kFp16},
                                {Precision::kFp16, Precision::kFp32}});

// Random operands for both kernels, over many orders of magnitude, in one block of memory so that a
// test can copy and compare them all at once.
class KernelState {
 public:
  // `shift` misaligns every array by that many elements.
  KernelState(StateDtypes dtypes, int64_t count, int shift = 0)
      : dtypes_(dtypes), count_(count), shift_(shift), memory_(kArrayCount * GetStride().size()) {
    std::mt19937 random(count);
    const auto draw = [&](bool positive) {
      std::vector<float> values(count);
      for (float& value : values) {
        value = std::ldexp(std::normal_distribution<float>()(random),
                           -static_cast<int>(random() % (random() % 8 == 0 ? 140 : 8)));
        if (positive) value = std::abs(value);
      }
      return values;
    };
    const UpdateArgs args = GetUpdateArgs(data());
    FromFloat(dtypes.gradient, draw(false).data(), count, GetAccumulateArgs(data(), false).sum);
    SplitMasters(dtypes.weight, draw(false).data(), count, args.weight, args.master);
    FromFloat(Precision::kFp32, draw(false).data(), count, args.moment1);
    FromFloat(Precision::kFp32, draw(true).data(), count, args.moment2);
  }

  static inline const Hyperparameters kGroup{.lr = 0.01, .eps = 1e-6, .weight_decay = 0.1};

  // Arguments for a copy of this state at `base`.
  UpdateArgs GetUpdateArgs(std::byte* base, const Hyperparameters& group = kGroup) const {
    return {dtypes_,
            ComputeScalars(group, 3, {.gradient_scale = 0.25}),
            count_,
            GetData(base, StateType::kGradient),
            GetData(base, StateType::kWeight),
            GetData(base, StateType::kMaster),
            static_cast<float*>(GetData(base, StateType::kMoment1)),
            static_cast<float*>(GetData(base, StateType::kMoment2))};
  }
  // LAMB's four phases, with the gradient clamped.
  std::vector<UpdateArgs> GetLambLaunches(std::byte* base) const {
    UpdateArgs args = GetUpdateArgs(base);
    args.scalars = ComputeScalars(kGroup, 3, {UpdateRule::kLamb, 0.25, 0.1});
    args.trust_ratio = GetAccumulateArgs(base, false).block_norms;
    std::vector<UpdateArgs> launches;
    for (const UpdatePhase phase : {UpdatePhase::kWeightNorm, UpdatePhase::kDirectionNorm,
                                    UpdatePhase::kTrustRatio, UpdatePhase::kUpdate}) {
      args.phase = phase;
      args.block_norms =
          args.trust_ratio + 1 +
          (phase == UpdatePhase::kDirectionNorm ? CeilDiv(count_, kNormBlockSize) : 0);
      launches.push_back(args);
    }
    return launches;
  }
  UpdateArgs GetSgdArgs(std::byte* base) const {
    UpdateArgs args = GetUpdateArgs(base);
    args.dtypes.moment_count = 1;
    args.moment2 = nullptr;
    args.scalars =
        ComputeScalars({.weight_decay = 0.1, .options = {{"momentum", 0.9}, {"nesterov", 1}}}, 3,
                       {UpdateRule::kSgd, 0.25});
    return args;
  }
  // Adds the weights to the gradient.
  AccumulateArgs GetAccumulateArgs(std::byte* base, bool overwrite) const {
    return {dtypes_,
            count_,
            GetData(base, StateType::kWeight),
            GetData(base, StateType::kGradient),
            overwrite,
            reinterpret_cast<float*>(base + GetStride() * (kArrayCount - 1))};
  }

  std::byte* data() { return memory_.data(); }
  Bytes size() const { return Bytes(std::ssize(memory_)); }
  bool operator==(const KernelState& other) const { return memory_ == other.memory_; }

 private:
  static constexpr int kArrayCount = 6;
  Bytes GetStride() const { return Bytes(RoundUp(4 * (count_ + shift_ + 1), 256)); }
  void* GetData(std::byte* base, StateType type) const {
    return base + GetStride() * static_cast<int>(type) + GetElementSize(dtypes_, type) * shift_;
  }

  StateDtypes dtypes_;
  int64_t count_;
  int shift_;
  std::vector<std::byte> memory_;
};

}  // namespace chunktide
