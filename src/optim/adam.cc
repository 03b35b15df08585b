// Adam and AdamW, and the two variants that differ from them only in their scalars.

#include <cmath>

#include "optim/optimizer.h"

namespace chunktide {
namespace {

double ComputeBiasCorrection(const Hyperparameters& group, double beta, int64_t step) {
  return group.bias_correction ? 1 - std::pow(beta, step) : 1;
}

UpdateScalars ComputeMomentScalars(double beta1, double beta2, double eps) {
  return {.beta1 = static_cast<float>(beta1),
          .one_minus_beta1 = static_cast<float>(1 - beta1),
          .beta2 = static_cast<float>(beta2),
          .one_minus_beta2 = static_cast<float>(1 - beta2),
          .eps = static_cast<float>(eps)};
}

UpdateScalars ComputeAdamScalars(const Hyperparameters& group, int64_t step,
                                 const StepSettings& /*settings*/) {
  UpdateScalars scalars = ComputeMomentScalars(group.beta1, group.beta2, group.eps);
  scalars.step_size =
      static_cast<float>(group.lr / ComputeBiasCorrection(group, group.beta1, step));
  scalars.inverse_sqrt_bias2 =
      static_cast<float>(1 / std::sqrt(ComputeBiasCorrection(group, group.beta2, step)));
  if (group.decoupled_decay) {
    scalars.decay = static_cast<float>(1 - group.lr * group.weight_decay);
  } else {
    scalars.l2 = static_cast<float>(group.weight_decay);
  }
  return scalars;
}

// As in DeepSpeed, the direction and its norm use the moments without bias correction.
UpdateScalars ComputeLambScalars(const Hyperparameters& group, int64_t step,
                                 const StepSettings& /*settings*/) {
  UpdateScalars scalars = ComputeMomentScalars(group.beta1, group.beta2, group.eps);
  scalars.step_size =
      static_cast<float>(group.lr * std::sqrt(ComputeBiasCorrection(group, group.beta2, step)) /
                         ComputeBiasCorrection(group, group.beta1, step));
  scalars.direction_decay = static_cast<float>(group.weight_decay);
  scalars.min_trust_ratio = static_cast<float>(group.min_coeff);
  scalars.max_trust_ratio = static_cast<float>(group.max_coeff);
  return scalars;
}

UpdateScalars ComputeOneBitAdamScalars(const Hyperparameters& group, int64_t step,
                                       const StepSettings& settings) {
  Hyperparameters adam_group = group;
  adam_group.bias_correction = false;
  if (settings.momentum_given) adam_group.beta1 = 0;
  if (settings.variance_frozen) adam_group.beta2 = 1;
  return ComputeAdamScalars(adam_group, step, settings);
}

}  // namespace

Optimizer MakeAdamOptimizer() {
  return {.name = "adam", .class_name = "Adam", .compute_scalars = ComputeAdamScalars};
}

Optimizer MakeLambOptimizer() {
  return {.name = "lamb",
          .class_name = "Lamb",
          .uses_trust_ratio = true,
          .compute_scalars = ComputeLambScalars};
}

Optimizer MakeOneBitAdamOptimizer() {
  return {.name = "one_bit_adam",
          .class_name = "OneBitAdam",
          .compresses_momentum = true,
          .compute_scalars = ComputeOneBitAdamScalars};
}

}  // namespace chunktide
