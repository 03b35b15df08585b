// CHUNKTIDE_SEEDS sets how many seeds run, and CHUNKTIDE_FIRST_SEED the first one.

#include <cmath>
#include <map>

#include "support/fake_trainer.h"
#include "support/offload_modes.h"
#include "support/status.h"

namespace chunktide {
namespace {

using ::testing::HasSubstr;

// The settings of a training run that must not change its result.
struct Conditions {
  Config config;
  Backend::Options backend_options;
  RuntimeOptions runtime_options;
  FaultInjector::Options faults;
  bool host_is_limited = false;
};

Conditions GenerateConditions(const Scenario& scenario) {
  std::mt19937_64 random(~scenario.seed);
  const auto draw_uniform = [&] { return std::uniform_real_distribution<>()(random); };
  Conditions conditions{scenario.config};
  if (draw_uniform() < 0.7) conditions.config.chunk_size = 64 << (random() % 6);
  const Layout layout = conditions.config.chunk_size
                            ? Layout(scenario.tensors, *conditions.config.chunk_size)
                            : Layout::SearchChunkSize(scenario.tensors);
  const Bytes state_bytes(layout.chunk_count() * layout.chunk_size() * 18);
  const Bytes largest_group_bytes =
      GetElementSize(GetStateDtypes(scenario.config), StateType::kWeight) *
      layout.GetMaxTrainableGroupSize();

  conditions.host_is_limited = draw_uniform() < 0.2;
  conditions.backend_options = {
      .device_capacity =
          std::max(scenario.ComputeMinDeviceBytes(layout), largest_group_bytes * 2 + KiB(1)) +
          state_bytes.ScaleBy(std::pow(draw_uniform(), 3)),
      .host_capacity =
          conditions.host_is_limited
              ? (state_bytes + KiB(16) * std::ssize(layout.groups())).ScaleBy(draw_uniform())
              : GiB(1),
      .thread_count = static_cast<int>(1 + random() % 3),
  };
  if (draw_uniform() < 0.4) {
    conditions.runtime_options.offload_mode =
        kTrainableOffloadModes[random() % kTrainableOffloadModes.size()];
  }
  Placement& placement = conditions.config.placement;
  if (draw_uniform() < 0.2) {
    placement = {.warmup_share = draw_uniform(),
                 .static_partition = draw_uniform() < 0.5,
                 .margin_share = draw_uniform(),
                 .async_move = draw_uniform() < 0.7};
  }
  const auto draw_bandwidth = [&] { return 1e7 * std::pow(1000, draw_uniform()); };
  if (draw_uniform() < 0.9) {
    conditions.runtime_options.machine =
        MachineBandwidths{draw_bandwidth(), draw_bandwidth(), draw_bandwidth(), draw_bandwidth(),
                          draw_bandwidth(), draw_bandwidth(), draw_bandwidth()};
  }
  conditions.faults = {
      .seed = scenario.seed,
      .max_delay = std::chrono::microseconds(draw_uniform() < 0.5 ? 100 : 0),
      .allocation_failure_rate = draw_uniform() < 0.3 ? 0.01 : 0,
      .job_failure_rate = draw_uniform() < 0.05 ? 0.01 : 0,
      .poison = true,
      .report_pinning_failure = draw_uniform() < 0.1,
  };
  return conditions;
}

std::vector<float> TrainResident(const Scenario& scenario) {
  FakeTrainer trainer(scenario, scenario.config,
                      {.device_capacity = GiB(1), .host_capacity = GiB(1)}, {});
  trainer.Train();
  EXPECT_EQ(trainer.GetPlan().host_bytes, 0);
  return trainer.CollectResults();
}

void RunSeed(uint64_t seed, std::map<std::string, int>& coverage) {
  const Scenario scenario = Scenario::Generate(seed);
  const Conditions conditions = GenerateConditions(scenario);
  try {
    FakeTrainer trainer(scenario, conditions.config, conditions.backend_options,
                        conditions.runtime_options, conditions.faults);
    trainer.Train();
    const std::vector<float> results = trainer.CollectResults();
    ASSERT_TRUE(std::ranges::all_of(results, [](float value) { return std::isfinite(value); }));
    ASSERT_TRUE(results == TrainResident(scenario));
    const PlanReport plan = trainer.GetPlan();
    for (const auto& [name, amount] :
         std::map<std::string, int64_t>{{"resident", plan.resident},
                                        {"gradient offload", plan.parked},
                                        {"optimizer offload", plan.streamed},
                                        {"CPU update", plan.cpu},
                                        {"two-phase CPU update", plan.split},
                                        {"offloaded weights", plan.cached},
                                        {"offloaded inputs", plan.offloaded_input_bytes},
                                        {"retained regions", trainer.retained_region_count()},
                                        {"second plan", plan.version - 1},
                                        {"traffic", trainer.traffic().count()}}) {
      coverage[name] += amount > 0 ? 1 : 0;
    }
  } catch (const OutOfBudget& error) {
    ASSERT_TRUE(conditions.host_is_limited) << error.what();
  } catch (const Error& error) {
    ASSERT_GT(conditions.faults.job_failure_rate, 0) << error.what();
    ASSERT_THAT(error.what(), HasSubstr("no longer usable"));
  } catch (const std::logic_error& error) {
    FAIL() << error.what();
  }
}

TEST(Simulation, PlacementAndFaultsDoNotChangeResults) {
  const int64_t first_seed = GetEnvironmentInteger("CHUNKTIDE_FIRST_SEED", 0);
  const int64_t seed_count = GetEnvironmentInteger("CHUNKTIDE_SEEDS", 400);
  std::map<std::string, int> coverage;
  for (int64_t seed = first_seed; seed < first_seed + seed_count; ++seed) {
    RunSeed(seed, coverage);
    ASSERT_FALSE(HasFailure()) << "To reproduce: CHUNKTIDE_FIRST_SEED=" << seed
                               << " CHUNKTIDE_SEEDS=1";
  }
  for (const auto& [name, covering_seed_count] : coverage) {
    EXPECT_GE(covering_seed_count, seed_count / 20) << "too few seeds covered:  " << name;
  }
}

}  // namespace
}  // namespace chunktide
