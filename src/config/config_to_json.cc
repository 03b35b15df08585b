#include <array>

#include "base/json_field_reader.h"
#include "config/config_analysis.h"
#include "kernel/sizes.h"
#include "optim/optimizer.h"

namespace chunktide {
namespace {

using Members = std::initializer_list<std::pair<const char*, Json::Value>>;

Json::Value MakeObject(Members members, Json::Value object = {}) {
  for (const auto& [name, value] : members) object[name] = value;
  return object;
}

template <typename T>
Json::Value ToNullable(const std::optional<T>& value) {
  return value ? Json::Value(*value) : Json::Value();
}

Json::Value ToScalarOrArray(const Schedule::PerGroup& values) {
  if (values.empty()) return {};
  return values.size() == 1 ? Json::Value(values[0]) : ToJsonArray(values);
}

Json::Value OptimizerToJson(const Config& config) {
  const Optimizer& optimizer = GetOptimizer(config.rule);
  const Hyperparameters& group = config.optimizer;
  const bool is_adamw = config.rule == UpdateRule::kAdam && group.decoupled_decay;
  Json::Value json = MakeObject({{"lr", group.lr}, {"weight_decay", group.weight_decay}});
  json["type"] = is_adamw ? "AdamW" : optimizer.class_name;
  for (const auto& [name, value] : group.options) json[name] = value;
  if (optimizer.compresses_momentum) json["freeze_step"] = config.freeze_step;
  if (optimizer.uses_trust_ratio) {
    json = MakeObject({{"min_coeff", group.min_coeff}, {"max_coeff", group.max_coeff}}, json);
  }
  if (!optimizer.uses_betas) return json;
  json["betas"] = ToScalarOrArray({group.beta1, group.beta2});
  return MakeObject({{"eps", group.eps}, {"bias_correction", group.bias_correction}}, json);
}

Json::Value ToJsonValue(const Schedule& schedule) {
  constexpr std::array kNames = {"WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "OneCycle",
                                 "LRRangeTest"};
  Json::Value json = MakeObject({{"type", kNames[static_cast<size_t>(schedule.kind)]},
                                 {"last_batch_iteration", schedule.last_batch_iteration}});
  if (schedule.kind == Schedule::Kind::kLrRangeTest) {
    return MakeObject({{"min_lr", ToScalarOrArray(schedule.min_lr)},
                       {"step_size", schedule.range_step_size},
                       {"step_rate", schedule.range_step_rate},
                       {"staircase", schedule.staircase}},
                      json);
  }
  if (schedule.kind == Schedule::Kind::kWarmupCosineLr) {
    json["warmup_min_ratio"] = schedule.warmup_min_ratio;
    json["cos_min_ratio"] = schedule.cos_min_ratio;
  } else {
    json["min_lr"] = ToScalarOrArray(schedule.min_lr);
    json["max_lr"] =
        schedule.max_lr.empty() ? "the optimizer's lr" : ToScalarOrArray(schedule.max_lr);
  }
  if (schedule.kind == Schedule::Kind::kOneCycle) {
    return MakeObject({{"first_step_size", schedule.first_step_size},
                       {"second_step_size", schedule.second_step_size},
                       {"first_stair_count", schedule.first_stair_count},
                       {"second_stair_count", schedule.second_stair_count},
                       {"decay_step_size", schedule.decay_step_size},
                       {"decay_lr_rate", schedule.decay_lr_rate},
                       {"cycle_momentum", schedule.cycle_momentum},
                       {"min_momentum", ToScalarOrArray(schedule.min_momentum)},
                       {"max_momentum", ToScalarOrArray(schedule.max_momentum)},
                       {"decay_momentum_rate", schedule.decay_momentum_rate}},
                      json);
  }
  if (schedule.kind != Schedule::Kind::kWarmupLr) {
    json["total_steps"] =
        schedule.total_steps > 0 ? Json::Value(schedule.total_steps) : "the run's length";
  }
  json["warmup_steps"] = schedule.warmup_steps;
  json["warmup_type"] = schedule.logarithmic_warmup ? "log" : "linear";
  return json;
}

Json::Value ToJsonValue(const LossScaling& scaling) {
  if (scaling.fixed > 0) return scaling.fixed;
  return MakeObject({{"initial_power", scaling.initial_power},
                     {"window", scaling.window},
                     {"hysteresis", scaling.hysteresis},
                     {"consecutive_hysteresis", scaling.consecutive_hysteresis},
                     {"minimum", scaling.minimum}});
}

Json::Value ToJsonValue(const Placement& placement) {
  return MakeObject({{"device_share", ToNullable(placement.device_share)},
                     {"host_share", ToNullable(placement.host_share)},
                     {"warmup_share", ToNullable(placement.warmup_share)},
                     {"static_partition", placement.static_partition},
                     {"margin_share", ToNullable(placement.margin_share)},
                     {"update_on_cpu", placement.update_on_cpu},
                     {"cpu_embeddings", placement.cpu_embeddings},
                     {"async_move", placement.async_move}});
}

Json::Value ToJsonValue(const Distribution& distribution) {
  return MakeObject({{"ranks", distribution.ranks.value_or(1)},
                     {"stage", distribution.stage},
                     {"precision", distribution.precision ? kPrecisionNames[*distribution.precision]
                                                          : Json::Value()},
                     {"overlap", distribution.overlap},
                     {"gpu", ToNullable(distribution.gpu)},
                     {"share_gpu", distribution.share_gpu},
                     {"timeout_seconds", distribution.timeout_seconds}});
}

}  // namespace

Json::Value ToJsonValue(const Config& config) {
  return MakeObject({
      {"optimizer", OptimizerToJson(config)},
      {"schedule", config.schedule ? ToJsonValue(*config.schedule) : Json::Value()},
      {"gradient_clipping", config.gradient_clipping},
      {"gradient_clamp", config.gradient_clamp},
      {"precision", kPrecisionNames[config.precision]},
      {"gradient_precision", kPrecisionNames[config.GradientPrecision()]},
      {"loss_scaling",
       config.precision == Precision::kFp16 ? ToJsonValue(config.loss_scaling) : Json::Value()},
      {"cast_inputs", config.cast_inputs},
      {"autocast", config.autocast},
      {"train_batch_size", config.GetTrainBatchSize()},
      {"micro_batch_size", config.micro_batch_size},
      {"gradient_accumulation_steps", config.gradient_accumulation_steps},
      {"steps_per_print", config.steps_per_print},
      {"dataloader_drop_last", config.dataloader_drop_last},
      {"device_budget", ToNullable(config.device_budget)},
      {"host_budget", ToNullable(config.host_budget)},
      {"offload_optimizer", config.offload_optimizer},
      {"offload_weights", config.offload_weights},
      {"keep_regions", config.keep_regions},
      {"use_cuda", config.use_cuda},
      {"placement", ToJsonValue(config.placement)},
      {"distribution", ToJsonValue(config.distribution)},
      {"eviction_policy", config.eviction_policy.empty() ? Json::Value() : config.eviction_policy},
      {"chunk_size", ToNullable(config.chunk_size)},
      {"cpu_threads", ToNullable(config.cpu_threads)},
  });
}

}  // namespace chunktide
