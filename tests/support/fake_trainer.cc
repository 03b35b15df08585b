#include "support/fake_trainer.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "base/throw.h"
#include "kernel/cpu.h"
#include "support/chunk_manager_auditor.h"

namespace chunktide {
namespace {

constexpr int kGrowthFactor = 3;
constexpr Bytes kGranularity(512);

int64_t DrawBelow(std::mt19937_64& random, int64_t bound) {
  return static_cast<int64_t>(random() % bound);
}
bool DrawBernoulli(std::mt19937_64& random, double probability) {
  return std::bernoulli_distribution(probability)(random);
}
uint64_t MixHash(uint64_t hash, uint64_t value) {
  return std::rotl((hash ^ value) * 0x9e3779b97f4a7c15, 29);
}

void RequireInvariant(bool condition, const char* message) {
  if (!condition) throw std::logic_error(message);
}

struct FakeActivations final : ActivationOwner {
  explicit FakeActivations(Allocation allocation) : memory(std::move(allocation)) {}
  Allocation memory;
};

void GenerateLayers(std::mt19937_64& random, Scenario& scenario) {
  const double frozen_probability = DrawBernoulli(random, 0.3) ? 0.5 : 0;
  const bool has_branches = DrawBernoulli(random, 0.3);
  for (int64_t layer_count = 2 + DrawBelow(random, 9); layer_count > 0; --layer_count) {
    Scenario::Layer layer{
        .activation = Bytes(64 * DrawBelow(random, 40)),
        .input_size = Bytes(DrawBernoulli(random, 0.5) ? 64 * (1 + DrawBelow(random, 60)) : 0)};
    if (has_branches && DrawBernoulli(random, 0.4)) layer.probability = 0.4;
    for (int64_t count = 1 + DrawBelow(random, 3); count > 0; --count) {
      const int64_t max_element_count = DrawBernoulli(random, 0.15) ? 3 : 1500;
      const int64_t element_count =
          DrawBelow(random, DrawBernoulli(random, 0.04) ? 20000 : max_element_count);
      const bool shared = !scenario.tensors.empty() && DrawBernoulli(random, 0.15);
      layer.weights.push_back(
          shared ? TensorId(DrawBelow(random, std::ssize(scenario.tensors)))
                 : scenario.tensors.Add(
                       {"", element_count, !DrawBernoulli(random, frozen_probability)}));
    }
    scenario.layers.push_back(std::move(layer));
  }
}

}  // namespace

Scenario Scenario::Generate(uint64_t seed) {
  std::mt19937_64 random(seed);
  Scenario scenario{.seed = seed};
  GenerateLayers(random, scenario);
  Config& config = scenario.config;
  config.precision = static_cast<Precision>(DrawBelow(random, 3));
  config.gradient_accumulation_steps =
      static_cast<int>(DrawBernoulli(random, 0.6) ? 1 : 2 + DrawBelow(random, 2));
  if (DrawBernoulli(random, 0.3)) {
    config.gradient_precision = DrawBernoulli(random, 0.5) ? Precision::kFp32 : config.precision;
  }
  config.optimizer.weight_decay = 0.1;
  if (DrawBernoulli(random, 0.25)) config.rule = UpdateRule::kLamb;
  if (DrawBernoulli(random, 0.1)) config.gradient_clamp = 0.01;
  scenario.step_count = static_cast<int>(3 + DrawBelow(random, 6));
  scenario.growth_step = static_cast<int>(1 + DrawBelow(random, 12));
  config.optimizer.decoupled_decay = DrawBernoulli(random, 0.8);
  if (DrawBernoulli(random, 0.15)) {
    config.rule = UpdateRule::kSgd;
    config.optimizer.weight_decay = config.optimizer.decoupled_decay ? 0 : 0.1;
    config.optimizer.options = {{"momentum", 0.9}};
  }
  return scenario;
}

Bytes Scenario::ComputeMinDeviceBytes(const Layout& layout) const {
  const Bytes element_size = GetElementSize(GetStateDtypes(config), StateType::kWeight);
  Bytes activations;
  Bytes working_set_bytes;
  for (const Layer& layer : layers) {
    activations += layer.activation * kGrowthFactor;
    Bytes weight_bytes;
    for (const TensorId tensor : layer.weights) {
      weight_bytes +=
          RoundUp(element_size * layout.groups()[layout.locations()[tensor].group].element_count,
                  kGranularity);
    }
    working_set_bytes =
        std::max({working_set_bytes, weight_bytes, RoundUp(layer.input_size, kGranularity) * 2});
  }
  return activations + working_set_bytes + kGranularity * 2;
}

FakeTrainer::FakeTrainer(const Scenario& scenario, const Config& config,
                         const Backend::Options& backend_options,
                         const RuntimeOptions& runtime_options,
                         const FaultInjector::Options& faults, Collectives* collectives)
    : scenario_(scenario),
      rank_info_(collectives != nullptr ? collectives->rank_info() : RankInfo()),
      backend_(backend_options) {
  faults_->SetOptions(faults);
  RetryOnAllocationFailure([&] {
    runtime_ = CheckStatus(
        CreateRuntime(faulty_backend_, scenario.tensors, config, runtime_options, collectives));
  });
  std::mt19937_64 random(scenario.seed);
  for (const TensorId tensor : scenario.tensors.ids()) {
    std::vector<float> values(scenario.tensors[tensor].element_count);
    for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random);
    RetryOnAllocationFailure(
        [&] { CheckStatus(runtime_->state().WriteTensor(tensor, Part::kMaster, values.data())); });
  }
}

template <typename Operation>
void FakeTrainer::RetryOnAllocationFailure(Operation operation) {
  for (;;) {
    try {
      return operation();
    } catch (const AllocationFailed&) {
      continue;
    }
  }
}

void FakeTrainer::CheckStatus(const absl::Status& status) {
  if (runtime_ != nullptr) {
    RuntimeContext& context = runtime_->context();
    const MutexLock lock(context.mutex);
    ChunkManagerAuditor::Result audit = ChunkManagerAuditor::AuditInvariants(context.chunks);
    audit.allocated_bytes[Tier::kDevice] +=
        context.gradients.device_bytes() + context.optimizer.device_bytes();
    const BudgetedAllocator::Usage device = backend_.budget(Tier::kDevice).usage();
    RequireInvariant(audit.allocated_bytes[Tier::kDevice] == device.buffers,
                     "the audited device bytes differ from the allocator's");
    RequireInvariant(
        audit.allocated_bytes[Tier::kHost] == backend_.budget(Tier::kHost).usage().total(),
        "the audited host bytes differ from the allocator's");
    RequireInvariant(device.total() == backend_.allocated(),
                     "the allocator's device bytes differ from the backend's");
    RequireInvariant(
        backend_.allocated() <= backend_.budget(Tier::kDevice).capacity() &&
            audit.allocated_bytes[Tier::kHost] <= backend_.budget(Tier::kHost).capacity(),
        "a budget is exceeded");
    RequireInvariant(
        audit.use_count == (runtime_->sharding().gathers_on_use() ? 0 : std::ssize(groups_in_use_)),
        "the use count differs from the number of acquired chunk groups");
  }
  if (absl::IsUnavailable(status)) throw AllocationFailed();
  OrThrow(status);
}

Bytes FakeTrainer::GetWeightSize(TensorId tensor) const {
  return GetElementSize(GetStateDtypes(scenario_.config), StateType::kWeight) *
         scenario_.tensors[tensor].element_count;
}

Allocation FakeTrainer::AllocateActivation(Bytes size) {
  BudgetedAllocator& allocator = backend_.budget(Tier::kDevice);
  while (!allocator.TryChargeActivation(size)) {
    RetryOnAllocationFailure([&] { CheckStatus(runtime_->EnsureFreeBytes(size)); });
  }
  auto memory =
      std::make_shared<Allocation>(size > Bytes() ? backend_.Allocate(size) : Allocation());
  return {memory->data(), size,
          [memory, size, &allocator](std::byte*) { allocator.ChargeActivation(-size); }};
}

void FakeTrainer::HashBytes(const std::byte* data, Bytes size) {
  backend_.Launch([=, this] {
    for (int64_t i = 0; i < size.count(); ++i) {
      hash_ = MixHash(hash_, static_cast<uint64_t>(data[i]));
    }
  });
}

void FakeTrainer::GenerateValues(std::byte* data, Precision dtype, int64_t count, bool infinite) {
  backend_.Launch([=, this] {
    std::vector<float> values(count);
    for (float& value : values) {
      value = static_cast<float>(static_cast<int16_t>(hash_ = MixHash(hash_, 1))) / 4096;
    }
    if (infinite && count > 0) values.back() = std::numeric_limits<float>::infinity();
    FromFloat(dtype, values.data(), count, data);
  });
}

void FakeTrainer::UseWeights(const std::vector<TensorId>& weights, bool training) {
  std::vector<std::byte*> data;
  const absl::Cleanup release_weights = [&] {
    for (size_t i = 0; i < data.size(); ++i) runtime_->ReleaseWeight(weights[i], Access::kRead);
    groups_in_use_.clear();
  };
  for (const TensorId tensor : weights) {
    RetryOnAllocationFailure([&] {
      const absl::StatusOr<std::byte*> acquired =
          runtime_->AcquireWeight(tensor, Access::kRead, training);
      if (acquired.ok()) {
        groups_in_use_.insert(runtime_->sharding().GetChunkGroup(tensor));
        data.push_back(*acquired);
      }
      CheckStatus(acquired.status());
    });
  }
  for (size_t i = 0; i < weights.size(); ++i) HashBytes(data[i], GetWeightSize(weights[i]));
}

void FakeTrainer::MaybeAddGradient(std::mt19937_64& random, TensorId tensor) {
  // A frozen weight is occasionally unfrozen.
  if (!DrawBernoulli(random, scenario_.tensors[tensor].trainable ? 0.97 : 0.02)) return;
  const bool infinite = DrawBernoulli(random, 0.002);
  Allocation gradient = AllocateActivation(GetWeightSize(tensor));
  GenerateValues(gradient.data(), scenario_.config.precision,
                 scenario_.tensors[tensor].element_count, infinite);
  CheckStatus(runtime_->AddGradient(tensor, std::move(gradient)));
}

// The region's activations have the same size as its input.
CheckpointInput FakeTrainer::SaveInput(Bytes size) {
  const Allocation memory = AllocateActivation(size);
  GenerateValues(memory.data(), Precision::kFp32, size / Bytes(4), false);
  CheckpointInput input;
  RetryOnAllocationFailure([&] {
    RegionActivations region{size};
    if (runtime_->activations().ShouldRetainActivations()) {
      region = {.owner = std::make_shared<FakeActivations>(AllocateActivation(size))};
    }
    input = CheckStatus(runtime_->activations().SaveInput(memory.data(), size, std::move(region)));
  });
  return input;
}

void FakeTrainer::RestoreInput(const CheckpointInput& input, Bytes size) {
  const Allocation memory = AllocateActivation(size);
  RetryOnAllocationFailure([&] {
    retained_region_count_ +=
        CheckStatus(runtime_->activations().RestoreInput(input, memory.data())) != nullptr ? 1 : 0;
  });
  HashBytes(memory.data(), size);
}

void FakeTrainer::RunMicroBatch(std::mt19937_64& random, int step, bool training) {
  struct Frame {
    const Scenario::Layer* layer;
    Allocation activation;
    std::optional<CheckpointInput> input;
  };
  std::vector<Frame> frames;
  const auto pop_frame = [&] {
    if (const auto input = frames.back().input) runtime_->activations().DiscardInput(*input);
    frames.pop_back();
  };
  const absl::Cleanup pop_all_frames = [&] {
    while (!frames.empty()) pop_frame();
  };

  for (const Scenario::Layer& layer : scenario_.layers) {
    if (!DrawBernoulli(random, layer.probability)) continue;
    UseWeights(layer.weights, training);
    Frame& frame = frames.emplace_back(
        &layer,
        AllocateActivation(layer.activation * (step >= scenario_.growth_step ? kGrowthFactor : 1)));
    if (!training || layer.input_size == Bytes()) continue;
    frame.input = SaveInput(layer.input_size);
  }
  if (!training) return;

  RetryOnAllocationFailure([&] { CheckStatus(runtime_->BeginBackward()); });
  for (; !frames.empty(); pop_frame()) {
    const Scenario::Layer& layer = *frames.back().layer;
    if (const auto input = frames.back().input) RestoreInput(*input, layer.input_size);
    UseWeights(layer.weights, training);
    if (frames.back().input) runtime_->activations().EndRecompute();
    for (const TensorId tensor : layer.weights) MaybeAddGradient(random, tensor);
  }
  CheckStatus(runtime_->EndBackward());
}

// Between steps, callers write a weight through an operator, or edit a tensor's state.
void FakeTrainer::AccessStateRandomly(std::mt19937_64& random) {
  const TensorId tensor(DrawBelow(random, std::ssize(scenario_.tensors)));
  if (DrawBernoulli(random, 0.5)) {
    RetryOnAllocationFailure([&] {
      const absl::StatusOr<std::byte*> data =
          runtime_->AcquireWeight(tensor, Access::kWrite, /*training=*/false);
      if (data.ok()) {
        GenerateValues(*data, scenario_.config.precision,
                       scenario_.tensors[tensor].element_count / 2, false);
        runtime_->ReleaseWeight(tensor, Access::kWrite);
      }
      CheckStatus(data.status());
    });
    return;
  }
  const Part part =
      scenario_.tensors[tensor].trainable ? static_cast<Part>(DrawBelow(random, 5)) : Part::kValue;
  std::vector<float> values(scenario_.tensors[tensor].element_count);
  RetryOnAllocationFailure(
      [&] { CheckStatus(runtime_->state().ReadTensor(tensor, part, values.data())); });
  for (float& value : values) value = value * 0.75F + 0.001F;
  const bool is_absent =
      part == Part::kMoment2 && GetStateDtypes(scenario_.config).moment_count < 2;
  if (part == Part::kGradient || is_absent) return;
  RetryOnAllocationFailure(
      [&] { CheckStatus(runtime_->state().WriteTensor(tensor, part, values.data())); });
}

void FakeTrainer::Train() {
  for (int step = 0; step < scenario_.step_count; ++step) {
    const auto reseed = [&](uint64_t salt) {
      const uint64_t seed = MixHash(MixHash(scenario_.seed, step), salt);
      backend_.Launch([=, this] { hash_ = seed; });
      return std::mt19937_64(seed);
    };
    RetryOnAllocationFailure([&] {
      runtime_->DiscardGradients();
      std::mt19937_64 random = reseed(1 + 2 * rank_info_.rank);
      for (int i = 0; i < scenario_.config.gradient_accumulation_steps; ++i) {
        if (DrawBernoulli(random, 0.15)) RunMicroBatch(random, step, /*training=*/false);
        RunMicroBatch(random, step, /*training=*/true);
      }
    });
    StepReport report;
    RetryOnAllocationFailure([&] {
      report = CheckStatus(runtime_->Step(
          [&](TensorId) -> const Hyperparameters& { return scenario_.config.optimizer; }));
    });
    norms_.push_back(report.skipped ? -1 : static_cast<float>(report.grad_norm));
    traffic_ += Bytes(report.bytes_to_device + report.bytes_to_host);
    for (std::mt19937_64 random = reseed(2); DrawBernoulli(random, 0.3);) {
      AccessStateRandomly(random);
    }
  }
}

std::vector<float> FakeTrainer::CollectResults() {
  std::vector<float> results = norms_;
  for (const TensorId tensor : scenario_.tensors.ids()) {
    for (const Part part : {Part::kMaster, Part::kMoment1, Part::kMoment2}) {
      const size_t begin = results.size();
      results.resize(begin + scenario_.tensors[tensor].element_count);
      RetryOnAllocationFailure(
          [&] { CheckStatus(runtime_->state().ReadTensor(tensor, part, results.data() + begin)); });
    }
  }
  runtime_->rank_group().LeaveGroup(/*wait=*/true);
  return results;
}

}  // namespace chunktide
