#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "chunktide/config.h"
#include "kernel/args.h"

namespace chunktide {

// The settings that all parameter groups share in one step.
struct StepSettings {
  UpdateRule rule = UpdateRule::kAdam;
  double gradient_scale = 1;
  double gradient_clamp = 0;
  // Both apply from Config::freeze_step on, if the optimizer `compresses_momentum`.
  bool variance_frozen = false;
  bool momentum_given = false;  // The gradient buffer contains the new momentum.
};

// All that the other layers know about an optimizer. It has no state: HybridOptimizer runs it.
struct Optimizer {
  std::string name;  // As traces and checkpoints store it.
  // A config's optimizer.type. If torch.optim has a class of this name, Python accepts that too.
  std::string class_name;
  // The names of moment1 and, if there is one, moment2 in an optimizer's state_dict.
  std::vector<std::string> state_names = {"exp_avg", "exp_avg_sq"};
  // The keys of Hyperparameters::options. No value may be negative.
  struct Option {
    double default_value = 0;
    bool is_flag = false;
  };
  std::map<std::string, Option> options;

  bool uses_betas = true;  // And eps, bias_correction and decoupled_decay.
  // The step is scaled by the ratio of the tensor's norm to its direction's.
  bool uses_trust_ratio = false;
  // From Config::freeze_step on, ranks exchange compressed momentum instead of gradients.
  bool compresses_momentum = false;

  // For a tensor's update number `step`, counted from 1. The caller sets `gradient_scale` and
  // `clamp`.
  UpdateScalars (*compute_scalars)(const Hyperparameters& group, int64_t step,
                                   const StepSettings& settings) = nullptr;
  // Checks the values of `options`, if not null.
  absl::Status (*validate)(const Hyperparameters& group) = nullptr;
};

#define CT_DECLARE_FACTORY(name) Optimizer Make##name##Optimizer();
CHUNKTIDE_FORALL_UPDATE_RULES(CT_DECLARE_FACTORY)
#undef CT_DECLARE_FACTORY

// Indexed by UpdateRule.
std::span<const Optimizer> GetOptimizers();
inline const Optimizer& GetOptimizer(UpdateRule rule) {
  return GetOptimizers()[static_cast<size_t>(rule)];
}
std::optional<UpdateRule> FindUpdateRule(std::string_view name);

// Returns `name` from the group's options, or its default for `rule`.
double GetOption(UpdateRule rule, const Hyperparameters& group, const std::string& name);

UpdateScalars ComputeScalars(const Hyperparameters& group, int64_t step,
                             const StepSettings& settings);

inline StateDtypes GetStateDtypes(const Config& config) {
  return {config.precision, config.GradientPrecision(),
          static_cast<int>(GetOptimizer(config.rule).state_names.size())};
}

// The factor of torch.nn.utils.clip_grad_norm_. A `max_norm` of zero disables clipping.
double ComputeClipFactor(double norm, double max_norm);

}  // namespace chunktide
