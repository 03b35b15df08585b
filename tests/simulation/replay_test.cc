#include "simulation/replay.h"

#include <bit>
#include <map>

#include "base/json.h"
#include "base/throw.h"
#include "chunktide/eviction.h"
#include "support/recorded_traces.h"
#include "support/status.h"

namespace chunktide {
namespace {

// Searches every sequence of evictions, starting from an empty cache.
int64_t ComputeMinMissCount(const std::vector<int>& uses, int capacity) {
  std::map<unsigned, int64_t> reachable = {{0, 0}};
  for (const int use : uses) {
    std::map<unsigned, int64_t> next;
    const auto add_state = [&](unsigned cache, int64_t misses) {
      next[cache] = std::min(misses, next.try_emplace(cache, misses).first->second);
    };
    for (const auto& [cache, misses] : reachable) {
      const unsigned filled_cache = cache | 1U << use;
      if (std::popcount(filled_cache) <= capacity) {
        add_state(filled_cache, misses + (filled_cache == cache ? 0 : 1));
        continue;
      }
      for (unsigned victims = cache; victims != 0; victims &= victims - 1) {
        add_state(filled_cache & ~(victims & -victims), misses + 1);
      }
    }
    reachable = next;
  }
  return std::ranges::min_element(reachable, {}, [](const auto& entry) { return entry.second; })
      ->second;
}

TEST(Replay, BeladyMatchesExhaustiveMinimumOfMisses) {
  constexpr int64_t kChunkSize = 4096;
  std::mt19937 random(1);
  int lru_worse_count = 0;
  for (int trial = 0; trial < 150; ++trial) {
    const auto capacity = static_cast<int>(2 + random() % 3);
    std::vector<int> uses = {0, 1, 2, 3, 4, 5, 6};
    while (uses.size() < 24) uses.push_back(static_cast<int>(random() % 7));
    std::ranges::shuffle(uses, random);

    RecordedTrace trace = MakeRecordedTrace(std::vector<int64_t>(7, kChunkSize), 0, 0,
                                            [](int) { return std::vector<int>(); });
    for (TensorSpec& tensor : trace.tensors) tensor.trainable = false;
    for (int step = 0; step < 2; ++step) {
      for (const int use : uses) {
        trace.calls.insert(trace.calls.end(), {{RecordedCall::Type::kAcquire, use, 1},
                                               {RecordedCall::Type::kRelease, use}});
      }
      trace.calls.insert(trace.calls.end(), {{RecordedCall::Type::kBackward},
                                             {RecordedCall::Type::kEndBackward},
                                             {RecordedCall::Type::kStep}});
    }
    // The first micro-batch is the warm-up, after which a policy starts with an empty device.
    const auto count_misses = [&](const char* policy) {
      return OrThrow(ReplayTrace(trace, {policy, capacity * 2 * kChunkSize + 512, std::nullopt,
                                         kChunkSize}))
          .last_step.misses;
    };
    ASSERT_EQ(count_misses("belady"), ComputeMinMissCount(uses, capacity)) << "trial " << trial;
    lru_worse_count += count_misses("lru") > count_misses("belady") ? 1 : 0;
  }
  EXPECT_GT(lru_worse_count, 100);
}

TEST(Replay, PlannerIsWithinTwoPercentOfBestPolicyAndLowerBoundsHold) {
  for (const ModelFamily family :
       {ModelFamily::kDense, ModelFamily::kShared, ModelFamily::kExperts}) {
    for (int64_t seed = 0; seed < GetEnvironmentInteger("CHUNKTIDE_SEEDS", 400) / 40; ++seed) {
      const RecordedTrace trace = MakeRandomTrace(family, seed);
      const int64_t budget = ChooseDeviceBudget(trace, seed);
      const double planner_seconds = ComputeSteadyStateMean(
          OrThrow(ReplayTrace(trace, {.device_budget = budget})).step_seconds);
      for (const std::string& policy : EvictionPolicies()) {
        const ReplayResult result = OrThrow(ReplayTrace(trace, {policy, budget}));
        const Simulation& last_step = result.last_step;
        EXPECT_LE(planner_seconds, 1.02 * ComputeSteadyStateMean(result.step_seconds))
            << policy << ", family " << static_cast<int>(family) << ", seed " << seed;
        // The bounds apply only to the micro-batch that was planned.
        if (family == ModelFamily::kExperts) continue;
        EXPECT_GE(last_step.bytes_to_device, last_step.least_bytes_to_device) << policy;
        EXPECT_GE(last_step.step_seconds * (1 + 1e-9), last_step.least_step_seconds) << policy;
      }
    }
  }
}

TEST(Replay, TraceRoundTripsAndCorruptTraceIsRejected) {
  const RecordedTrace trace = MakeRandomTrace(ModelFamily::kShared, 1);
  const Json::Value file = OrThrow(ParseJsonObject("{\"chunktide\":" + trace.ToJson() + "}"));
  EXPECT_EQ(OrThrow(RecordedTrace::Parse(file)).ToJson(), trace.ToJson());

  const auto replay_corrupted = [&](auto corrupt) {
    Json::Value corrupted = file;
    corrupt(corrupted[RecordedTrace::kJsonKey]);
    OrThrow(ReplayTrace(OrThrow(RecordedTrace::Parse(corrupted))));
  };
  EXPECT_ERROR(replay_corrupted([](Json::Value& json) { json["version"] = 3; }),
               "format version 3");
  EXPECT_ERROR(replay_corrupted([](Json::Value& json) { json["machine"]["up"] = 0; }),
               "corrupt: \"up\"");
  EXPECT_ERROR(replay_corrupted([](Json::Value& json) { json["calls"][0][1] = 999; }),
               "corrupt: call 0");
  EXPECT_ERROR(replay_corrupted([](Json::Value& json) { json["calls"][0][0] = "step"; }),
               "corrupt");
  EXPECT_ERROR(replay_corrupted([](Json::Value& json) { json["calls"].resize(4); }),
               "no complete step");
  EXPECT_ERROR(replay_corrupted([](Json::Value& json) { json = 1; }), "not a chunktide trace");
}

TEST(Replay, StageThreeSendsSixBytesAParameterAtMostAndShardsState) {
  const RecordedTrace trace =
      MakeRecordedTrace(std::vector<int64_t>(64, 1 << 20), 4, 1e-11, [](int /*step*/) {
        std::vector<int> order(64);
        std::ranges::iota(order, 0);
        return order;
      });
  const int64_t parameter_count = 64 << 20;
  for (const int world_size : {2, 8, 64}) {
    const ReplayResult result = OrThrow(ReplayTrace(trace, {.ranks = world_size, .stage = 3}));
    EXPECT_LE(result.last_step.bytes_to_ranks, 6 * parameter_count);
    EXPECT_GE(result.last_step.bytes_to_ranks, 6 * parameter_count * (world_size - 1) / world_size);
    // Two unsharded chunk groups, two gradients, and one gradient's receive buffer.
    EXPECT_LE(result.steps.back().device_peak_bytes,
              1.1 * (14.0 * parameter_count / world_size + 5 * 2 * (1 << 20)));
  }
}

}  // namespace
}  // namespace chunktide
