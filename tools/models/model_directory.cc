#include "models/model_directory.h"

#include <ATen/ops/empty.h>

#include <array>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/checksum.h"
#include "base/json.h"
#include "base/json_field_reader.h"
#include "base/throw.h"
#include "checkpoint/export.h"
#include "engine/weight_layout.h"
#include "models/presets.h"
#include "models/weight_files.h"

namespace chunktide::models {
namespace {

namespace fs = std::filesystem;

constexpr std::array kVocabularyFiles = {"tokenizer.json", "tokenizer.model", "vocab.json",
                                         "vocab.txt",      "spiece.model",    "tekken.json"};
constexpr std::array kOtherFiles = {"added_tokens.json",    "chat_template.jinja",
                                    "chat_template.json",   "generation_config.json",
                                    "merges.txt",           "special_tokens_map.json",
                                    "tokenizer_config.json"};
// Aliases of the first weight, and of BERT's output bias, which some files store too.
constexpr std::array kTiedNames = std::to_array<std::pair<const char*, const char*>>({
    {"lm_head.weight", nullptr},
    {"cls.predictions.decoder.weight", nullptr},
    {"cls.predictions.decoder.bias", "cls.predictions.bias"},
});

ModelConfig ReadConfig(const std::string& name) {
  if (fs::is_directory(name)) {
    const fs::path path = fs::path(name) / "config.json";
    return {OrThrow(ReadJsonObject(path, MiB(16))), path.string()};
  }
  if (std::optional<ModelConfig> preset = FindPreset(name)) return *std::move(preset);
  throw Error("the model " + name + " is neither a directory nor a preset (" + JoinPresetNames() +
              "). To fetch one from Hugging Face, run `hf download NAME --local-dir DIRECTORY`");
}

Precision GetTrainingPrecision(const Model::Weight& weight) {
  if (weight.tensor.scalar_type() == at::kFloat) return Precision::kFp32;
  return weight.tensor.scalar_type() == at::kHalf ? Precision::kFp16 : Precision::kBf16;
}

}  // namespace

ModelDirectory::ModelDirectory(const std::string& path_or_preset, bool read_weights)
    : config_(ReadConfig(path_or_preset)) {
  if (!fs::is_directory(path_or_preset) || !read_weights) return;
  path_ = path_or_preset;
  for (const fs::path& file : FindWeightFiles(path_, config_)) {
    if (!weights_) weights_.emplace();
    OrThrow(weights_->AddFile(file));
  }
}

bool ModelDirectory::has_tokenizer() const {
  return !path_.empty() && std::ranges::any_of(kVocabularyFiles, [&](const char* name) {
    return fs::exists(path_ / name);
  });
}

std::optional<int64_t> ModelDirectory::FindTokenId(const std::string& token) const {
  if (path_.empty()) return std::nullopt;
  if (fs::exists(path_ / "vocab.txt")) {
    const std::string text = OrThrow(ReadFile(path_ / "vocab.txt", MiB(256)));
    int64_t id = 0;
    for (const absl::string_view line : absl::StrSplit(text, '\n')) {
      if (absl::StripAsciiWhitespace(absl::StripPrefix(line, "\xEF\xBB\xBF")) == token) return id;
      ++id;
    }
  } else if (fs::exists(path_ / "tokenizer.json")) {
    const Json::Value tokenizer = OrThrow(ReadJsonObject(path_ / "tokenizer.json", MiB(256)));
    for (const Json::Value& added : tokenizer["added_tokens"]) {
      const Json::Value& id = JsonFieldReader::GetMember(added, "id");
      if (JsonFieldReader::GetMember(added, "content") == token && id.isInt64()) {
        return id.asInt64();
      }
    }
  }
  return std::nullopt;
}

std::optional<int64_t> ModelDirectory::FindPadTokenId() const {
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json"}) {
    if (path_.empty() || !fs::exists(path_ / name)) continue;
    const Json::Value token = OrThrow(ReadJsonObject(path_ / name, MiB(64)))["pad_token"];
    const Json::Value& text = token.isObject() ? token["content"] : token;
    if (text.isString()) return FindTokenId(text.asString());
  }
  return FindTokenId("[PAD]");
}

CallerState ModelDirectory::ReadModelFiles() const {
  const std::string prefix(kModelFilePrefix);
  Json::Value config = config_.json();
  // An export has the default file name.
  config.removeMember("transformers_weights");
  CallerState files = {{prefix + "config.json", ToJson(config)}};
  const auto add = [&](const char* name) {
    if (!path_.empty() && fs::exists(path_ / name)) {
      files[prefix + name] = OrThrow(ReadFile(path_ / name, GiB(1)));
    }
  };
  std::ranges::for_each(kVocabularyFiles, add);
  std::ranges::for_each(kOtherFiles, add);
  return files;
}

const TensorInfo* ModelDirectory::FindTensor(const Model& model, const std::string& name) const {
  if (!weights_) return nullptr;
  const std::string base_name(absl::StripPrefix(name, model.base_prefix()));
  for (const std::string& candidate : {name, base_name}) {
    if (const TensorInfo* info = weights_->FindTensor(candidate)) return info;
    // The earliest BERT files use TensorFlow's names.
    const std::string legacy_name = absl::StrReplaceAll(
        candidate, {{"LayerNorm.weight", "LayerNorm.gamma"}, {"LayerNorm.bias", "LayerNorm.beta"}});
    if (const TensorInfo* info = weights_->FindTensor(legacy_name)) return info;
  }
  return nullptr;
}

at::Tensor ModelDirectory::ReadTensor(const TensorInfo& info) const {
  const std::optional<Precision> precision = ParseDtype(info.dtype);
  if (!precision || !weights_) {
    throw Error(path_.string() + ": " + info.name + " is " + info.dtype +
                ", but must be F32, BF16 or F16");
  }
  at::Tensor values = at::empty(info.shape, ToScalarType(*precision));
  OrThrow(weights_->Read(info.name, values.mutable_data_ptr()));
  return values;
}

void ModelDirectory::CheckWeights(const Model& model,
                                  const std::vector<fs::path>& data_files) const {
  if (!weights_) {
    if (!path_.empty()) CheckHasNoOtherWeights(path_, data_files);
    return;
  }
  std::set<std::string> used;
  for (const Model::Weight& weight : model.weights()) {
    const TensorInfo* info = FindTensor(model, weight.name);
    if (info == nullptr) throw Error(path_.string() + " lacks the weight " + weight.name);
    if (weight.tensor.sizes() != info->shape) {
      throw Error(c10::str(path_.string(), ": ", info->name, " has the shape ",
                           at::IntArrayRef(info->shape), ", but config.json specifies ",
                           weight.tensor.sizes()));
    }
    used.insert(info->name);
  }
  for (const std::string& name : weights_->GetNames()) {
    const auto is_tied = [&](const auto& names) {
      const TensorInfo* first =
          FindTensor(model, names.second != nullptr ? names.second : model.weights().front().name);
      return name == names.first && first != nullptr &&
             ReadTensor(*weights_->FindTensor(name)).equal(ReadTensor(*first));
    };
    if (used.contains(name) || model.IsIgnoredTensor(name) ||
        std::ranges::any_of(kTiedNames, is_tied)) {
      continue;
    }
    throw Error(path_.string() + " has the weight " + absl::Utf8SafeCEscape(name) +
                ", which the model in config.json lacks");
  }
}

uint32_t ModelDirectory::ComputeChecksum(const Model& model) const {
  if (!weights_) return 0;
  std::vector<uint32_t> checksums;
  for (const Model::Weight& weight : model.weights()) {
    const TensorInfo& info = *FindTensor(model, weight.name);
    checksums.push_back(ComputeCrc32c(ReadTensor(info).const_data_ptr(), info.GetByteSize()));
  }
  return ComputeCrc32c(checksums.data(), Bytes(sizeof(uint32_t)) * std::ssize(checksums));
}

void ModelDirectory::LoadWeights(const Model& model, Engine& engine) const {
  if (!weights_) return model.InitializeWeights();
  for (const Model::Weight& weight : model.weights()) {
    engine.Write(weight.tensor, Part::kMaster, ReadTensor(*FindTensor(model, weight.name)));
  }
}

Precision ModelDirectory::GetExportPrecision(const Model& model,
                                             const Model::Weight& weight) const {
  const Precision trained = GetTrainingPrecision(weight);
  const TensorInfo* stored = FindTensor(model, weight.name);
  if (stored == nullptr || trained == Precision::kFp32) return trained;
  return ParseDtype(stored->dtype).value_or(trained);
}

void ModelDirectory::AssignExportDtypes(const Model& model) const {
  for (const Model::Weight& weight : model.weights()) {
    weight.tensor.set_data(
        Placeholder(weight.tensor.sizes(), ToScalarType(GetExportPrecision(model, weight))));
  }
}

void ModelDirectory::ExportModel(const fs::path& output_directory, const Model& model,
                                 Engine& engine) const {
  std::vector<TensorInfo> infos;
  for (const Model::Weight& weight : model.weights()) {
    infos.push_back(
        {weight.name, ToDtype(GetExportPrecision(model, weight)), weight.tensor.sizes().vec()});
  }
  if (weights_) {
    for (const std::string& name : weights_->GetNames()) {
      if (model.IsUntrainedHead(name)) infos.push_back(*weights_->FindTensor(name));
    }
  }
  const auto read_values = [&](size_t index) {
    if (index >= model.weights().size()) return ReadTensor(infos[index]);
    const Model::Weight& weight = model.weights()[index];
    const Precision precision = GetExportPrecision(model, weight);
    const bool as_trained = precision == GetTrainingPrecision(weight);
    return engine.Read(weight.tensor, as_trained ? Part::kValue : Part::kMaster)
        .to(ToScalarType(precision));
  };
  OrThrow(ReplaceFile(output_directory / kModelWeightsFile, [&](const fs::path& temporary_path) {
    const SafetensorsWriter writer = OrThrow(SafetensorsWriter::Create(temporary_path, infos));
    for (size_t i = 0; i < infos.size(); ++i) {
      OrThrow(writer.Write(i, Bytes(), read_values(i).const_data_ptr(), infos[i].GetByteSize()));
    }
    return writer.Finish();
  }));
  OrThrow(WriteModelFiles(output_directory, ReadModelFiles(),
                          GetExportPrecision(model, model.weights().front())));
}

}  // namespace chunktide::models
