#include "config/sections.h"

namespace chunktide {
namespace {

constexpr double kMaxLossScale = 0x1p100;

std::optional<Precision> ReadPrecisionValue(ConfigReader& reader, const std::string& key) {
  const std::optional<size_t> choice =
      reader.ReadChoice(key, {"fp32", "float32", "float", "torch.float32",    //
                              "bf16", "bfloat16", "bfp16", "torch.bfloat16",  //
                              "fp16", "float16", "half", "torch.float16"});
  return choice ? std::optional(static_cast<Precision>(*choice / 4)) : std::nullopt;
}

void ReadLossScaling(ConfigReader& reader, LossScaling& scaling) {
  SetIfPresent(scaling.fixed, reader.ReadNumber("fp16.loss_scale", {.max = kMaxLossScale}));
  SetIfPresent(scaling.initial_power, reader.ReadInteger("fp16.initial_scale_power", 0, 100));
  SetIfPresent(scaling.window, reader.ReadInteger("fp16.loss_scale_window", 1));
  SetIfPresent(scaling.hysteresis, reader.ReadInteger("fp16.hysteresis", 0));
  SetIfPresent(scaling.consecutive_hysteresis, reader.ReadBool("fp16.consecutive_hysteresis"));
  SetIfPresent(scaling.minimum, reader.ReadNumber("fp16.min_loss_scale", {.max = kMaxLossScale}));
}

// Apex's mixed precision maps to fp16 with a dynamic loss scale for every opt_level above O0.
void ReadAmp(ConfigReader& reader, Config& config, bool enabled) {
  if (reader.ReadChoice("amp.opt_level", {"o0", "o1", "o2", "o3"}) == 0 && enabled) {
    config.precision = Precision::kFp32;
  }
  if (enabled) config.loss_scaling = {};
  config.cast_inputs |= enabled;
  reader.SetStatus("amp", KeyStatus::kPlanned);
}

void SelectPrecision(ConfigReader& reader, Config& config, bool is_patrickstar) {
  std::string selected_by = is_patrickstar ? "PatrickStar's format, which is always fp16" : "";
  if (is_patrickstar) config.precision = Precision::kFp16;
  if (is_patrickstar && !reader.HasValue("fp16")) config.loss_scaling.fixed = 1;
  if (is_patrickstar && reader.ReadBool("fp16.enabled") == false) {
    reader.AddError("fp16.enabled", "contradicts ", selected_by);
  }

  for (const auto& [key, precision] :
       {std::pair("bf16.enabled", Precision::kBf16),
        std::pair("bfloat16.enabled", Precision::kBf16),
        std::pair("fp16.enabled", Precision::kFp16), std::pair("amp.enabled", Precision::kFp16)}) {
    if (reader.ReadBool(key) != true) continue;
    const bool amp = std::string_view(key) == "amp.enabled";
    if (!selected_by.empty() && (precision != config.precision || amp)) {
      reader.AddError(key, "contradicts ", selected_by);
    }
    selected_by = key;
    config.precision = precision;
  }
  ReadAmp(reader, config, selected_by == "amp.enabled");
}

void ReadAutocast(ConfigReader& reader, Config& config) {
  config.autocast = reader.ReadBool("torch_autocast.enabled") == true;
  const Precision type =
      ReadPrecisionValue(reader, "torch_autocast.dtype").value_or(config.precision);
  if (config.autocast && (type != config.precision || type == Precision::kFp32)) {
    reader.RejectKey("torch_autocast",
                     "its dtype must be the one that the bf16 or fp16 section enables");
  }
  reader.SetStatus("torch_autocast.lower_precision_safe_modules", KeyStatus::kPlanned);
}

}  // namespace

void ReadPrecision(ConfigReader& reader, Config& config, bool is_patrickstar) {
  ReadLossScaling(reader, config.loss_scaling);
  SelectPrecision(reader, config, is_patrickstar);
  config.cast_inputs |=
      reader.ReadBool("fp16.auto_cast") == true && config.precision == Precision::kFp16;
  ReadAutocast(reader, config);
  config.distribution.precision = ReadPrecisionValue(reader, "communication_data_type");

  const std::string weight_key = "data_types.param_dtype";
  if (ReadPrecisionValue(reader, weight_key).value_or(config.precision) != config.precision) {
    reader.RejectKey(weight_key, "it must be the precision that the bf16 or fp16 section enables");
  }

  const std::string key = "data_types.grad_accum_dtype";
  config.gradient_precision = ReadPrecisionValue(reader, key);
  if (config.gradient_precision.value_or(Precision::kFp32) != Precision::kFp32 &&
      config.gradient_precision != config.precision) {
    reader.AddError(key, "must be fp32, or the precision that is enabled");
  }
}

}  // namespace chunktide
