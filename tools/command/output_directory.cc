#include "command/output_directory.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <cmath>
#include <format>

#include "base/json.h"
#include "base/throw.h"
#include "checkpoint/checkpoint_transaction.h"
#include "checkpoint/directory.h"
#include "checkpoint/export.h"

namespace chunktide::command {
namespace {

namespace fs = std::filesystem;

constexpr const char* kMetricsFile = "metrics.jsonl";
constexpr const char* kDescriptionFile = "run.json";

// Empty if the file does not exist.
std::string ReadOptionalFile(const fs::path& path) {
  return OrThrow(PathExists(path)) ? OrThrow(ReadFile(path, GiB(16))) : "";
}

// Returns the length of the complete lines of `metrics`, up to and including that of `step`.
Bytes GetLengthThrough(std::string_view metrics, int64_t step) {
  size_t length = 0;
  for (size_t end = metrics.find('\n'); end != std::string_view::npos;
       length = end + 1, end = metrics.find('\n', length)) {
    const Json::Value json =
        ParseJsonObject(metrics.substr(length, end - length)).value_or(Json::Value());
    if (json["step"].isInt64() && json["step"].asInt64() > step) break;
  }
  return Bytes(static_cast<int64_t>(length));
}

// The backup of a superseded run's metrics. It applies while that run's checkpoints are the newest.
fs::path GetMetricsBackupPath(const fs::path& directory,
                              const std::vector<CheckpointEntry>& checkpoints) {
  int64_t sequence_number = 0;
  for (const CheckpointEntry& entry : checkpoints) {
    sequence_number = std::max(sequence_number, entry.sequence_number.value_or(0));
  }
  return directory / std::format(".metrics-{}.jsonl", sequence_number);
}

// JSON has no infinity or NaN.
Json::Value ToFiniteOrNull(double value) {
  return std::isfinite(value) ? Json::Value(value) : Json::Value();
}

}  // namespace

fs::path FindCheckpointDirectory(const fs::path& directory) {
  return fs::is_directory(directory / "checkpoints") ? directory / "checkpoints" : directory;
}

OutputDirectory::OutputDirectory(const TrainOptions& options, StartupGroup& group)
    : path_(group.RunOnRankZero([&] { return lock_.emplace(options).path().string(); })),
      overwrite_(options.overwrite),
      may_resume_(options.checkpoints.resume) {
  // A directory that cannot be listed must fail now, and not at the first save.
  OrThrow(ScanCheckpoints(checkpoint_directory()));
}

bool OutputDirectory::ContainsCheckpoint(const fs::path& checkpoint) const {
  return !checkpoint.empty() && OrThrow(PathExists(checkpoint_directory())) &&
         fs::equivalent(checkpoint / "..", checkpoint_directory());
}

void OutputDirectory::CheckNoDataLoss(Json::Value description) const {
  if (overwrite_) return;
  const std::string previous_description = ReadOptionalFile(path_ / kDescriptionFile);
  if (!previous_description.contains("\"checksums\"")) description.removeMember("checksums");
  if (may_resume_ && previous_description == ToJson(description, /*indent=*/true)) return;
  for (const char* name : {kMetricsFile, "config.json", kModelWeightsFile, "checkpoints"}) {
    if (!OrThrow(PathExists(path_ / name)) || fs::is_empty(path_ / name)) continue;
    throw Error(c10::str(path_.string(), " already contains ", name,
                         may_resume_ ? ", of another run" : "",
                         ". Choose another --output_dir, or add ",
                         may_resume_ ? "" : "--resume or ", "--overwrite_output_dir"));
  }
}

void OutputDirectory::Open(const Json::Value& description, bool is_resuming, const fs::path& source,
                           int64_t step) {
  const std::vector<CheckpointEntry> entries = OrThrow(ScanCheckpoints(checkpoint_directory()));
  const fs::path backup = GetMetricsBackupPath(path_, entries);
  if (OrThrow(PathExists(backup))) OrThrow(RenamePath(backup, path_ / kMetricsFile));
  const std::string previous_metrics = ReadOptionalFile(path_ / kMetricsFile);

  const bool keeps_history = is_resuming || (step > 0 && ContainsCheckpoint(source));
  if (!is_resuming && !entries.empty()) {
    OrThrow(ReplaceFile(backup, previous_metrics));
    superseded_files_.push_back(backup);
    for (const CheckpointEntry& entry : entries) {
      if (keeps_history && fs::equivalent(entry.path, source)) break;
      superseded_checkpoints_.push_back(entry.name);
    }
  }
  for (const fs::path& file : OrThrow(ListDirectory(path_ / "tensorboard"))) {
    if (!keeps_history && EventFile::IsEventFile(file)) superseded_files_.push_back(file);
  }
  // Deletes the temporary file of an interrupted export.
  for (const fs::path& file : OrThrow(ListDirectory(path_))) {
    const std::string name = file.filename().string();
    if (name.starts_with(kModelWeightsFile) && name.ends_with(".partial")) fs::remove(file);
  }

  File metrics = OrThrow(File::Open(path_ / kMetricsFile, File::kReadWrite));
  OrThrow(metrics.Resize(keeps_history ? GetLengthThrough(previous_metrics, step) : Bytes()));
  OrThrow(ReplaceFile(path_ / kDescriptionFile, ToJson(description, /*indent=*/true)));
  events_.emplace(OrThrow(EventFile::Create(path_ / "tensorboard", step + 1)));
  metrics_.emplace(std::move(metrics));
}

int OutputDirectory::CountSuperseded(const std::string& except_name) const {
  return static_cast<int>(std::ssize(superseded_checkpoints_) -
                          std::ranges::count(superseded_checkpoints_, except_name));
}

void OutputDirectory::DeleteSuperseded(const std::string& except_name) {
  for (const std::string& name : std::exchange(superseded_checkpoints_, {})) {
    if (name != except_name) OrThrow(DeleteCheckpoint(checkpoint_directory(), name));
  }
  for (const fs::path& file : std::exchange(superseded_files_, {})) fs::remove(file);
}

void OutputDirectory::AppendMetrics(const StepRecord& record, int64_t token_count) {
  if (!metrics_ || !events_) return;
  const StepReport& report = record.report;
  Json::Value line;
  line["step"] = report.step;
  line["loss"] = ToFiniteOrNull(record.loss);
  line["grad_norm"] = ToFiniteOrNull(report.grad_norm);
  line["lr"] = report.lr;
  line["loss_scale"] = report.loss_scale;
  line["skipped"] = report.skipped;
  line["step_s"] = record.seconds;
  line["device_peak_bytes"] = report.device_peak_bytes;
  line["host_peak_bytes"] = report.host_peak_bytes;
  line["bytes_to_device"] = report.bytes_to_device;
  line["bytes_to_host"] = report.bytes_to_host;
  if (report.bytes_to_ranks > 0) line["bytes_to_ranks"] = report.bytes_to_ranks;
  if (record.validation_loss) line["val_loss"] = ToFiniteOrNull(*record.validation_loss);
  OrThrow(metrics_->Append(ToJson(line) + "\n"));

  OrThrow(events_->AddScalars(
      report.step, {{"train/loss", record.loss},
                    {"train/grad_norm", report.grad_norm},
                    {"train/lr", report.lr},
                    {"train/loss_scale", report.loss_scale},
                    {"train/tokens_per_second", static_cast<double>(token_count) / record.seconds},
                    {"validation/loss", record.validation_loss.value_or(NAN)}}));
}

void OutputDirectory::SyncMetrics() const {
  if (metrics_) OrThrow(metrics_->Sync());
}

}  // namespace chunktide::command
