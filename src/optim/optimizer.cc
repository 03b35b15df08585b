#include "optim/optimizer.h"

#include <algorithm>

namespace chunktide {

std::span<const Optimizer> GetOptimizers() {
#define CT_CALL_FACTORY(name) Make##name##Optimizer(),
  static const auto* const kOptimizers =
      new std::vector{CHUNKTIDE_FORALL_UPDATE_RULES(CT_CALL_FACTORY)};
  return *kOptimizers;
}

std::optional<UpdateRule> FindUpdateRule(std::string_view name) {
  const auto found = std::ranges::find(GetOptimizers(), name, &Optimizer::name);
  if (found == GetOptimizers().end()) return std::nullopt;
  return static_cast<UpdateRule>(found - GetOptimizers().begin());
}

double GetOption(UpdateRule rule, const Hyperparameters& group, const std::string& name) {
  return group.options.contains(name) ? group.options.at(name)
                                      : GetOptimizer(rule).options.at(name).default_value;
}

UpdateScalars ComputeScalars(const Hyperparameters& group, int64_t step,
                             const StepSettings& settings) {
  UpdateScalars scalars = GetOptimizer(settings.rule).compute_scalars(group, step, settings);
  scalars.gradient_scale =
      settings.momentum_given ? 1 : static_cast<float>(settings.gradient_scale);
  scalars.clamp = static_cast<float>(settings.gradient_clamp);
  return scalars;
}

double ComputeClipFactor(double norm, double max_norm) {
  return max_norm > 0 ? std::min(1.0, max_norm / (norm + 1e-6)) : 1;
}

}  // namespace chunktide
