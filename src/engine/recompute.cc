#include "chunktide/recompute.h"

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "base/log.h"
#include "base/throw.h"
#include "engine/dispatch_fallback.h"
#include "engine/managed_model.h"
#include "engine/region_graph.h"
#include "engine/weight_layout.h"

namespace chunktide {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The RNG and autocast state, which determine a region's result with its inputs and weights.
class RngAutocastState {
 public:
  // Captures the state of the CPU, and of the devices of `inputs`.
  explicit RngAutocastState(const variable_list& inputs) : states_{CaptureState(at::kCPU)} {
    for (const at::Tensor& input : inputs) {
      const bool is_captured = std::ranges::contains(states_, input.device(), &State::device);
      if (!is_captured && !input.is_meta()) states_.push_back(CaptureState(input.device()));
    }
  }

  // Exchanges the captured state with the current one.
  void SwapState() {
    for (State& state : states_) RestoreState(std::exchange(state, CaptureState(state.device)));
  }

 private:
  struct State {
    at::Device device;
    std::vector<uint8_t> rng_state;  // Not a tensor, which would count as an activation.
    bool autocast_enabled;
    at::ScalarType autocast_dtype;
  };

  static State CaptureState(at::Device device) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    const std::scoped_lock lock(generator.mutex());
    const at::Tensor rng_state = generator.get_state();
    const auto* bytes = rng_state.const_data_ptr<uint8_t>();
    return {device, std::vector(bytes, bytes + rng_state.numel()),
            at::autocast::is_autocast_enabled(device.type()),
            at::autocast::get_autocast_dtype(device.type())};
  }

  static void RestoreState(State state) {
    at::Generator generator = at::globalContext().defaultGenerator(state.device);
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(
        at::from_blob(state.rng_state.data(), std::ssize(state.rng_state), at::kByte));
    at::autocast::set_autocast_enabled(state.device.type(), state.autocast_enabled);
    at::autocast::set_autocast_dtype(state.device.type(), state.autocast_dtype);
  }

  std::vector<State> states_;
};

// Runs a region with autocast's cache disabled. Only the end of an autocast scope clears that
// cache, and backward is outside one, so casts made there would outlive the next update.
std::shared_ptr<RegionGraph> RunRegion(const Region& region, const variable_list& inputs,
                                       variable_list& outputs) {
  const absl::Cleanup restore = [enabled = at::autocast::is_autocast_cache_enabled()] {
    at::autocast::set_autocast_cache_enabled(enabled);
  };
  at::autocast::set_autocast_cache_enabled(false);
  return std::make_shared<RegionGraph>(region, inputs, outputs);
}

// A region's input, which the runtime stores in the memory tier that the plan selects.
class SavedInputTensor {
 public:
  static bool CanManage(const at::Tensor& input, const ManagedModel& model) {
    return input.requires_grad() && input.numel() > 0 && input.layout() == at::kStrided &&
           input.device() == model.device_context().device() &&
           input.is_non_overlapping_and_dense() && !input.is_conj() && !input.is_neg() &&
           !input.key_set().has(kManagedKey);
  }

  SavedInputTensor(const at::Tensor& input, const std::shared_ptr<ManagedModel>& model,
                   RegionActivations region)
      : model_(model),
        sizes_(input.sizes().vec()),
        strides_(input.strides().vec()),
        options_(input.options()),
        saved_(OrThrow(model->runtime().activations().SaveInput(
            input.const_data_ptr(), GetByteSize(input), std::move(region)))) {}
  SavedInputTensor(const SavedInputTensor&) = delete;
  SavedInputTensor& operator=(const SavedInputTensor&) = delete;
  ~SavedInputTensor() {
    if (const auto model = model_.lock()) model->runtime().activations().DiscardInput(saved_);
  }

  // Returns the graph that was saved with it, or null if that was freed.
  std::shared_ptr<const RegionGraph> Restore(const ManagedModel& model, at::Tensor& input) const {
    input = at::empty_strided(sizes_, strides_, options_).requires_grad_();
    return std::static_pointer_cast<const RegionGraph>(
        OrThrow(model.runtime().activations().RestoreInput(saved_, input.mutable_data_ptr())));
  }
  bool has_retainable_region() const { return saved_.retainable_bytes > Bytes(); }

 private:
  const WeakManagedModel model_;
  const std::vector<int64_t> sizes_;
  const std::vector<int64_t> strides_;
  const at::TensorOptions options_;
  const CheckpointInput saved_;
};

// Frees `graph`, and returns the memory that retaining it would use: the bytes freed, plus the
// inputs and outputs to which it may have had the only lasting reference.
Bytes FreeAndMeasureGraph(std::shared_ptr<RegionGraph> graph, const variable_list& inputs,
                          const variable_list& outputs, const ManagedModel& model) {
  const auto get_use_count = [](const at::Tensor& tensor) {
    return tensor.defined() && tensor.has_storage() ? tensor.storage().use_count() : 0;
  };
  std::vector<size_t> use_counts(outputs.size());
  std::ranges::transform(outputs, use_counts.begin(), get_use_count);
  const BudgetedAllocator& device = *model.backend().tiers().front()->budget();
  const Bytes before = device.usage().activations;
  graph = nullptr;
  Bytes size = std::max(before - device.usage().activations, Bytes());
  for (const at::Tensor& input : inputs) {
    if (SavedInputTensor::CanManage(input, model)) size += GetByteSize(input);
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (get_use_count(outputs[i]) < use_counts[i]) size += GetByteSize(outputs[i]);
  }
  return size;
}

// The state that a region's forward saves for its backward.
class RecomputeContext : public torch::CustomClassHolder {
 public:
  RecomputeContext(Region region, const variable_list& inputs)
      : region_(std::move(region)), rng_autocast_state_(inputs), saved_(inputs.size()) {}

  // Resets the elements of `inputs` that the engine saves. Autograd saves the others.
  variable_list Forward(variable_list& inputs) {
    RegionScope scope;
    variable_list outputs;
    auto graph = RunRegion(region_, inputs, outputs);
    const std::shared_ptr<ManagedModel>& model = scope.model;
    if (model == nullptr) return outputs;
    model_ = WeakManagedModel(model);
    update_count_ = model->update_count();

    // A retainable region has no side effect that recomputation would repeat, and no nested region.
    RegionActivations activations;
    if (!model->PollBufferChanges() && scope.is_retainable) {
      if (model->runtime().activations().ShouldRetainActivations()) {
        activations.owner = std::move(graph);
        access_log_ = std::move(scope.access_log);
      } else {
        activations.size = FreeAndMeasureGraph(std::move(graph), inputs, outputs, *model);
      }
    }
    graph = nullptr;

    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!SavedInputTensor::CanManage(inputs[i], *model)) continue;
      saved_[i] =
          std::make_unique<SavedInputTensor>(inputs[i], model, std::exchange(activations, {}));
      inputs[i].reset();
    }
    return outputs;
  }

  variable_list Backward(variable_list inputs, const variable_list& gradients) {
    const std::shared_ptr<ManagedModel> model = model_.lock();
    if (update_count_ && (model == nullptr || model->update_count() != update_count_)) {
      throw Error("a region's weights were updated between its forward and its backward");
    }
    std::shared_ptr<const RegionGraph> graph;
    bool is_retainable = false;
    for (size_t i = inputs.size(); i-- > 0;) {
      if (const std::unique_ptr<SavedInputTensor> saved = std::move(saved_[i])) {
        graph = saved->Restore(*model, inputs[i]);
        is_retainable = saved->has_retainable_region();
      }
    }
    if (graph != nullptr && graph->IsUnmodified()) {
      ReplayWeightAccesses(access_log_);
    } else {
      if (graph != nullptr) Log("recomputing a retained region whose input or output was modified");
      graph = nullptr;
      graph = RecomputeAndLog(inputs, model.get());
    }
    inputs.clear();
    if (is_retainable) model->runtime().activations().EndRecompute();
    return graph->Backward(gradients);
  }

 private:
  std::shared_ptr<RegionGraph> RecomputeAndLog(const variable_list& inputs, ManagedModel* model) {
    if (model == nullptr || !model->runtime().config().reports.recomputation) {
      return RecomputeGraph(inputs);
    }
    Backend& backend = model->backend();
    ManagedModel::RegionTiming timing{OrThrow(backend.RecordEvent())};
    std::shared_ptr<RegionGraph> graph = RecomputeGraph(inputs);
    timing.end = OrThrow(backend.RecordEvent());
    for (const at::Tensor& input : inputs) timing.input_bytes += GetByteSize(input);
    model->region_timings().withLock([&](auto& timings) { timings.push_back(timing); });
    return graph;
  }

  std::shared_ptr<RegionGraph> RecomputeGraph(const variable_list& inputs) {
    rng_autocast_state_.SwapState();
    const absl::Cleanup restore = [this] { rng_autocast_state_.SwapState(); };
    const RegionScope scope;
    variable_list outputs;
    return RunRegion(region_, inputs, outputs);
  }

  const Region region_;
  RngAutocastState rng_autocast_state_;
  std::vector<std::unique_ptr<SavedInputTensor>> saved_;  // By input. Null if autograd saves it.
  WeakManagedModel model_;
  std::optional<int64_t> update_count_;   // Set if the region used an engine's weights.
  std::vector<WeightAccess> access_log_;  // Set if the graph was retained.
};

struct RecomputeFunction : torch::autograd::Function<RecomputeFunction> {
  // `anchor` needs a gradient, so that the region's weights get gradients even if no input does.
  // NOLINTNEXTLINE(readability-identifier-naming): LibTorch's name.
  static variable_list forward(AutogradContext* context, const at::Tensor& /*anchor*/,
                               at::TensorList list, Region* region) {
    variable_list inputs = list.vec();
    auto state = c10::make_intrusive<RecomputeContext>(std::move(*region), inputs);
    variable_list outputs = state->Forward(inputs);
    context->set_materialize_grads(false);
    context->save_for_backward(std::move(inputs));
    context->saved_data["state"] = c10::IValue::make_capsule(std::move(state));
    return outputs;
  }

  // NOLINTNEXTLINE(readability-identifier-naming): LibTorch's name.
  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const c10::IValue capsule = std::exchange(context->saved_data["state"], {});
    if (capsule.isNone()) throw Error("backward ran twice through one recomputed region");
    variable_list results = static_cast<RecomputeContext&>(*capsule.toCapsule())
                                .Backward(context->get_saved_variables(), gradients);
    results.emplace(results.begin());
    results.emplace_back();
    return results;
  }
};

}  // namespace

std::vector<at::Tensor> Recompute(Region region, const std::vector<at::Tensor>& inputs) {
  if (!std::ranges::all_of(inputs, &at::Tensor::defined)) {
    throw Error("an input of a recomputed region is undefined");
  }
  if (!at::GradMode::is_enabled()) return region(inputs);
  return RecomputeFunction::apply(at::empty({0}).requires_grad_(), at::TensorList(inputs), &region);
}

at::Tensor Recompute(std::function<at::Tensor(const at::Tensor&)> region, const at::Tensor& input) {
  return Recompute([region = std::move(region)](
                       const variable_list& inputs) { return variable_list{region(inputs[0])}; },
                   variable_list{input})[0];
}

}  // namespace chunktide
