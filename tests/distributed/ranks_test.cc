#include <cmath>
#include <random>

#include "support/fake_trainer.h"
#include "support/offload_modes.h"
#include "support/status.h"
#include "support/thread_ranks.h"

namespace chunktide {
namespace {

using ::testing::Each;

// Returns rank 0's results, and expects the same on every rank. `fault_seed` selects random
// budgets, offload modes and job delays.
std::vector<float> TrainOnRanks(const Scenario& scenario, int world_size,
                                std::optional<uint64_t> fault_seed) {
  std::vector<std::vector<float>> results(world_size);
  const std::vector<std::string> errors = RunRanks(world_size, [&](Collectives& collectives) {
    const int rank = collectives.rank_info().rank;
    Config config = scenario.config;
    RuntimeOptions runtime_options;
    Backend::Options backend_options{GiB(1), GiB(1), 1};
    FaultInjector::Options faults;
    // Each rank has its own plan.
    if (std::mt19937_64 random(fault_seed.value_or(0) * 8 + rank); fault_seed) {
      const auto draw_uniform = [&] { return std::uniform_real_distribution<>()(random); };
      const Layout layout(scenario.tensors, config.chunk_size.value_or(0), world_size);
      const int64_t max_group_elements =
          std::ranges::max(layout.groups(), {}, &Layout::ChunkGroup::element_count).element_count;
      backend_options.device_capacity = scenario.ComputeMinDeviceBytes(layout) +
                                        Bytes(max_group_elements * 36) + KiB(16) +
                                        Bytes(layout.chunk_count() * layout.chunk_size() * 18)
                                            .ScaleBy(std::pow(draw_uniform(), 3));
      // Unsharded weights cannot be evicted, and a shared one may have a long live range.
      if (config.distribution.stage == 3) {
        backend_options.device_capacity += Bytes(layout.chunk_count() * layout.chunk_size() * 4);
      }
      if (draw_uniform() < 0.7) {
        runtime_options.offload_mode =
            kTrainableOffloadModes[random() % kTrainableOffloadModes.size()];
      }
      if (draw_uniform() < 0.2) config.eviction_policy = "random";
      runtime_options.machine =
          MachineBandwidths{1e9, 1e9, 2e9, 1e9 * (0.1 + draw_uniform()), 3e9, 1e10, 1e9};
      faults = {.seed = random(),
                .max_delay = std::chrono::microseconds(draw_uniform() < 0.3 ? 100 : 0),
                .poison = true};
    }
    FakeTrainer trainer(scenario, config, backend_options, runtime_options, faults, &collectives);
    trainer.Train();
    results[rank] = trainer.CollectResults();
  });
  EXPECT_THAT(errors, Each(""));
  EXPECT_EQ(std::ranges::count(results, results[0]), world_size) << "the ranks' results differ";
  return results[0];
}

// Ranks take different branches, evaluate alone, and write and read between steps.
TEST(Simulation, RanksAgreeAndBudgetsDoNotChangeResults) {
  const int64_t first_seed = GetEnvironmentInteger("CHUNKTIDE_FIRST_SEED", 0);
  for (int64_t seed = first_seed;
       seed < first_seed + std::max<int64_t>(GetEnvironmentInteger("CHUNKTIDE_SEEDS", 400) / 5, 1);
       ++seed) {
    std::mt19937_64 random(seed);
    Scenario scenario = Scenario::Generate(seed);
    Config& config = scenario.config;
    config.chunk_size = 64 << (random() % 6);
    config.distribution.stage = static_cast<int>(random() % 4);
    config.distribution.overlap = random() % 4 != 0;
    if (random() % 4 == 0) config.distribution.precision = static_cast<Precision>(random() % 3);
    if (random() % 8 == 0) config.rule = UpdateRule::kOneBitAdam;
    config.freeze_step = 2;
    const int world_size = static_cast<int>(2 + random() % 3);

    const std::vector<float> expected = TrainOnRanks(scenario, world_size, std::nullopt);
    EXPECT_TRUE(std::ranges::all_of(expected, [](float value) { return std::isfinite(value); }));
    EXPECT_TRUE(TrainOnRanks(scenario, world_size, seed) == expected);
    ASSERT_FALSE(HasFailure()) << "To reproduce: CHUNKTIDE_FIRST_SEED=" << seed
                               << " CHUNKTIDE_SEEDS=1";
  }
}

}  // namespace
}  // namespace chunktide
