#include <bit>
#include <limits>
#include <numeric>

#include "hwy/targets.h"
#include "kernel/cpu.h"
#include "kernel/portable.h"
#include "support/kernel_state.h"
#include "support/status.h"

namespace chunktide {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

std::vector<float> ReadMasters(const UpdateArgs& args) {
  std::vector<float> values(args.element_count);
  JoinMasters(args.dtypes.weight, args.weight, args.master, args.element_count, values.data());
  return values;
}

std::vector<float> ReadFloats(Precision dtype, const void* data, int64_t count) {
  std::vector<float> values(count);
  ToFloat(dtype, data, count, values.data());
  return values;
}

void RunAllOnCpu(ThreadPool& pool, KernelState& state) {
  RunOnCpu(pool, state.GetUpdateArgs(state.data()));
  RunOnCpu(pool, state.GetSgdArgs(state.data()));
  for (const UpdateArgs& launch : state.GetLambLaunches(state.data())) RunOnCpu(pool, launch);
  RunOnCpu(pool, state.GetAccumulateArgs(state.data(), /*overwrite=*/false));
}

// The GPU's threads, one after the other.
template <typename Args>
void RunNormAsGpuThreads(const Args& args) {
  VisitDtypes(args.dtypes, [&]<typename W, typename G>(W, G) {
    for (int64_t block = 0; block * kNormBlockSize < args.element_count; ++block) {
      alignas(16) std::array<float, kNormLaneCount> squares{};
      for (int thread = 0; thread < kNormLaneCount / portable::kThreadLaneCount; ++thread) {
        portable::RunNormThread<W, G>(args, block, thread, squares.data());
      }
      args.block_norms[block] = portable::SumLanes(squares.data());
    }
  });
}

void RunUpdateAsGpuThreads(const UpdateArgs& args) {
  if (args.phase == UpdatePhase::kTrustRatio) return portable::ComputeTrustRatio(args);
  if (args.phase != UpdatePhase::kUpdate) return RunNormAsGpuThreads(args);
  VisitDtypes(args.dtypes, [&]<typename W, typename G>(W, G) {
    for (int64_t thread = 0; thread < args.element_count / portable::kThreadLaneCount + 3;
         ++thread) {
      portable::RunUpdateThread<W, G>(args, thread);
    }
  });
}

void RunAllAsGpuThreads(KernelState& state) {
  RunUpdateAsGpuThreads(state.GetUpdateArgs(state.data()));
  RunUpdateAsGpuThreads(state.GetSgdArgs(state.data()));
  std::ranges::for_each(state.GetLambLaunches(state.data()), RunUpdateAsGpuThreads);
  RunNormAsGpuThreads(state.GetAccumulateArgs(state.data(), /*overwrite=*/false));
}

TEST(Kernel, AdamMatchesDoublePrecisionReference) {
  ThreadPool pool(2);
  for (const StateDtypes dtypes : kAllDtypes) {
    for (const bool decoupled : {true, false}) {
      Hyperparameters h = KernelState::kGroup;
      h.decoupled_decay = decoupled;
      KernelState before(dtypes, 1001);
      KernelState after = before;
      const UpdateArgs old = before.GetUpdateArgs(before.data(), h);
      const UpdateArgs now = after.GetUpdateArgs(after.data(), h);
      RunOnCpu(pool, now);
      const std::vector<float> gradients =
          ReadFloats(dtypes.gradient, old.gradient, old.element_count);
      const std::vector<float> old_masters = ReadMasters(old);
      const std::vector<float> masters = ReadMasters(now);
      for (int64_t i = 0; i < old.element_count; ++i) {
        const double p = old_masters[i];
        const double g = 0.25 * gradients[i] + (decoupled ? 0 : h.weight_decay * p);
        const double m = h.beta1 * old.moment1[i] + (1 - h.beta1) * g;
        const double v = h.beta2 * old.moment2[i] + (1 - h.beta2) * g * g;
        const double step = h.lr * m / (1 - std::pow(h.beta1, 3)) /
                            (std::sqrt(v / (1 - std::pow(h.beta2, 3))) + h.eps);
        EXPECT_NEAR(now.moment1[i], m, 1e-6);
        EXPECT_NEAR(now.moment2[i], v, 1e-6);
        EXPECT_NEAR(masters[i], p * (decoupled ? 1 - h.lr * h.weight_decay : 1) - step,
                    1e-6 * (1 + std::abs(step)));
      }
    }
  }
}

TEST(Kernel, BlockNormsSumToTheSquaredNorm) {
  ThreadPool pool(2);
  for (const StateDtypes dtypes : kAllDtypes) {
    KernelState state(dtypes, 3 * kNormBlockSize + 5);
    const AccumulateArgs args = state.GetAccumulateArgs(state.data(), /*overwrite=*/false);
    RunOnCpu(pool, args);
    double expected = 0;
    for (const double value : ReadFloats(dtypes.gradient, args.sum, args.element_count)) {
      expected += value * value;
    }
    EXPECT_NEAR(std::accumulate(args.block_norms, args.block_norms + 4, 0.0), expected,
                1e-6 * expected);
  }
}

TEST(Kernel, EverySimdTargetAndThreadCountMatchesGpuCodeBitwise) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    for (const StateDtypes dtypes : kAllDtypes) {
      for (const auto& [count, thread_count] :
           {std::pair(0, 1), {1, 1}, {15, 1}, {131, 2}, {140'001, 3}}) {
        KernelState expected(dtypes, count);
        KernelState actual = expected;
        RunAllAsGpuThreads(expected);
        ThreadPool pool(thread_count);
        RunAllOnCpu(pool, actual);
        EXPECT_TRUE(actual == expected) << hwy::TargetName(target) << ", " << count << " elements";

        KernelState misaligned(dtypes, count, /*shift=*/3);
        RunAllOnCpu(pool, misaligned);
        EXPECT_EQ(ReadMasters(misaligned.GetUpdateArgs(misaligned.data())),
                  ReadMasters(expected.GetUpdateArgs(expected.data())));
      }
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(Kernel, TwoPhaseUpdateStoresWeightsFirstAndMatchesSinglePhase) {
  ThreadPool pool(2);
  for (const StateDtypes dtypes : kAllDtypes) {
    KernelState single_phase(dtypes, 140'001);
    KernelState two_phase = single_phase;
    RunOnCpu(pool, single_phase.GetUpdateArgs(single_phase.data()));
    UpdateArgs args = two_phase.GetUpdateArgs(two_phase.data());
    args.phase = UpdatePhase::kMaster;
    RunOnCpu(pool, args);
    EXPECT_EQ(ReadMasters(args), ReadMasters(single_phase.GetUpdateArgs(single_phase.data())));
    args.phase = UpdatePhase::kMoments;
    args.weight = args.master = nullptr;  // They may be in flight to the device by now.
    RunOnCpu(pool, args);
    EXPECT_TRUE(two_phase == single_phase);
  }
}

TEST(Kernel, Bf16WeightAndRemainderRoundTripExactly) {
  std::vector<float> values;
  for (uint32_t high = 0; high <= 0xffff; ++high) {
    for (const uint32_t low : {0, 1, 0x7fff, 0x8000, 0xffff}) {
      values.push_back(std::bit_cast<float>(high << 16 | low));
    }
  }
  const int64_t count = std::ssize(values);
  std::vector<uint16_t> weights(count);
  std::vector<uint16_t> remainders(count);
  SplitMasters(Precision::kBf16, values.data(), count, weights.data(), remainders.data());
  const std::vector<float> joined = ReadMasters({.dtypes = {Precision::kBf16},
                                                 .element_count = count,
                                                 .weight = weights.data(),
                                                 .master = remainders.data()});
  const std::vector<float> rounded = ReadFloats(Precision::kBf16, weights.data(), count);
  for (int64_t i = 0; i < count; ++i) {
    if (std::isnan(values[i])) {
      ASSERT_TRUE(std::isnan(joined[i]) && std::isnan(rounded[i]));
      continue;
    }
    ASSERT_EQ(std::bit_cast<uint32_t>(joined[i]), std::bit_cast<uint32_t>(values[i]));
    ASSERT_LE(
        std::abs(int64_t{std::bit_cast<uint32_t>(rounded[i])} - std::bit_cast<uint32_t>(values[i])),
        0x8000);
  }
}

TEST(Kernel, MomentsReachZeroWithoutPassingThroughDenormals) {
  ThreadPool pool(1);
  const std::vector<float> gradient(33, 0);
  std::vector<float> weight(33, 1);
  std::vector<float> moment1(33, -1e-3F);
  std::vector<float> moment2(33, 1e-6F);
  weight[0] = -kInfinity;
  for (int step = 1; step <= 10000; ++step) {
    RunOnCpu(pool, UpdateArgs{{},
                              ComputeScalars({.beta2 = 0.99}, step, {}),
                              33,
                              gradient.data(),
                              weight.data(),
                              nullptr,
                              moment1.data(),
                              moment2.data()});
    for (const float value : {moment1[0], moment1[32], moment2[0], moment2[32]}) {
      ASSERT_NE(std::fpclassify(value), FP_SUBNORMAL);
    }
  }
  EXPECT_THAT(moment1, ::testing::Each(0));
  EXPECT_THAT(moment2, ::testing::Each(0));
  EXPECT_EQ(weight[0], -kInfinity);
}

}  // namespace
}  // namespace chunktide
