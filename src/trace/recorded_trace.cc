#include "trace/recorded_trace.h"

#include <algorithm>
#include <format>
#include <set>

#include "base/file.h"
#include "base/json.h"
#include "base/json_field_reader.h"
#include "base/status.h"
#include "optim/optimizer.h"

namespace chunktide {
namespace {

constexpr const char* kFormat = "chunktide trace";
constexpr int64_t kMaxElements = int64_t{1} << 40;
constexpr int64_t kMaxBytes = int64_t{1} << 48;
constexpr std::array kFractionFields = {std::pair("warmup_share", &Placement::warmup_share),
                                        std::pair("margin_share", &Placement::margin_share)};
constexpr std::array kBoolFields = {std::pair("static_partition", &Placement::static_partition),
                                    std::pair("update_on_cpu", &Placement::update_on_cpu),
                                    std::pair("async_move", &Placement::async_move)};

Json::Value SerializeConfig(const Config& config) {
  Json::Value json;
  json["precision"] = kPrecisionNames[config.precision];
  json["gradient_precision"] = kPrecisionNames[config.GradientPrecision()];
  json["rule"] = GetOptimizer(config.rule).name;
  json["micro_batches"] = config.gradient_accumulation_steps;
  json["chunk_size"] = config.chunk_size.value_or(0);
  json["policy"] = config.eviction_policy;
  json["offload_optimizer"] = config.offload_optimizer;
  json["offload_weights"] = config.offload_weights;
  json["keep_regions"] = config.keep_regions;
  json["stage"] = config.distribution.stage;
  json["overlap"] = config.distribution.overlap;
  for (const auto& [key, field] : kBoolFields) json[key] = config.placement.*field;
  for (const auto& [key, field] : kFractionFields) {
    if (const std::optional<double> fraction = config.placement.*field) json[key] = *fraction;
  }
  return json;
}

Config ReadConfig(JsonFieldReader& fields, const Json::Value& json, int64_t version) {
  Config config;
  config.precision = fields.ToEnum<Precision>(json["precision"], "precision", kPrecisionNames);
  const auto gradient =
      fields.ToEnum<Precision>(json["gradient_precision"], "gradient_precision", kPrecisionNames);
  fields.Require(gradient == Precision::kFp32 || gradient == config.precision,
                 "gradient_precision");
  config.gradient_precision = gradient;
  const std::optional<UpdateRule> rule = FindUpdateRule(fields.ReadString(json, "rule"));
  fields.Require(rule.has_value(), "rule");
  config.rule = rule.value_or(config.rule);
  config.gradient_accumulation_steps =
      static_cast<int>(fields.ReadInteger(json, "micro_batches", 1, 1 << 30));
  if (const int64_t size = fields.ReadInteger(json, "chunk_size", 0, kMaxElements); size > 0) {
    config.chunk_size = size;
  }
  config.eviction_policy = fields.ReadString(json, "policy");
  config.offload_optimizer = fields.ReadBool(json, "offload_optimizer");
  config.offload_weights = fields.ReadBool(json, "offload_weights");
  config.keep_regions = version > 1 && fields.ReadBool(json, "keep_regions");
  config.distribution.stage = static_cast<int>(fields.ReadInteger(json, "stage", 0, 3));
  config.distribution.overlap = fields.ReadBool(json, "overlap");
  for (const auto& [key, field] : kBoolFields) config.placement.*field = fields.ReadBool(json, key);
  for (const auto& [key, field] : kFractionFields) {
    if (!json[key].isNull()) config.placement.*field = fields.ReadNumber(json, key, 0, 1);
  }
  return config;
}

std::string FormatCall(const RecordedCall& call) {
  return std::format(R"(["{}",{},{},{},{},{},{}])",
                     RecordedCall::kTypeNames[static_cast<size_t>(call.type)], call.id, call.size,
                     call.activations.count(), call.peak_activations.count(), call.nanoseconds,
                     call.retained_bytes.count());
}

// Version 1 has no checkpointed regions, and so lacks the last field, `retained_bytes`.
RecordedCall ReadCall(JsonFieldReader& fields, const Json::Value& json, int64_t version) {
  if (!fields.Require(json.isArray() && json.size() == (version > 1 ? 7 : 6), "calls")) return {};
  return {fields.ToEnum<RecordedCall::Type>(json[0], "calls", RecordedCall::kTypeNames),
          fields.ToInteger(json[1], "calls"),
          fields.ToInteger(json[2], "calls", 0, kMaxBytes),
          Bytes(fields.ToInteger(json[3], "calls", 0, kMaxBytes)),
          Bytes(fields.ToInteger(json[4], "calls", 0, kMaxBytes)),
          fields.ToInteger(json[5], "calls"),
          Bytes(fields.ToInteger(json.get(6, 0), "calls", 0, kMaxBytes))};
}

// Checks the ids in `trace.calls`. The runtime checks the order of micro-batches and steps.
absl::Status CheckCalls(const RecordedTrace& trace) {
  using enum RecordedCall::Type;
  std::multiset<int64_t> in_use;
  std::set<int64_t> saved;
  for (size_t i = 0; i < trace.calls.size(); ++i) {
    const RecordedCall& call = trace.calls[i];
    bool valid = !call.HasTensorId() || call.id < std::ssize(trace.tensors);
    if (call.type == kAcquire) in_use.insert(call.id);
    if (call.type == kRelease) valid &= !in_use.extract(call.id).empty();
    if (call.type == kSaveInput) valid &= call.size > 0 && saved.insert(call.id).second;
    if (!valid) return MakeInputError("call ", i, " has an invalid id or size: ", FormatCall(call));
  }
  if (std::ranges::contains(trace.calls, kStep, &RecordedCall::type)) return absl::OkStatus();
  return MakeInputError("it has no complete step");
}

absl::Status MakeCorruptError(const absl::Status& cause) {
  return MakeInputError("the trace is corrupt: ", cause.message());
}

}  // namespace

std::string RecordedTrace::ToJson() const {
  Json::Value json;
  json["format"] = kFormat;
  json["version"] = kVersion;
  json["config"] = SerializeConfig(config);
  json["ranks"] = world_size;
  json["device_budget"] = device_capacity.count();
  json["host_budget"] = host_capacity.count();
  for (const auto& [key, bandwidth] : kBandwidthFields) {
    if (machine.*bandwidth > 0) json["machine"][key] = machine.*bandwidth;
  }
  for (const TensorSpec& tensor : tensors) {
    Json::Value& entry = json["tensors"].append(Json::objectValue);
    entry["name"] = tensor.name;
    entry["elements"] = tensor.element_count;
    entry["trainable"] = tensor.trainable;
  }
  std::string text = chunktide::ToJson(json, /*indent=*/false, /*exact=*/true);
  text.pop_back();
  text += ",\n\"calls\":[\n";
  for (size_t i = 0; i < calls.size(); ++i) text += (i > 0 ? ",\n" : "") + FormatCall(calls[i]);
  return text + "]}";
}

absl::StatusOr<RecordedTrace> RecordedTrace::Parse(const Json::Value& file) {
  const Json::Value& json = JsonFieldReader::GetMember(file, kJsonKey);
  if (JsonFieldReader::GetMember(json, "format") != kFormat) {
    return MakeInputError("this is not a chunktide trace. `chunktide train --profile` writes one");
  }
  JsonFieldReader fields;
  const int64_t version = fields.ReadInteger(json, "version", 1);
  if (version > kVersion) {
    return absl::UnimplementedError(std::format(
        "the trace has format version {}, and this chunktide reads up to {}. Upgrade chunktide",
        version, kVersion));
  }
  RecordedTrace trace{
      .config = ReadConfig(fields, fields.ReadValue(json, "config", Json::objectValue), version),
      .world_size = static_cast<int>(fields.ReadInteger(json, "ranks", 1, 1 << 16)),
      .device_capacity = Bytes(fields.ReadInteger(json, "device_budget", 0, kMaxBytes)),
      .host_capacity = Bytes(fields.ReadInteger(json, "host_budget", 0, kMaxBytes))};
  for (const auto& [key, bandwidth] : kBandwidthFields) {
    const bool is_optional = bandwidth == &MachineBandwidths::cpu_master_phase;
    if (is_optional && JsonFieldReader::GetMember(json["machine"], key).isNull()) continue;
    trace.machine.*bandwidth = fields.ReadNumber(json["machine"], key, 1, 1e18);
  }
  int64_t max_size = kMaxElements;  // Limits the sum of the remaining tensors' element counts.
  for (const Json::Value& tensor : fields.ReadValue(json, "tensors", Json::arrayValue)) {
    trace.tensors.Add({fields.ReadString(tensor, "name"),
                       fields.ReadInteger(tensor, "elements", 0, max_size),
                       fields.ReadBool(tensor, "trainable")});
    max_size -= trace.tensors.back().element_count;
  }
  fields.Require(!trace.tensors.empty(), "tensors");
  for (const Json::Value& call : fields.ReadValue(json, "calls", Json::arrayValue)) {
    trace.calls.push_back(ReadCall(fields, call, version));
  }
  const absl::Status status = fields.status().ok() ? CheckCalls(trace) : fields.status();
  if (!status.ok()) return MakeCorruptError(status);
  return trace;
}

absl::StatusOr<RecordedTrace> RecordedTrace::Read(const std::filesystem::path& path) {
  CT_ASSIGN_OR_RETURN(const std::string text, ReadFile(path, MiB(512)));
  const absl::StatusOr<Json::Value> file = ParseJsonObject(text);
  absl::StatusOr<RecordedTrace> trace = file.ok() ? Parse(*file) : MakeCorruptError(file.status());
  if (trace.ok()) return trace;
  return MakeInputError(path.string(), ": ", trace.status().message());
}

}  // namespace chunktide
