#include "checkpoint/manifest.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/str_format.h"
#include "base/checksum.h"
#include "base/json.h"
#include "base/json_field_reader.h"
#include "base/status.h"
#include "config/validate.h"
#include "optim/optimizer.h"

namespace chunktide {
namespace {

constexpr const char* kFormat = "chunktide checkpoint";
constexpr std::string_view kChecksumKey = R"("checksum": ")";
constexpr size_t kChecksumDigits = 8;
constexpr int kMaxWorldSize = 1 << 20;

constexpr std::array kGroupNumbers =
    std::to_array<std::pair<const char*, double Hyperparameters::*>>({
        {"lr", &Hyperparameters::lr},
        {"beta1", &Hyperparameters::beta1},
        {"beta2", &Hyperparameters::beta2},
        {"eps", &Hyperparameters::eps},
        {"weight_decay", &Hyperparameters::weight_decay},
        {"min_coeff", &Hyperparameters::min_coeff},
        {"max_coeff", &Hyperparameters::max_coeff},
    });

Json::Value GroupToJson(const std::optional<Hyperparameters>& group) {
  Json::Value json;
  if (!group) return json;
  for (const auto& [key, field] : kGroupNumbers) json[key] = (*group).*field;
  for (const auto& [name, value] : group->options) json["options"][name] = value;
  json["decoupled_decay"] = group->decoupled_decay;
  json["bias_correction"] = group->bias_correction;
  return json;
}

std::optional<Hyperparameters> ReadGroup(JsonFieldReader& fields, const Json::Value& json,
                                         UpdateRule rule) {
  if (json.isNull()) return std::nullopt;
  Hyperparameters group{.decoupled_decay = fields.ReadBool(json, "decoupled_decay"),
                        .bias_correction = fields.ReadBool(json, "bias_correction")};
  for (const auto& [key, field] : kGroupNumbers) group.*field = fields.ReadNumber(json, key);
  const Json::Value& options = JsonFieldReader::GetMember(json, "options");
  for (const std::string& name : std::views::keys(GetOptimizer(rule).options)) {
    if (JsonFieldReader::GetMember(options, name.c_str()).isNull()) continue;
    group.options[name] = fields.ReadNumber(options, name.c_str());
  }
  fields.Require(ValidateSettings(group, rule).ok(), "groups");
  return group;
}

Manifest::Weight ReadWeight(JsonFieldReader& fields, const Json::Value& json) {
  Manifest::Weight weight{.shape = fields.ReadIntegers(json, "shape"),
                          .trainable = fields.ReadBool(json, "trainable"),
                          .update_count = fields.ReadInteger(json, "updates")};
  double element_count = 1;
  for (const int64_t extent : weight.shape) {
    element_count *= std::max(static_cast<double>(extent), 1.0);
  }
  fields.Require(element_count < JsonFieldReader::kMaxInteger, "shape");
  if (!JsonFieldReader::GetMember(json, "order").isNull()) {
    weight.dimension_order = fields.ReadIntegers(json, "order");
    const auto identity = std::views::iota(int64_t{0}, std::ssize(weight.shape));
    fields.Require(std::ranges::is_permutation(weight.dimension_order, identity), "order");
  }
  if (!JsonFieldReader::GetMember(json, "dtype").isNull()) {
    weight.dtype = fields.ToEnum<Precision>(json["dtype"], "dtype", kPrecisionDtypes);
  }
  return weight;
}

FileDigest ReadDigest(JsonFieldReader& fields, const Json::Value& json) {
  const std::vector<int64_t> checksums = fields.ReadIntegers(json, "crc32c", ~uint32_t{0});
  const Bytes size(fields.ReadInteger(json, "size"));
  fields.Require(std::ssize(checksums) == CeilDiv(size.count(), FileDigest::kBlockSize.count()),
                 "crc32c");
  return {size, {checksums.begin(), checksums.end()}};
}

Progress ReadProgress(JsonFieldReader& fields, const Json::Value& json) {
  Progress progress{.steps = fields.ReadInteger(json, "steps")};
  progress.updates = fields.ReadInteger(json, "updates", 0, progress.steps);
  progress.schedule_start = fields.ReadInteger(json, "schedule_start", 0, progress.updates);
  progress.loss_scale = {fields.ReadNumber(json, "loss_scale"),
                         static_cast<int>(fields.ReadInteger(json, "hysteresis", 0, 1 << 30)),
                         fields.ReadInteger(json, "clean_steps")};
  return progress;
}

}  // namespace

std::string GetSectionFileName(Section section, int rank) {
  constexpr std::array kNames = {"weights", "moment1", "moment2", "state"};
  return absl::StrCat(kNames[static_cast<size_t>(section)], "-", rank, ".safetensors");
}

std::string UpdateManifestChecksum(std::string text) {
  const size_t key_offset = text.find(kChecksumKey);
  if (key_offset == std::string::npos) return "";
  const size_t offset = key_offset + kChecksumKey.size();
  text.replace(offset, kChecksumDigits, kChecksumDigits, '0');
  return text.replace(offset, kChecksumDigits, absl::StrFormat("%08x", ComputeCrc32c(text)));
}

std::string Manifest::Serialize() const {
  Json::Value json;
  json["checksum"] = std::string(kChecksumDigits, '0');
  json["format"] = kFormat;
  json["version"] = kVersion;
  json["sequence"] = sequence_number;
  json["ranks"] = world_size;
  json["precision"] = ToDtype(precision);
  json["optimizer"] = GetOptimizer(rule).name;
  json["progress"]["steps"] = progress.steps;
  json["progress"]["updates"] = progress.updates;
  json["progress"]["schedule_start"] = progress.schedule_start;
  json["progress"]["loss_scale"] = progress.loss_scale.scale;
  json["progress"]["hysteresis"] = progress.loss_scale.hysteresis;
  json["progress"]["clean_steps"] = progress.loss_scale.clean_steps;
  json["groups"] = Json::arrayValue;
  json["weights"] = Json::objectValue;
  for (const auto& group : groups) json["groups"].append(GroupToJson(group));
  for (const auto& [name, weight] : weights) {
    Json::Value& entry = json["weights"][name];
    entry["shape"] = ToJsonArray(weight.shape);
    if (!weight.dimension_order.empty()) entry["order"] = ToJsonArray(weight.dimension_order);
    if (weight.dtype) entry["dtype"] = ToDtype(*weight.dtype);
    entry["trainable"] = weight.trainable;
    entry["updates"] = weight.update_count;
  }
  for (const auto& [name, digest] : files) {
    json["files"][name]["size"] = digest.size.count();
    json["files"][name]["crc32c"] = ToJsonArray(digest.checksums);
  }
  return UpdateManifestChecksum(ToJson(json, /*indent=*/true, /*exact=*/true) + "\n");
}

absl::StatusOr<Manifest> Manifest::Parse(std::string_view text) {
  CT_ASSIGN_OR_RETURN(const Json::Value json, ParseJsonObject(text));
  JsonFieldReader fields;
  fields.Require(fields.ReadString(json, "format") == kFormat, "format");
  const int64_t version = fields.ReadInteger(json, "version", 1);
  CT_RETURN_IF_ERROR(fields.status());
  if (version > kVersion) {
    return absl::UnimplementedError(absl::StrCat("the checkpoint has format version ", version,
                                                 ", and this chunktide reads up to ", kVersion,
                                                 ". Upgrade chunktide"));
  }
  if (UpdateManifestChecksum(std::string(text)) != text) return MakeInputError("checksum mismatch");

  Manifest manifest{
      .sequence_number = fields.ReadInteger(json, "sequence"),
      .world_size = static_cast<int>(fields.ReadInteger(json, "ranks", 1, kMaxWorldSize)),
      .precision = fields.ToEnum<Precision>(json["precision"], "precision", kPrecisionDtypes),
      .progress = ReadProgress(fields, json["progress"])};
  if (json.isMember("optimizer")) {
    const std::optional<UpdateRule> rule = FindUpdateRule(fields.ReadString(json, "optimizer"));
    if (!rule) {
      return absl::UnimplementedError("the checkpoint has an unknown optimizer. Upgrade chunktide");
    }
    manifest.rule = *rule;
  }
  for (const Json::Value& group : fields.ReadValue(json, "groups", Json::arrayValue)) {
    manifest.groups.push_back(ReadGroup(fields, group, manifest.rule));
  }
  const Json::Value& weights = fields.ReadValue(json, "weights", Json::objectValue);
  for (const std::string& name : weights.getMemberNames()) {
    manifest.weights[name] = ReadWeight(fields, weights[name]);
  }
  // File names are generated, so that a manifest cannot refer to an arbitrary path.
  for (int rank = 0; rank < manifest.world_size && fields.status().ok(); ++rank) {
    for (const Section section : kSections) {
      const std::string name = GetSectionFileName(section, rank);
      manifest.files[name] =
          ReadDigest(fields, JsonFieldReader::GetMember(json["files"], name.c_str()));
    }
  }
  CT_RETURN_IF_ERROR(fields.status());
  return manifest;
}

}  // namespace chunktide
