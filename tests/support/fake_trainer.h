#pragma once

#include <memory>
#include <random>
#include <set>
#include <vector>

#include "distributed/sharded_parameter_store.h"
#include "report/runtime_reports.h"
#include "support/fault_injecting_backend.h"
#include "support/lazy_stream_backend.h"

namespace chunktide {

// A model and its training loop, generated from a seed.
struct Scenario {
  struct Layer {
    std::vector<TensorId> weights;  // Acquired together. Layers may share them.
    Bytes activation;               // Lives from its forward to its backward.
    Bytes input_size;               // Of its checkpoint input, or zero.
    double probability = 1;         // Of running in a micro-batch.
  };

  static Scenario Generate(uint64_t seed);
  // The device memory that training needs if all other state is on the host.
  Bytes ComputeMinDeviceBytes(const Layout& layout) const;

  uint64_t seed = 0;
  TensorSpecs tensors;
  std::vector<Layer> layers;
  Config config;
  int step_count = 0;
  int growth_step = 0;  // From this step on, activations are larger.
};

// Trains a scenario through a Runtime. Its "operators" hash every byte that they read into the
// gradients, so one stale or misplaced byte changes all later results.
//
// After every call it checks the byte accounting and the use counts. It retries after an injected
// allocation failure, and throws any other error.
class FakeTrainer {
 public:
  FakeTrainer(const Scenario& scenario, const Config& config,
              const Backend::Options& backend_options, const RuntimeOptions& runtime_options,
              const FaultInjector::Options& faults = {}, Collectives* collectives = nullptr);

  void Train();

  // Returns every gradient norm, and then every master and moment.
  std::vector<float> CollectResults();
  Bytes traffic() const { return traffic_; }
  int retained_region_count() const { return retained_region_count_; }
  PlanReport GetPlan() const { return GetPlanReport(*runtime_); }

 private:
  struct AllocationFailed {};
  template <typename Operation>
  void RetryOnAllocationFailure(Operation operation);
  void CheckStatus(const absl::Status& status);
  template <typename T>
  T CheckStatus(absl::StatusOr<T> result) {
    CheckStatus(result.status());
    return *std::move(result);
  }

  void RunMicroBatch(std::mt19937_64& random, int step, bool training);
  void UseWeights(const std::vector<TensorId>& weights, bool training);
  CheckpointInput SaveInput(Bytes size);
  void RestoreInput(const CheckpointInput& input, Bytes size);
  void MaybeAddGradient(std::mt19937_64& random, TensorId tensor);
  void AccessStateRandomly(std::mt19937_64& random);
  Allocation AllocateActivation(Bytes size);
  void HashBytes(const std::byte* data, Bytes size);
  void GenerateValues(std::byte* data, Precision dtype, int64_t count, bool infinite);
  Bytes GetWeightSize(TensorId tensor) const;

  const Scenario& scenario_;
  const RankInfo rank_info_;  // Each rank takes its own branches, and evaluates independently.
  LazyStreamBackend backend_;
  const std::shared_ptr<FaultInjector> faults_ = std::make_shared<FaultInjector>();
  FaultInjectingBackend faulty_backend_{backend_, faults_};
  uint64_t hash_ = 0;  // Only the compute stream accesses it.
  std::unique_ptr<Runtime> runtime_;
  std::set<ChunkGroupId> groups_in_use_;
  std::vector<float> norms_;
  Bytes traffic_;
  int retained_region_count_ = 0;
};

}  // namespace chunktide
