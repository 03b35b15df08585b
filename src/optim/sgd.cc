// torch.optim.SGD.

#include "base/status.h"
#include "optim/optimizer.h"

namespace chunktide {
namespace {

UpdateScalars ComputeSgdScalars(const Hyperparameters& group, int64_t step,
                                const StepSettings& /*settings*/) {
  const auto momentum = static_cast<float>(GetOption(UpdateRule::kSgd, group, "momentum"));
  UpdateScalars scalars{.rule = KernelRule::kSgd,
                        .l2 = static_cast<float>(group.weight_decay),
                        .step_size = static_cast<float>(group.lr)};
  if (momentum == 0) {
    // The momentum buffer is left unchanged.
    scalars.beta1 = 1;
    scalars.one_minus_beta1 = 0;
  } else if (step > 1) {
    // The first update initializes the buffer to the gradient, without dampening.
    scalars.beta1 = momentum;
    scalars.one_minus_beta1 =
        static_cast<float>(1 - GetOption(UpdateRule::kSgd, group, "dampening"));
  }
  if (momentum == 0 || GetOption(UpdateRule::kSgd, group, "nesterov") != 0) {
    scalars.momentum_factor = momentum;
    scalars.gradient_factor = 1;
  }
  return scalars;
}

absl::Status ValidateSgdOptions(const Hyperparameters& group) {
  const double momentum = GetOption(UpdateRule::kSgd, group, "momentum");
  const double dampening = GetOption(UpdateRule::kSgd, group, "dampening");
  const bool nesterov = GetOption(UpdateRule::kSgd, group, "nesterov") != 0;
  if (!nesterov || (momentum > 0 && dampening == 0)) return absl::OkStatus();
  return MakeInputError("nesterov requires momentum > 0 and dampening = 0, but they are ", momentum,
                        " and ", dampening);
}

}  // namespace

Optimizer MakeSgdOptimizer() {
  return {.name = "sgd",
          .class_name = "SGD",
          .state_names = {"momentum_buffer"},
          .options = {{"momentum", {}}, {"dampening", {}}, {"nesterov", {.is_flag = true}}},
          .uses_betas = false,
          .compute_scalars = ComputeSgdScalars,
          .validate = ValidateSgdOptions};
}

}  // namespace chunktide
