#include "absl/strings/ascii.h"
#include "config/sections.h"
#include "optim/optimizer.h"

namespace chunktide {
namespace {

// The default learning rate of transformers, whose configs use "auto".
constexpr double kAutoLr = 5e-5;

std::string GetKey(const std::string& name) { return "optimizer.params." + name; }

void ReadBetas(ConfigReader& reader, Hyperparameters& optimizer) {
  const bool has_list = reader.IsEnabled(GetKey("betas"));
  if (const auto betas = reader.ReadNumbers(GetKey("betas"), kBetaRange)) {
    if (betas->size() != 2) reader.AddError(GetKey("betas"), "must be a list of two numbers");
    optimizer.beta1 = betas->front();
    optimizer.beta2 = betas->back();
  }
  for (const auto& [name, beta] :
       {std::pair("beta1", &optimizer.beta1), std::pair("beta2", &optimizer.beta2)}) {
    const std::optional<double> value = reader.ReadNumber(GetKey(name), kBetaRange);
    if (value && *value != *beta && has_list && !reader.IsOverridden(GetKey(name))) {
      reader.AddError(GetKey(name), "contradicts betas");
    }
    SetIfPresent(*beta, value);
  }
}

// DeepSpeed's engine, DeepSpeedCPUAdam and torch.optim.Adam each have a name for this flag.
bool ReadDecoupledDecay(ConfigReader& reader, bool is_patrickstar) {
  std::optional<bool> decoupled;
  for (const char* name : {"adam_w_mode", "adamw_mode", "decoupled_weight_decay"}) {
    if (const auto flag = reader.ReadBool(GetKey(name))) decoupled = *flag || decoupled == true;
  }
  return decoupled.value_or(!is_patrickstar);
}

void ReadTrustBounds(ConfigReader& reader, Hyperparameters& optimizer) {
  SetIfPresent(optimizer.min_coeff, reader.ReadNumber(GetKey("min_coeff"), {}));
  SetIfPresent(optimizer.max_coeff, reader.ReadNumber(GetKey("max_coeff"), {}));
  if (optimizer.min_coeff > optimizer.max_coeff) {
    reader.AddError(GetKey(reader.HasValue(GetKey("min_coeff")) ? "min_coeff" : "max_coeff"),
                    "makes min_coeff (", optimizer.min_coeff, ") exceed max_coeff (",
                    optimizer.max_coeff, ")");
  }
}

void ReadClipping(ConfigReader& reader, Config& config, bool is_patrickstar) {
  // PatrickStar clips each element, but an override clips the global norm in both formats.
  if (is_patrickstar && !reader.IsOverridden("gradient_clipping")) {
    config.gradient_clipping = 0;
    config.gradient_clamp =
        std::max(reader.ReadNumber("gradient_clipping", {.min = -1}).value_or(0), 0.0);
  } else {
    SetIfPresent(config.gradient_clipping, reader.ReadNumber("gradient_clipping", {}));
  }
  if (reader.ReadNumber("max_grad_norm", {})) {
    reader.SetStatus("max_grad_norm", KeyStatus::kPlanned, /*force=*/true);
    reader.AddWarning("max_grad_norm",
                      "has no effect, as in DeepSpeed. The maximum gradient norm is ",
                      config.gradient_clipping,
                      config.gradient_clipping > 0 ? ", from gradient_clipping" : " (no clipping)");
  }
}

// Sets `config.rule`, and returns the type's name.
std::string ReadType(ConfigReader& reader, Config& config, bool is_patrickstar) {
  std::vector<std::string> names = {"adamw"};
  for (const Optimizer& optimizer : GetOptimizers()) {
    names.push_back(absl::AsciiStrToLower(optimizer.class_name));
  }
  const size_t index = reader.ReadChoice("optimizer.type", names).value_or(is_patrickstar ? 1 : 0);
  config.rule = index == 0 ? UpdateRule::kAdam : static_cast<UpdateRule>(index - 1);
  return names[index];
}

void ReadAdamParameters(ConfigReader& reader, Hyperparameters& optimizer, const std::string& type,
                        bool is_patrickstar) {
  ReadBetas(reader, optimizer);
  SetIfPresent(optimizer.eps, reader.ReadNumber(GetKey("eps"), {}));
  SetIfPresent(optimizer.bias_correction, reader.ReadBool(GetKey("bias_correction")));
  optimizer.decoupled_decay = ReadDecoupledDecay(reader, is_patrickstar) || type != "adam";
  // With torch_adam, DeepSpeed creates torch.optim.AdamW, whose default weight_decay is 0.01.
  const bool torch_adam = reader.ReadBool(GetKey("torch_adam")) == true && type.starts_with("adam");
  if (torch_adam && optimizer.decoupled_decay && !reader.HasValue(GetKey("weight_decay"))) {
    optimizer.weight_decay = 0.01;
  }
}

void ReadOptions(ConfigReader& reader, const Optimizer& optimizer, Hyperparameters& group) {
  for (const auto& [name, option] : optimizer.options) {
    const std::string key = GetKey(name);
    group.options[name] =
        (option.is_flag ? std::optional<double>(reader.ReadBool(key)) : reader.ReadNumber(key, {}))
            .value_or(option.default_value);
  }
  const absl::Status status =
      optimizer.validate != nullptr ? optimizer.validate(group) : absl::OkStatus();
  if (!status.ok()) reader.AddError("optimizer.type", "has invalid params: ", status.message());
}

}  // namespace

void ReadOptimizer(ConfigReader& reader, Config& config, bool is_patrickstar) {
  const std::string type = ReadType(reader, config, is_patrickstar);
  const Optimizer& rule = GetOptimizer(config.rule);
  Hyperparameters& optimizer = config.optimizer;
  config.names_optimizer = is_patrickstar || reader.HasValue("optimizer.type");
  if (is_patrickstar) optimizer.lr = 0.01;

  const std::optional<double> lr = reader.ReadNumber(GetKey("lr"), {});
  if (!lr && reader.IsAuto(GetKey("lr"))) {
    optimizer.lr = kAutoLr;
    reader.AddWarning(GetKey("lr"),
                      "is \"auto\" and the caller passed no value, so it defaults to ", kAutoLr);
  }
  SetIfPresent(optimizer.lr, lr);
  if (rule.uses_betas) ReadAdamParameters(reader, optimizer, type, is_patrickstar);
  SetIfPresent(optimizer.weight_decay, reader.ReadNumber(GetKey("weight_decay"), {}));
  ReadOptions(reader, rule, optimizer);
  if (rule.uses_trust_ratio) ReadTrustBounds(reader, optimizer);
  if (rule.compresses_momentum) {
    optimizer.bias_correction = false;
    SetIfPresent(config.freeze_step, reader.ReadInteger(GetKey("freeze_step"), 1));
  }
  config.placement.update_on_cpu = reader.ReadBool(GetKey("use_hybrid_adam")) == false;
  ReadClipping(reader, config, is_patrickstar);
}

}  // namespace chunktide
