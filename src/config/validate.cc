#include "config/validate.h"

#include <cmath>
#include <initializer_list>
#include <limits>

#include "base/status.h"
#include "optim/optimizer.h"

namespace chunktide {
namespace {

struct BoundedValue {
  const char* name;
  double value;
  double min = 0;
  double exclusive_max = std::numeric_limits<double>::infinity();
};

absl::Status CheckBounds(std::initializer_list<BoundedValue> values) {
  for (const auto& [name, value, min, exclusive_max] : values) {
    if (value >= min && value < exclusive_max) continue;
    return MakeInputError(name, " is ", value, ", but must be in [", min, ", ", exclusive_max, ")");
  }
  return absl::OkStatus();
}

double ToDouble(int64_t value) { return static_cast<double>(value); }

}  // namespace

absl::Status ValidateSettings(const Hyperparameters& group, UpdateRule rule) {
  const Optimizer& optimizer = GetOptimizer(rule);
  for (const auto& [name, value] : group.options) {
    if (!optimizer.options.contains(name)) {
      return MakeInputError("the optimizer ", optimizer.name, " has no option \"", name, "\"");
    }
    CT_RETURN_IF_ERROR(CheckBounds({{name.c_str(), value}}));
  }
  if (optimizer.validate != nullptr) CT_RETURN_IF_ERROR(optimizer.validate(group));
  return CheckBounds({{"lr", group.lr},
                      {"beta1", group.beta1, 0, 1},
                      {"beta2", group.beta2, 0, 1},
                      {"eps", group.eps},
                      {"weight_decay", group.weight_decay},
                      {"min_coeff", group.min_coeff},
                      {"max_coeff", group.max_coeff, group.min_coeff}});
}

absl::Status ValidateTrainBatchSize(const Config& config) {
  const int step_count = config.gradient_accumulation_steps;
  const int world_size = config.distribution.ranks.value_or(1);
  const double size = ToDouble(config.micro_batch_size) * step_count * world_size;
  if (std::abs(size) < 0x1p62) return absl::OkStatus();
  return MakeInputError("the train batch size must be below 2^62, but is the micro-batch size (",
                        config.micro_batch_size, ") x gradient_accumulation_steps (", step_count,
                        ") x the number of ranks (", world_size, ")");
}

absl::Status ValidateSettings(const Config& config) {
  CT_RETURN_IF_ERROR(ValidateTrainBatchSize(config));
  CT_RETURN_IF_ERROR(ValidateSettings(config.optimizer, config.rule));
  const Precision gradient = config.gradient_precision.value_or(Precision::kFp32);
  if (gradient != Precision::kFp32 && gradient != config.precision) {
    return MakeInputError("gradient_precision must be fp32, or the same as precision");
  }
  return CheckBounds({
      {"gradient_clipping", config.gradient_clipping},
      {"gradient_clamp", config.gradient_clamp},
      {"placement.device_share", config.placement.device_share.value_or(0)},
      {"placement.host_share", config.placement.host_share.value_or(0)},
      {"placement.warmup_share", config.placement.warmup_share.value_or(0)},
      {"placement.margin_share", config.placement.margin_share.value_or(0)},
      {"gradient_accumulation_steps", ToDouble(config.gradient_accumulation_steps), 1},
      {"loss_scaling.fixed", config.loss_scaling.fixed},
      {"loss_scaling.window", ToDouble(config.loss_scaling.window), 1},
      {"device_budget", ToDouble(config.device_budget.value_or(0))},
      {"host_budget", ToDouble(config.host_budget.value_or(0))},
      {"chunk_size", ToDouble(config.chunk_size.value_or(1)), 1, 0x1p40},
      {"freeze_step", ToDouble(config.freeze_step), 1},
      {"distribution.ranks", ToDouble(config.distribution.ranks.value_or(1)), 1},
      {"distribution.stage", ToDouble(config.distribution.stage), 0, 4},
      {"distribution.gpu", ToDouble(config.distribution.gpu.value_or(0)), 0, 128},
      {"distribution.timeout_seconds", config.distribution.timeout_seconds, 1, 1e8},
      {"steps_per_print", ToDouble(config.steps_per_print), 1},
      {"cpu_threads", ToDouble(config.cpu_threads.value_or(1)), 1, 4097},
  });
}

}  // namespace chunktide
