#include "checkpoint/export_layout.h"

#include <array>

#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/json.h"
#include "base/json_field_reader.h"

namespace chunktide {
namespace {

using Library = ExportLayout::Library;

constexpr const char* kLayoutEntry = "caller/export";
constexpr const char* kAdapterConfigEntry = "caller/model/adapter_config.json";

// `source` names a state entry, and gives the dtype and shape of its bytes.
Blob ParseTensor(JsonFieldReader& fields, const Json::Value& source, const Blobs& state) {
  const auto entry = state.find(fields.ReadString(source, "state"));
  if (!fields.Require(entry != state.end(), "state")) return {};
  Blob blob{
      {.dtype = fields.ReadString(source, "dtype"), .shape = fields.ReadIntegers(source, "shape")},
      entry->second.bytes};
  fields.Require(blob.info.HasByteSize(std::ssize(blob.bytes)), "shape");
  return blob;
}

ExportLayout::Output ParseOutput(JsonFieldReader& fields, const Json::Value& json,
                                 const Manifest& manifest, const Blobs& state) {
  ExportLayout::Output output{.subdirectory = fields.ReadString(json, "subdirectory"),
                              .adapter_config = fields.ReadString(json, "adapter_config")};
  fields.Require(!output.subdirectory.starts_with('.') && !output.subdirectory.contains('/'),
                 "subdirectory");
  const Json::Value& weights = fields.ReadValue(json, "weights", Json::objectValue);
  for (const std::string& name : weights.getMemberNames()) {
    const std::string& source = output.weights[name] = fields.ReadString(weights, name.c_str());
    const bool is_excluded = state.contains(std::string(kExcludedPrefix) + source);
    fields.Require(manifest.weights.contains(source) || is_excluded, "weights");
  }
  const Json::Value& tensors = fields.ReadValue(json, "tensors", Json::objectValue);
  for (const std::string& name : tensors.getMemberNames()) {
    output.tensors[name] = ParseTensor(fields, tensors[name], state);
  }
  return output;
}

absl::StatusOr<ExportLayout> ParseLayout(const std::string& text, const Manifest& manifest,
                                         const Blobs& state) {
  CT_ASSIGN_OR_RETURN(const Json::Value json, ParseJsonObject(text));
  JsonFieldReader fields;
  constexpr std::array kLibraryNames = {"transformers", "diffusers", "peft"};
  ExportLayout layout{fields.ToEnum<Library>(json["library"], "library", kLibraryNames)};
  for (const Json::Value& output : fields.ReadValue(json, "outputs", Json::arrayValue)) {
    layout.outputs.push_back(ParseOutput(fields, output, manifest, state));
  }
  fields.Require(!layout.outputs.empty(), "outputs");
  CT_RETURN_IF_ERROR(fields.status());
  return layout;
}

// Converts the name of a parameter of the adapter "default" to PEFT's key for it.
std::string GetAdapterKey(const std::string& name) {
  return absl::StrReplaceAll(absl::StripSuffix(name, ".default"),
                             {{".modules_to_save.default.", "."},
                              {".lora_magnitude_vector.default.weight", ".lora_magnitude_vector"},
                              {"prompt_encoder.default.embedding.weight", "prompt_embeddings"},
                              {".default.", "."}});
}

}  // namespace

absl::StatusOr<ExportLayout> ReadExportLayout(const Manifest& manifest, const Blobs& state) {
  if (const auto entry = state.find(kLayoutEntry); entry != state.end()) {
    absl::StatusOr<ExportLayout> layout = ParseLayout(entry->second.bytes, manifest, state);
    if (layout.ok()) return layout;
    return MakeInputError("the checkpoint's state entry \"export\" is invalid: ",
                          layout.status().message());
  }
  ExportLayout::Output output;
  if (const auto config = state.find(kAdapterConfigEntry); config != state.end()) {
    output.adapter_config = config->second.bytes;
    for (const auto& [name, weight] : manifest.weights) {
      if (weight.IsTrained()) output.weights[GetAdapterKey(name)] = name;
    }
    return ExportLayout{Library::kPeft, {std::move(output)}};
  }
  for (const auto& [name, weight] : manifest.weights) output.weights[name] = name;
  for (const auto& [name, blob] : state) {
    if (name.starts_with(kBufferPrefix)) output.tensors[name.substr(kBufferPrefix.size())] = blob;
    if (name.starts_with(kExcludedPrefix)) {
      output.weights[name.substr(kExcludedPrefix.size())] = name.substr(kExcludedPrefix.size());
    }
  }
  return ExportLayout{Library::kTransformers, {std::move(output)}};
}

}  // namespace chunktide
