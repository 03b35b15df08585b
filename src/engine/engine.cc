#include "chunktide/engine.h"

#include <c10/util/Logging.h>
#include <torch/nn/modules/embedding.h>

#include <algorithm>
#include <format>
#include <ranges>

#include "absl/cleanup/cleanup.h"
#include "base/launcher_environment.h"
#include "base/log.h"
#include "base/throw.h"
#include "config/validate.h"
#include "engine/backward_weight_guards.h"
#include "engine/engine_factory.h"
#include "engine/gradient_capture.h"
#include "engine/managed_model.h"
#include "engine/model_checkpoint.h"
#include "engine/reporter.h"
#include "engine/weight_layout.h"
#include "engine/weight_set.h"
#include "report/runtime_reports.h"

namespace chunktide {
namespace {

void WriteToC10Log(std::string_view message, const std::source_location& location) {
  // It reads TORCH_CPP_LOG_LEVEL. Only PyTorch's Python module calls it otherwise.
  [[maybe_unused]] static const bool kInitialized = (c10::initLogging(), true);
  const auto source =
      c10::SourceLocation::current(location.file_name(), location.function_name(), location.line());
  c10::MessageLogger(source, c10::GLOG_INFO).stream() << "chunktide: " << message;
}
[[maybe_unused]] const bool kLogSinkInstalled = (log_sink = &WriteToC10Log, true);

ManagedModel::GroupIndex BuildGroupIndex(const ModelTensors& tensors,
                                         const std::vector<ParameterGroup>& groups) {
  std::map<const c10::TensorImpl*, std::string_view> names;
  for (const auto& [name, weight] : tensors.weights) {
    names.emplace(weight.unsafeGetTensorImpl(), name);
  }
  ManagedModel::GroupIndex index;
  for (size_t group = 0; group < groups.size(); ++group) {
    for (const at::Tensor& weight : groups[group].weights) {
      const auto name = names.find(weight.unsafeGetTensorImpl());
      if (name == names.end()) {
        throw Error(std::format(
            "parameter group {} has a tensor that is not one of the model's weights", group));
      }
      if (index.emplace(name->first, group).first->second != group) {
        throw Error(std::format("{} is in two parameter groups", name->second));
      }
    }
  }
  return index;
}

// Restores the model's parameters on destruction, even if TakeOwnership threw.
struct ManagedModelOwner {
  std::shared_ptr<ManagedModel> model;
  WeakManagedModel weak_model;

  ~ManagedModelOwner() {
    if (weak_model.lock() != nullptr) {
      BackwardWeightGuards::UnregisterNodes(*model);
      model->RestoreParameters();
    } else if (model != nullptr) {
      // A forked child leaks the model, whose destructor would join threads that do not exist.
      new (std::nothrow) std::shared_ptr(model);
    }
  }
};

}  // namespace

// Engine's state, and the operations that several of its methods share.
struct Engine::Impl {
  Impl(const ModelTensors& tensors, const Config& config,
       std::vector<ParameterGroup> initial_groups, const EngineOptions& options)
      : get_current_weights(tensors.get_current_weights),
        saved_buffers(GetUnmanagedTensors(tensors)),
        schedule(config.schedule),
        micro_batch_count(config.gradient_accumulation_steps) {
    // Before anything can throw, since a misspelled key may be the cause of the error.
    if (LauncherEnvironment::Read().value_or(LauncherEnvironment()).rank == 0) {
      std::ranges::for_each(config.warnings, EmitWarning);
    }
    if (initial_groups.empty()) {
      initial_groups.push_back(
          {std::ranges::to<std::vector>(std::views::values(tensors.weights)), config.optimizer});
    }
    for (const ParameterGroup& group : initial_groups) {
      configured_groups.push_back(group.hyperparameters);
      initial_lrs.push_back(group.hyperparameters.lr);
    }
    groups = configured_groups;
    ApplySchedule({}, groups);

    owner.model = std::make_shared<ManagedModel>(tensors, BuildGroupIndex(tensors, initial_groups),
                                                 config, options);
    owner.weak_model = WeakManagedModel(owner.model);
    model().TakeOwnership();
    for (const TensorId id : model().weights().ids()) {
      captures.emplace_back(std::make_shared<GradientCapture>(model(), id))->RegisterHooks();
    }
    reporter = std::make_unique<Reporter>(model());
  }

  ManagedModel& model() const {
    if (owner.weak_model.lock() == nullptr) {
      throw Error("an engine cannot be used in a forked process");
    }
    return *owner.model;
  }
  Runtime& runtime() const { return model().runtime(); }

  // Also applies the caller's changes to the weight's data and grad().
  TensorId ResolveWeight(const at::Tensor& weight) const {
    if (weight.defined() && ManagedModel::FromTensor(weight) == nullptr) model().ReattachWeights();
    const TensorId id = model().GetTensorId(weight);
    if (!in_backward) captures[id]->ReconcileMarker();
    return id;
  }

  void ReconcileMarkers() const {
    for (const auto& capture : captures) capture->ReconcileMarker();
  }

  bool HasAnyGradient() const {
    return std::ranges::any_of(model().weights().ids(),
                               [this](TensorId id) { return runtime().state().HasGradient(id); });
  }

  void ValidateGroups() const {
    const UpdateRule rule = runtime().config().rule;
    for (const Hyperparameters& group : groups) OrThrow(ValidateSettings(group, rule));
  }

  void ApplySchedule(const Progress& progress, std::vector<Hyperparameters>& target) const {
    if (schedule) schedule->Apply(progress.updates - progress.schedule_start, initial_lrs, target);
  }

  void ResetAccumulation(bool updated) {
    for (const auto& capture : captures) capture->ClearMarker(updated);
    step_call_count = 0;
    backward_reached_weight.reset();
  }

  ManagedModelOwner owner;
  IdVector<TensorId, std::shared_ptr<GradientCapture>> captures;
  std::unique_ptr<Reporter> reporter;
  const WeightGetter get_current_weights;
  NamedTensors saved_buffers;
  std::vector<Hyperparameters> groups;
  std::vector<Hyperparameters> configured_groups;
  std::vector<double> initial_lrs;
  const std::optional<Schedule> schedule;
  const int micro_batch_count;
  int step_call_count = 0;  // Since the last accumulation boundary.
  // Whether a Backward of this step gave a trained weight a gradient. Empty until one finishes.
  std::optional<bool> backward_reached_weight;
  bool in_backward = false;
};

struct EngineFactory {
  static Engine Create(const auto&... arguments) {
    return Engine(std::make_unique<Engine::Impl>(arguments...));
  }
};

Engine MakeEngine(const ModelTensors& model, const Config& config, const EngineOptions& options,
                  const std::vector<ParameterGroup>& groups) {
  return EngineFactory::Create(model, config, groups, options);
}

Engine::Engine(const ModelTensors& model, const Config& config, std::vector<ParameterGroup> groups)
    : impl_(std::make_unique<Impl>(model, config, std::move(groups), EngineOptions())) {}
Engine::Engine(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

void Engine::Backward(const at::Tensor& loss) {
  if (!loss.defined() || loss.numel() != 1 || !loss.requires_grad()) {
    throw Error(interpreter_hooks.translate_api_names(
        "Engine::Backward needs a loss of one element that requires a gradient"));
  }
  ManagedModel& model = impl_->model();
  if (std::exchange(impl_->in_backward, true)) {
    throw Error(interpreter_hooks.translate_api_names("Engine::Backward is not reentrant"));
  }
  const absl::Cleanup end_backward = [&] {
    impl_->in_backward = false;
    impl_->reporter->OnBackwardEnd();
    model.device_context().ResetModelScope();
  };
  try {
    impl_->ReconcileMarkers();
    const ModelScopeGuard scope = model.device_context().EnterModelScope();
    const double loss_factor = OrThrow(model.runtime().BeginBackward());
    const BackwardWeightGuards guards;
    impl_->reporter->OnBackwardBegin(loss);
    const at::AutoGradMode enable_grad(true);
    // In fp32, because the loss scale may exceed fp16's range.
    (loss_factor == 1 ? loss : loss.to(at::kFloat) * loss_factor).backward();
    OrThrow(model.runtime().EndBackward());
    if (ranks() > 1) {
      // Marks gradients that only a peer produced, so that zero_grad acts alike on all ranks.
      for (const TensorId id : model.weights().ids()) {
        if (model.runtime().state().HasGradient(id)) impl_->captures[id]->SetMarker();
      }
    }
    impl_->backward_reached_weight =
        impl_->backward_reached_weight.value_or(false) || impl_->HasAnyGradient();
  } catch (...) {
    ZeroGrad();
    throw;
  }
}

StepReport Engine::Step(Boundary boundary) {
  if (boundary == Boundary::kLater || (boundary == Boundary::kConfigured && !at_boundary())) {
    ++impl_->step_call_count;
    return {};
  }
  ManagedModel& model = impl_->model();
  impl_->ValidateGroups();
  CheckWeightSet(model, impl_->get_current_weights, /*trainable_only=*/true);
  model.ReattachWeights();
  impl_->ReconcileMarkers();
  if (impl_->backward_reached_weight == false && !impl_->HasAnyGradient()) {
    ZeroGrad();
    throw Error(
        "no trained weight received a gradient in this step. Check that the loss depends on a "
        "weight that requires a gradient and is in a parameter group");
  }
  const int64_t step_count = progress().steps;
  const absl::StatusOr<StepReport> result =
      model.runtime().Step([&](TensorId id) -> const Hyperparameters& {
        return impl_->groups[model.weights()[id].group.value_or(0)];
      });
  // A call that fails before it counts the step keeps the gradients.
  if (progress().steps > step_count) {
    const bool updated = result.ok() && !result->skipped;
    impl_->ResetAccumulation(updated);
    if (updated) model.RecordUpdate();
    BackwardWeightGuards::UnregisterNodes(model);
  }
  StepReport report = OrThrow(result);
  if (model.backend().pinning_failed()) {
    TORCH_WARN_ONCE("chunktide could not pin host memory, so its copies are slower");
  }
  report.lr = impl_->groups[0].lr;
  if (!report.skipped) impl_->ApplySchedule(progress(), impl_->groups);
  impl_->reporter->OnStepEnd(report);
  return report;
}

bool Engine::at_boundary() const { return impl_->step_call_count + 1 >= impl_->micro_batch_count; }

double Engine::GradientNorm() {
  impl_->ReconcileMarkers();
  return OrThrow(impl_->runtime().ComputeGradientNorm());
}

void Engine::ZeroGrad() {
  impl_->runtime().DiscardGradients();
  impl_->ResetAccumulation(/*updated=*/false);
}

Hyperparameters& Engine::group(size_t index) {
  if (index >= group_count()) {
    throw Error(std::format("there is no parameter group {}, only {}", index, group_count()));
  }
  return impl_->groups[index];
}

at::Tensor Engine::Read(const at::Tensor& weight, Part part) {
  return impl_->model().ReadPart(impl_->ResolveWeight(weight), part);
}

void Engine::Write(const at::Tensor& weight, Part part, const at::Tensor& values) {
  const TensorId id = impl_->ResolveWeight(weight);
  const ManagedModel::Weight& target = impl_->model().weights()[id];
  if (part == Part::kGradient && !target.group) {
    throw Error(target.name + " is in no parameter group, so it has no gradient");
  }
  impl_->model().WritePart(id, part, values);
  if (part == Part::kGradient) impl_->captures[id]->SetMarker();
  if (part == Part::kValue || part == Part::kMaster) {
    target.tensor.unsafeGetTensorImpl()->bump_version();
  }
}

void Engine::Edit(const at::Tensor& weight, Part part,
                  const std::function<void(at::Tensor&)>& edit) {
  at::Tensor values = Read(weight, part);
  edit(values);
  Write(weight, part, values);
}

int64_t Engine::UpdateCount(const at::Tensor& weight) {
  return impl_->runtime().state().GetUpdateCount(impl_->ResolveWeight(weight));
}

void Engine::SetUpdateCount(const at::Tensor& weight, int64_t count) {
  if (count < 0) throw Error(std::format("the update count is {}, expected at least 0", count));
  impl_->runtime().state().SetUpdateCount(impl_->ResolveWeight(weight), count);
}

void Engine::SetProgress(const Progress& progress) {
  ZeroGrad();
  impl_->runtime().state().SetProgress(progress);
  impl_->ApplySchedule(progress, impl_->groups);
}

std::filesystem::path Engine::Save(const std::filesystem::path& directory,
                                   const SaveOptions& options) {
  CheckWeightSet(impl_->model(), impl_->get_current_weights, /*trainable_only=*/false);
  // Stores only the groups that Load cannot derive from the config and the step counters.
  impl_->ValidateGroups();
  std::vector<Hyperparameters> expected = impl_->configured_groups;
  impl_->ApplySchedule(progress(), expected);
  std::vector<std::optional<Hyperparameters>> changed(group_count());
  for (size_t i = 0; i < group_count(); ++i) {
    if (group(i) != expected[i]) changed[i] = group(i);
  }
  return SaveModel(impl_->model(), impl_->saved_buffers, std::move(changed), directory, options);
}

Checkpoint Engine::Load(const std::filesystem::path& directory, const LoadOptions& options) {
  CheckWeightSet(impl_->model(), impl_->get_current_weights, /*trainable_only=*/false);
  LoadedCheckpoint loaded = LoadModel(impl_->model(), impl_->saved_buffers, directory, options);
  BackwardWeightGuards::UnregisterNodes(impl_->model());
  const Manifest& manifest = loaded.manifest;
  Progress restored = options.weights_only ? progress() : manifest.progress;
  if (options.restart_schedule) restored.schedule_start = restored.updates;
  if (manifest.precision != Precision::kFp16) restored.loss_scale = progress().loss_scale;
  if (!options.weights_only) impl_->groups = impl_->configured_groups;
  SetProgress(restored);
  if (!options.weights_only && !options.restart_schedule &&
      manifest.groups.size() == group_count()) {
    for (size_t i = 0; i < group_count(); ++i) group(i) = manifest.groups[i].value_or(group(i));
  }
  return std::move(loaded.summary);
}

std::vector<double> Engine::Sum(const std::vector<double>& values) {
  const std::string local_bytes(reinterpret_cast<const char*>(values.data()),
                                values.size() * sizeof(double));
  std::vector<double> sums(values.size());
  for (const std::string& peer_bytes :
       OrThrow(impl_->runtime().rank_group().AllGatherStrings(local_bytes))) {
    if (peer_bytes.size() != local_bytes.size()) {
      throw Error(std::format("rank {} passed {} values to Engine::Sum, and a peer rank {}", rank(),
                              values.size(), peer_bytes.size() / sizeof(double)));
    }
    std::vector<double> terms(values.size());
    std::ranges::copy(peer_bytes, reinterpret_cast<char*>(terms.data()));
    std::ranges::transform(sums, terms, sums.begin(), std::plus());
  }
  return sums;
}

at::Device Engine::device() const { return impl_->model().device_context().device(); }
void Engine::Synchronize() { OrThrow(impl_->runtime().Synchronize()); }
size_t Engine::group_count() const { return impl_->groups.size(); }
Progress Engine::progress() const { return impl_->runtime().state().GetProgress(); }
void Engine::SetSavedBuffers(NamedTensors buffers) { impl_->saved_buffers = std::move(buffers); }
int Engine::rank() const { return impl_->model().rank_info().rank; }
int Engine::ranks() const { return impl_->model().rank_info().world_size; }
void Engine::Barrier() { Sum({}); }
void Engine::Leave(bool wait) { impl_->runtime().rank_group().LeaveGroup(wait); }
PlanReport Engine::plan() const { return GetPlanReport(impl_->runtime()); }

ModelTensors TensorsOf(const torch::nn::Module& model) {
  ModelTensors tensors{.weights = model.named_parameters().pairs(),
                       .buffers = model.named_buffers().pairs(),
                       .get_current_weights = MakeWeightGetter(model)};
  model.apply([&](const torch::nn::Module& module) {
    if (const auto* embedding = module.as<torch::nn::Embedding>()) {
      tensors.embeddings.push_back(embedding->weight);
    }
  });
  return tensors;
}

void DropWeights(torch::nn::Module& layer) {
  for (const at::Tensor& weight : layer.parameters()) {
    if (!weight.is_floating_point()) continue;
    weight.set_data(Placeholder(weight.sizes(), weight.scalar_type()));
  }
}

}  // namespace chunktide
