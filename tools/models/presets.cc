#include "models/presets.h"

#include <map>

#include "absl/strings/str_join.h"

namespace chunktide::models {
namespace {

Json::Value MakeLlamaConfig(int vocabulary_size, int hidden_size, int intermediate_size,
                            int layer_count, int head_count) {
  Json::Value json;
  json["model_type"] = "llama";
  json["architectures"].append("LlamaForCausalLM");
  json["vocab_size"] = vocabulary_size;
  json["hidden_size"] = hidden_size;
  json["intermediate_size"] = intermediate_size;
  json["num_hidden_layers"] = layer_count;
  json["num_attention_heads"] = head_count;
  json["max_position_embeddings"] = 4096;
  return json;
}

Json::Value MakeTinyGpt2Config() {
  Json::Value json;
  json["model_type"] = "gpt2";
  json["architectures"].append("GPT2LMHeadModel");
  json["vocab_size"] = 256;
  json["bos_token_id"] = json["eos_token_id"] = 0;
  json["n_embd"] = 256;
  json["n_layer"] = json["n_head"] = 4;
  json["embd_pdrop"] = json["attn_pdrop"] = json["resid_pdrop"] = 0.0;
  return json;
}

Json::Value MakeBertConfig(int vocabulary_size, int hidden_size, int layer_count, int head_count) {
  Json::Value json =
      MakeLlamaConfig(vocabulary_size, hidden_size, 4 * hidden_size, layer_count, head_count);
  json["model_type"] = "bert";
  json["architectures"][0] = "BertForMaskedLM";
  json["max_position_embeddings"] = 512;
  return json;
}

Json::Value SetKeyValueHeadCount(Json::Value json, int head_count) {
  json["num_key_value_heads"] = head_count;
  return json;
}

std::map<std::string, Json::Value> MakePresets() {
  return {
      {"bert-tiny", MakeBertConfig(257, 128, 2, 4)},
      {"bert-base", MakeBertConfig(30522, 768, 12, 12)},
      {"bert-large", MakeBertConfig(30522, 1024, 24, 16)},
      {"llama-70b", SetKeyValueHeadCount(MakeLlamaConfig(32000, 8192, 28672, 80, 64), 8)},
      {"gpt2-tiny", MakeTinyGpt2Config()},
      {"llama-tiny", MakeLlamaConfig(256, 256, 704, 4, 4)},
      {"llama-100m", MakeLlamaConfig(32000, 768, 2048, 8, 12)},
      {"llama-1b", MakeLlamaConfig(32000, 2048, 5632, 16, 16)},
      {"llama-3b", MakeLlamaConfig(32000, 3200, 8640, 26, 25)},
      {"llama-7b", MakeLlamaConfig(32000, 4096, 11008, 32, 32)},
      {"llama-13b", MakeLlamaConfig(32000, 5120, 13824, 40, 40)},
  };
}

}  // namespace

std::optional<ModelConfig> FindPreset(const std::string& name) {
  auto preset = MakePresets().extract(name);
  return preset ? std::optional(ModelConfig(std::move(preset.mapped()), name)) : std::nullopt;
}

std::string JoinPresetNames() {
  return absl::StrJoin(MakePresets(), ", ",
                       [](std::string* out, const auto& preset) { *out += preset.first; });
}

}  // namespace chunktide::models
