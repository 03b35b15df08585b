#include "command/resume_point.h"

#include <algorithm>
#include <format>

#include "base/json.h"
#include "base/json_field_reader.h"
#include "base/throw.h"
#include "checkpoint/directory.h"

namespace chunktide::command {
namespace {

constexpr const char* kStateKey = "trainer";

// Returns the first key whose serialized values differ.
std::optional<std::string> FindDifferingKey(const Json::Value& a, const Json::Value& b) {
  for (const Json::Value* object : {&a, &b}) {
    for (const std::string& key :
         object->isObject() ? object->getMemberNames() : std::vector<std::string>()) {
      if (ToJson(JsonFieldReader::GetMember(a, key.c_str())) !=
          ToJson(JsonFieldReader::GetMember(b, key.c_str()))) {
        return key;
      }
    }
  }
  return std::nullopt;
}

// A checksum is compared only if both identities have it.
bool ChecksumsDiffer(const Json::Value& a, const Json::Value& b, const char* flag) {
  const Json::Value& first =
      JsonFieldReader::GetMember(JsonFieldReader::GetMember(a, "checksums"), flag);
  const Json::Value& second =
      JsonFieldReader::GetMember(JsonFieldReader::GetMember(b, "checksums"), flag);
  return !first.isNull() && !second.isNull() && ToJson(first) != ToJson(second);
}

// Returns the data flag whose value differs between the identities `a` and `b`.
std::optional<std::string> FindDataDifference(const Json::Value& a, const Json::Value& b) {
  for (const char* flag : {"--data", "--labels"}) {
    if (ChecksumsDiffer(a, b, flag)) return flag;
  }
  return FindDifferingKey(JsonFieldReader::GetMember(a, "data"),
                          JsonFieldReader::GetMember(b, "data"));
}

// Returns the default checkpoint, followed by the older ones. Python may have saved newer ones
// with save_latest = false.
std::vector<std::string> ListResumeCandidates(const std::filesystem::path& directory) {
  std::vector<std::string> names = ListCheckpoints(directory);
  if (names.empty()) return names;
  try {
    const std::string latest = ReadCheckpoint(directory).path.filename();
    return {std::ranges::contains(names, latest) ? std::ranges::find(names, latest) : names.begin(),
            names.end()};
  } catch (const DamagedCheckpoint&) {
    return names;
  }
}

}  // namespace

CallerState ResumePoint::SerializeTrainerState(int64_t position, const Json::Value& identity) {
  Json::Value state;
  state["position"] = position;
  state["identity"] = identity;
  return {{kStateKey, ToJson(state, /*indent=*/false, /*exact=*/true)}};
}

ResumePoint::ResumePoint(const CheckpointOptions& options, const OutputDirectory& output,
                         Json::Value identity, const models::Model& model)
    : identity_(std::move(identity)),
      architecture_(model.architecture()),
      checkpoint_directory_(output.checkpoint_directory()) {
  std::error_code ignored_error;
  const bool loads_from_output =
      !options.load_directory.empty() && options.load_id.empty() && !options.finetune &&
      std::filesystem::equivalent(FindCheckpointDirectory(options.load_directory),
                                  checkpoint_directory_, ignored_error);
  if (options.resume || loads_from_output) {
    candidate_names_ = ListResumeCandidates(checkpoint_directory_);
  }
  is_resuming_ = !candidate_names_.empty();
  if (is_resuming_) {
    // If --load_cp names another run's checkpoint, the first attempt already applied --rewarmup.
    load_options_.restart_schedule =
        options.rewarmup && (options.load_directory.empty() || loads_from_output);
  } else if (!options.load_directory.empty()) {
    checkpoint_directory_ = FindCheckpointDirectory(options.load_directory);
    const bool is_step_number =
        !options.load_id.empty() &&
        !std::filesystem::exists(checkpoint_directory_ / options.load_id) &&
        options.load_id.find_first_not_of("0123456789") == std::string::npos;
    // Python's default name has another prefix.
    const char* prefix =
        std::filesystem::exists(checkpoint_directory_ / ("global_step" + options.load_id))
            ? "global_step"
            : "step-";
    candidate_names_ = {(is_step_number ? prefix : "") + options.load_id};
    load_options_ = {.weights_only = options.finetune, .restart_schedule = options.rewarmup};
  } else if (options.resume && FindCheckpoint(output.path(), "").ok()) {
    throw Error(
        std::format("--resume looks in {}, but the checkpoints are directly in {}. Pass that "
                    "directory to --load_cp",
                    checkpoint_directory_.string(), output.path().string()));
  }
  if (has_checkpoint()) FindIntactCheckpoint();
}

void ResumePoint::FindIntactCheckpoint() {
  for (bool found = false; !found;) {
    try {
      checkpoint_ = ReadCheckpoint(checkpoint_directory_, candidate_names_.front());
      manifest_ = OrThrow(ReadManifest(checkpoint_.path));
      found = true;
    } catch (const DamagedCheckpoint& error) {
      SkipCorruptCheckpoint(error);
    }
  }
  trainer_state_ = ParseJsonObject(checkpoint_.state[kStateKey]).value_or(Json::Value());
  if (!trainer_state_.isMember("identity")) trainer_state_ = Json::Value();
  if (load_options_.weights_only) return;
  is_resuming_ && !trainer_state_.isNull() ? CheckSameRun() : CheckSameArchitecture();
  CheckOneParameterGroup();
}

// Throws if no candidate remains, since a restart would delete checkpoints that may be repairable.
void ResumePoint::SkipCorruptCheckpoint(const std::exception& error) {
  candidate_names_.erase(candidate_names_.begin());
  if (candidate_names_.empty()) throw DamagedCheckpoint(error.what());
  PrintWarning(c10::str(error.what(), ". Falling back to ", candidate_names_.front()));
}

void ResumePoint::CheckSameRun() const {
  const Json::Value& saved = trainer_state_["identity"];
  std::string difference;
  if (const auto key =
          FindDifferingKey(identity_["model"], JsonFieldReader::GetMember(saved, "model"))) {
    difference = "its model has a different " + *key;
  } else if (ChecksumsDiffer(identity_, saved, "--model")) {
    difference = "it started from a --model with different weights";
  } else if (const auto flag = FindDataDifference(identity_, saved)) {
    difference = "it has a different " + *flag;
  } else {
    return;
  }
  throw Error(
      std::format("{} belongs to another run: {}. Choose another --output_dir, and add --load_cp "
                  "to start from this checkpoint",
                  checkpoint_.path.string(), difference));
}

// The engine compares the names and shapes of the weights.
void ResumePoint::CheckSameArchitecture() const {
  const auto file = checkpoint_.state.find("model/config.json");
  if (file == checkpoint_.state.end()) return;
  const models::ModelConfig config(OrThrow(ParseJsonObject(file->second)),
                                   checkpoint_.path.string());
  const Json::Value saved = models::Model::Create(config, at::kFloat)->architecture();
  if (const auto key = FindDifferingKey(architecture_, saved)) {
    throw Error(std::format(
        "{} is another model's checkpoint: it differs from --model in {}. To load only its "
        "weights, add --finetune",
        checkpoint_.path.string(), *key));
  }
}

void ResumePoint::CheckOneParameterGroup() const {
  const auto& groups = manifest_.groups;
  if (groups.size() <= 1) return;
  if (groups.front() && std::ranges::count(groups, groups.front()) == std::ssize(groups)) return;
  throw Error(std::format(
      "{} has {} parameter groups with their own hyperparameters, but the CLI supports only 1. "
      "Resume it with the program that saved it, or add --finetune to load only its weights",
      checkpoint_.path.string(), groups.size()));
}

int64_t ResumePoint::schedule_start() const {
  if (load_options_.weights_only) return 0;
  return load_options_.restart_schedule ? checkpoint_.progress.updates
                                        : checkpoint_.progress.schedule_start;
}

bool ResumePoint::IsFrozen(const std::string& weight_name) const {
  const auto weight = manifest_.weights.find(weight_name);
  return !load_options_.weights_only && weight != manifest_.weights.end() &&
         !weight->second.trainable;
}

int64_t ResumePoint::GetDataPosition(int64_t batch_size) const {
  if (load_options_.weights_only) return 0;
  // Other programs save no data position, so it is derived from the step count.
  if (trainer_state_.isNull()) return checkpoint_.progress.steps * batch_size;
  if (const auto flag = FindDataDifference(identity_, trainer_state_["identity"])) {
    PrintWarning(std::format("{} was saved with a different {}, so the data position is reset to 0",
                             checkpoint_.path.string(), *flag));
    return 0;
  }
  return JsonFieldReader().ReadInteger(trainer_state_, "position");
}

int64_t ResumePoint::LoadCheckpoint(Engine& engine, int64_t batch_size) {
  for (;; FindIntactCheckpoint()) {
    try {
      load_options_.name = candidate_names_.front();
      engine.Load(checkpoint_directory_, load_options_);
      return GetDataPosition(batch_size);
    } catch (const DamagedCheckpoint& error) {
      SkipCorruptCheckpoint(error);
    }
  }
}

}  // namespace chunktide::command
