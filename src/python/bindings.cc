#include "python/bindings.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "base/json.h"
#include "base/throw.h"
#include "chunktide/engine.h"
#include "chunktide/error.h"
#include "chunktide/held_weights.h"
#include "chunktide/recompute.h"
#include "engine/managed_model.h"
#include "engine/weight_layout.h"
#include "engine/weight_set.h"
#include "optim/optimizer.h"

namespace chunktide {
namespace {

using Tensors = std::vector<at::Tensor>;

// Python can reset these before it garbage-collects them.
struct PyEngine : std::unique_ptr<Engine> {};
struct PyHeldWeights : std::unique_ptr<HeldWeights> {};

Engine& Unwrap(const PyEngine& engine) {
  if (engine == nullptr) throw Error("the engine has been destroyed");
  return *engine;
}

template <typename Result, typename... Args>
auto WrapMethod(Result (Engine::*method)(Args...)) {
  return WithoutGil([method](const PyEngine& engine, const std::remove_cvref_t<Args>&... args) {
    return (Unwrap(engine).*method)(args...);
  });
}

PyEngine CreateEngine(const NamedTensors& weights, const NamedTensors& buffers,
                      const Tensors& embeddings, const WeightGetter& get_current_weights,
                      Config config, const std::vector<Tensors>& group_weights,
                      std::optional<c10d::ProcessGroup*> process_group) {
  config.distribution.process_group = process_group.value_or(nullptr);
  // An LRScheduler applies the schedule, so that the caller can step and replace it.
  config.schedule.reset();
  std::vector<ParameterGroup> groups;
  groups.reserve(group_weights.size());
  for (const Tensors& members : group_weights) groups.push_back({members, config.optimizer});
  const ModelTensors model{weights, buffers, embeddings, get_current_weights};
  return {std::make_unique<Engine>(model, config, std::move(groups))};
}

void BindConfig(py::module_& module) {
  py::class_<Optimizer>(module, "OptimizerSpec")
      .def_readonly("class_name", &Optimizer::class_name)
      .def_readonly("state_names", &Optimizer::state_names)
      .def_property_readonly(
          "option_names",
          [](const Optimizer& optimizer) {
            return std::ranges::to<std::vector>(std::views::keys(optimizer.options));
          })
      .def_readonly("uses_betas", &Optimizer::uses_betas)
      .def_readonly("compresses_momentum", &Optimizer::compresses_momentum);
  module.def("get_optimizer_specs", [] { return std::ranges::to<std::vector>(GetOptimizers()); });
  py::class_<Hyperparameters>(module, "Hyperparameters")
      .def(py::init<double, double, double, double, double, bool, bool, double, double,
                    std::map<std::string, double>>())
      .def_readonly("lr", &Hyperparameters::lr)
      .def_readonly("beta1", &Hyperparameters::beta1)
      .def_readonly("beta2", &Hyperparameters::beta2)
      .def_readonly("eps", &Hyperparameters::eps)
      .def_readonly("weight_decay", &Hyperparameters::weight_decay)
      .def_readonly("decoupled_decay", &Hyperparameters::decoupled_decay)
      .def_readonly("bias_correction", &Hyperparameters::bias_correction)
      .def_readonly("min_coeff", &Hyperparameters::min_coeff)
      .def_readonly("max_coeff", &Hyperparameters::max_coeff)
      .def_readonly("options", &Hyperparameters::options);
  py::class_<Schedule>(module, "Schedule")
      .def("apply",
           [](const Schedule& schedule, int64_t updates, const std::vector<double>& initial_lrs,
              std::vector<Hyperparameters> groups) {
             schedule.Apply(updates, initial_lrs, groups);
             return groups;
           });
  py::class_<Config>(module, "Config")
      .def_static("from_file", &Config::FromFile)
      .def_static("from_json", &Config::FromJson)
      .def_property_readonly("schedule", [](const Config& config) { return config.schedule; })
      .def_property(
          "optimizer_spec", [](const Config& config) { return GetOptimizer(config.rule); },
          [](Config& config, const Optimizer& optimizer) {
            const UpdateRule rule = FindUpdateRule(optimizer.name).value_or(config.rule);
            if (std::exchange(config.rule, rule) != rule) config.optimizer.options.clear();
          })
      .def_readonly("names_optimizer", &Config::names_optimizer)
      .def_readonly("optimizer", &Config::optimizer)
      .def_property_readonly("dtype",
                             [](const Config& config) { return ToScalarType(config.precision); })
      .def_readonly("cast_inputs", &Config::cast_inputs)
      .def_readonly("autocast", &Config::autocast)
      .def_readonly("gradient_clipping", &Config::gradient_clipping)
      .def_readonly("micro_batch_size", &Config::micro_batch_size)
      .def_readonly("gradient_accumulation_steps", &Config::gradient_accumulation_steps)
      .def_readonly("steps_per_print", &Config::steps_per_print)
      .def_property_readonly("train_batch_size", &Config::GetTrainBatchSize)
      .def_property_readonly(
          "world_size", [](const Config& config) { return config.distribution.ranks.value_or(1); })
      .def_property_readonly("stage",
                             [](const Config& config) { return config.distribution.stage; })
      .def_property_readonly(
          "has_fp32_gradients",
          [](const Config& config) { return config.gradient_precision == Precision::kFp32; })
      .def_readonly("dataloader_drop_last", &Config::dataloader_drop_last)
      .def_readwrite("warnings", &Config::warnings);
  module.def("normalize_json",
             [](const std::string& text) { return ToJson(OrThrow(ParseJsonObject(text))); });
}

void BindReports(py::module_& module) {
  py::class_<StepReport>(module, "StepReport")
      .def_readonly("boundary", &StepReport::boundary)
      .def_readonly("skipped", &StepReport::skipped)
      .def_readonly("step", &StepReport::step)
      .def_readonly("grad_norm", &StepReport::grad_norm)
      .def_readonly("lr", &StepReport::lr)
      .def_readonly("loss_scale", &StepReport::loss_scale)
      .def_readonly("device_peak_bytes", &StepReport::device_peak_bytes)
      .def_readonly("host_peak_bytes", &StepReport::host_peak_bytes)
      .def_readonly("bytes_to_device", &StepReport::bytes_to_device)
      .def_readonly("bytes_to_host", &StepReport::bytes_to_host)
      .def_readonly("bytes_to_ranks", &StepReport::bytes_to_ranks)
      .def_readonly("misses", &StepReport::misses)
      .def_readonly("stall_seconds", &StepReport::stall_seconds);
  py::class_<PlanReport>(module, "PlanReport")
      .def_readonly("stage", &PlanReport::stage)
      .def_readonly("resident", &PlanReport::resident)
      .def_readonly("parked", &PlanReport::parked)
      .def_readonly("streamed", &PlanReport::streamed)
      .def_readonly("cpu", &PlanReport::cpu)
      .def_readonly("frozen", &PlanReport::frozen)
      .def_readonly("split", &PlanReport::split)
      .def_readonly("cached", &PlanReport::cached)
      .def_readonly("regions", &PlanReport::regions)
      .def_readonly("kept_regions", &PlanReport::kept_regions)
      .def_readonly("activation_bytes", &PlanReport::activation_bytes)
      .def_readonly("device_bytes", &PlanReport::device_bytes)
      .def_readonly("host_bytes", &PlanReport::host_bytes)
      .def_readonly("predicted_step_seconds", &PlanReport::predicted_step_seconds)
      .def("__repr__", [](const PlanReport& plan) {
        return interpreter_hooks.translate_api_names(plan.ToString());
      });
}

void BindEngine(py::module_& module) {
  py::enum_<Part>(module, "Part")
      .value("VALUE", Part::kValue)
      .value("MASTER", Part::kMaster)
      .value("GRADIENT", Part::kGradient)
      .value("MOMENT1", Part::kMoment1)
      .value("MOMENT2", Part::kMoment2);
  py::class_<PyEngine>(module, "Engine")
      .def(py::init(WithoutGil(&CreateEngine)))
      .def("close", WithoutGil([](PyEngine& engine) { engine.reset(); }))
      .def("backward", WrapMethod(&Engine::Backward))
      .def("step", WithoutGil([](PyEngine& engine, bool is_boundary) {
             return Unwrap(engine).Step(is_boundary ? Boundary::kNow : Boundary::kLater);
           }),
           py::arg("is_boundary"))
      .def("compute_gradient_norm", WrapMethod(&Engine::GradientNorm))
      .def("synchronize", WrapMethod(&Engine::Synchronize))
      .def("read", WrapMethod(&Engine::Read))
      .def("write", WrapMethod(&Engine::Write))
      .def("get_update_count", WrapMethod(&Engine::UpdateCount))
      .def("set_update_count", WrapMethod(&Engine::SetUpdateCount))
      .def("set_progress", WrapMethod(&Engine::SetProgress))
      .def("set_saved_buffers", WrapMethod(&Engine::SetSavedBuffers))
      .def("save", WrapMethod(&Engine::Save))
      .def("load", WrapMethod(&Engine::Load))
      .def("barrier", WrapMethod(&Engine::Barrier))
      .def("leave", WithoutGil([](PyEngine& engine, bool wait) {
             if (engine) engine->Leave(wait);
           }))
      .def("get_progress", WithoutGil([](PyEngine& engine) { return Unwrap(engine).progress(); }))
      .def("get_plan", WithoutGil([](PyEngine& engine) { return Unwrap(engine).plan(); }))
      .def("get_device", [](PyEngine& engine) { return Unwrap(engine).device(); })
      .def("get_rank", [](PyEngine& engine) { return Unwrap(engine).rank(); })
      .def("is_at_boundary", [](PyEngine& engine) { return Unwrap(engine).at_boundary(); })
      .def("set_groups", [](PyEngine& engine, const std::vector<Hyperparameters>& groups) {
        for (size_t i = 0; i < groups.size(); ++i) Unwrap(engine).group(i) = groups[i];
      });
}

// Differs from the dtype of `tensor` only for a full managed weight, and not for a view of one.
at::ScalarType GetExportDtype(const at::Tensor& tensor) {
  const std::shared_ptr<ManagedModel> model = ManagedModel::FromTensor(tensor);
  if (model == nullptr || !model->IsFullWeight(tensor)) return tensor.scalar_type();
  return ToScalarType(model->GetExportPrecision(model->GetTensorId(tensor)));
}

// Reads a full weight from its current memory tier. A view needs an operator, which fetches it to
// the device. With kForExport, reads a full weight in its export dtype, if needed from its master.
template <bool kForExport>
at::Tensor CopyToCpu(const at::Tensor& tensor) {
  const std::shared_ptr<ManagedModel> model = ManagedModel::FromTensor(tensor);
  if (model != nullptr) model->device_context().ResetModelScope();
  if (model == nullptr || !model->IsFullWeight(tensor)) {
    return tensor.detach().to(at::kCPU, /*non_blocking=*/false, /*copy=*/true);
  }
  const at::ScalarType dtype = kForExport ? GetExportDtype(tensor) : tensor.scalar_type();
  const Part part = dtype == tensor.scalar_type() ? Part::kValue : Part::kMaster;
  return model->ReadPart(model->GetTensorId(tensor), part).to(dtype);
}

void BindWeights(py::module_& module) {
  py::class_<PyHeldWeights>(module, "HeldWeights")
      .def(py::init(WithoutGil([](const Tensors& weights, bool write) {
        using enum HeldWeights::Mode;
        return PyHeldWeights{std::make_unique<HeldWeights>(weights, write ? kWrite : kRead)};
      })))
      .def("close", WithoutGil([](PyHeldWeights& scope) { scope.reset(); }));
  module.def("recompute", WithoutGil([](const Region& region, const Tensors& inputs) {
               return Recompute(region, inputs);
             }));
  module.def("get_unmanaged_tensors", [](NamedTensors weights, NamedTensors buffers) {
    return GetUnmanagedTensors({std::move(weights), std::move(buffers)});
  });
  module.def("is_managed", [](const at::Tensor& tensor) {
    return ManagedStorage::FromTensor(tensor) != nullptr;
  });
  module.def("get_export_dtype", &GetExportDtype);
  module.def("copy_to_cpu", WithoutGil(&CopyToCpu</*kForExport=*/false>));
  module.def("copy_for_export", WithoutGil(&CopyToCpu</*kForExport=*/true>));
}

}  // namespace
}  // namespace chunktide

PYBIND11_MODULE(_native, module) {
  chunktide::BindConfig(module);
  chunktide::BindReports(module);
  chunktide::BindCheckpoints(module);
  chunktide::BindEngine(module);
  chunktide::BindWeights(module);
}
