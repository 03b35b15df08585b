#include "config/sections.h"

namespace chunktide {
namespace {

using Kind = Schedule::Kind;

std::string GetKey(const std::string& name) { return "scheduler.params." + name; }

void ReadWarmup(ConfigReader& reader, Schedule& schedule) {
  if (reader.IsAuto(GetKey("warmup_num_steps"))) schedule.warmup_steps = 0;
  SetIfPresent(schedule.warmup_steps, reader.ReadInteger(GetKey("warmup_num_steps"), 0));
  schedule.logarithmic_warmup = reader.ReadChoice(GetKey("warmup_type"), {"log", "linear"}) != 1;
  if (schedule.kind != Kind::kWarmupLr) {
    SetIfPresent(schedule.total_steps, reader.ReadInteger(GetKey("total_num_steps"), 0));
  }
  if (schedule.kind == Kind::kWarmupCosineLr) {
    SetIfPresent(schedule.warmup_min_ratio, reader.ReadNumber(GetKey("warmup_min_ratio"), {}));
    SetIfPresent(schedule.cos_min_ratio, reader.ReadNumber(GetKey("cos_min_ratio"), {}));
    return;
  }
  // In DeepSpeed only WarmupLR defaults warmup_max_lr to the optimizer's lr.
  if (schedule.kind == Kind::kWarmupDecayLr && !reader.HasKey(GetKey("warmup_max_lr"))) {
    schedule.max_lr = {1e-3};
  }
  SetIfPresent(schedule.min_lr, reader.ReadNumbers(GetKey("warmup_min_lr"), {}));
  SetIfPresent(schedule.max_lr, reader.ReadNumbers(GetKey("warmup_max_lr"), {}));
}

void ReadCycle(ConfigReader& reader, Schedule& schedule) {
  SetIfPresent(schedule.min_lr, reader.ReadNumbers(GetKey("cycle_min_lr"), {}));
  SetIfPresent(schedule.max_lr, reader.ReadNumbers(GetKey("cycle_max_lr"), {}));
  SetIfPresent(schedule.first_step_size,
               reader.ReadNumber(GetKey("cycle_first_step_size"), {.min = 1}));
  schedule.second_step_size =
      reader.ReadNumber(GetKey("cycle_second_step_size"), {}).value_or(schedule.first_step_size);
  SetIfPresent(schedule.first_stair_count,
               reader.ReadInteger(GetKey("cycle_first_stair_count"), -1));
  schedule.second_stair_count = reader.ReadInteger(GetKey("cycle_second_stair_count"), -1)
                                    .value_or(schedule.first_stair_count);
  SetIfPresent(schedule.decay_step_size, reader.ReadNumber(GetKey("decay_step_size"), {}));
  SetIfPresent(schedule.decay_lr_rate, reader.ReadNumber(GetKey("decay_lr_rate"), {}));
  SetIfPresent(schedule.cycle_momentum, reader.ReadBool(GetKey("cycle_momentum")));
  SetIfPresent(schedule.min_momentum, reader.ReadNumbers(GetKey("cycle_min_mom"), kBetaRange));
  SetIfPresent(schedule.max_momentum, reader.ReadNumbers(GetKey("cycle_max_mom"), kBetaRange));
  SetIfPresent(schedule.decay_momentum_rate, reader.ReadNumber(GetKey("decay_mom_rate"), {}));
}

void ReadRangeTest(ConfigReader& reader, Schedule& schedule) {
  schedule.min_lr =
      reader.ReadNumbers(GetKey("lr_range_test_min_lr"), {}).value_or(Schedule::PerGroup{1e-3});
  SetIfPresent(schedule.range_step_size, reader.ReadInteger(GetKey("lr_range_test_step_size"), 1));
  SetIfPresent(schedule.range_step_rate, reader.ReadNumber(GetKey("lr_range_test_step_rate"), {}));
  SetIfPresent(schedule.staircase, reader.ReadBool(GetKey("lr_range_test_staircase")));
}

}  // namespace

std::vector<std::string> ReadScheduler(ConfigReader& reader, Config& config) {
  const std::optional<size_t> type = reader.ReadChoice(
      "scheduler.type", {"warmuplr", "warmupdecaylr", "warmupcosinelr", "onecycle", "lrrangetest"});
  if (!type) {
    if (reader.IsEnabled("scheduler.params")) {
      reader.AddError("scheduler", "has params, but no type");
    }
    return {};
  }
  Schedule& schedule = config.schedule.emplace(static_cast<Kind>(*type));
  SetIfPresent(schedule.last_batch_iteration,
               reader.ReadInteger(GetKey("last_batch_iteration"), -1));
  std::vector<std::string> required_keys;
  if (schedule.kind == Kind::kOneCycle) {
    ReadCycle(reader, schedule);
    required_keys = {GetKey("cycle_min_lr"), GetKey("cycle_max_lr")};
  } else if (schedule.kind == Kind::kLrRangeTest) {
    ReadRangeTest(reader, schedule);
  } else {
    ReadWarmup(reader, schedule);
    if (schedule.kind != Kind::kWarmupLr) required_keys = {GetKey("total_num_steps")};
  }
  const bool ignores_lr = schedule.kind == Kind::kLrRangeTest || !schedule.max_lr.empty();
  if (ignores_lr && reader.IsOverridden("optimizer.params.lr")) {
    reader.AddWarning("scheduler",
                      "sets every lr, as in DeepSpeed, so the lr override has no effect");
  }
  for (const std::string& key : required_keys) {
    if (!reader.HasValue(key)) reader.AddError("scheduler", "is missing the required key ", key);
  }
  std::erase_if(required_keys, [&](const std::string& key) { return !reader.IsAuto(key); });
  return required_keys;
}

}  // namespace chunktide
