#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "chunktide/config.h"

// An empty string or nullopt means that the flag was not passed.
namespace chunktide::command {

// The options common to `train` and `plan`.
struct WorkloadOptions {
  // `step_count` is the value of the scheduler's total_num_steps if that is "auto".
  Config ReadConfig(int64_t step_count) const {
    const Config::Values defaults = {
        {"scheduler.params.total_num_steps", std::to_string(step_count)}};
    return config_file.empty() ? Config::FromJson("{}", overrides)
                               : Config::FromFile(config_file, overrides, defaults);
  }

  std::string config_file;
  Config::Values overrides;
  std::string model;
  std::optional<int64_t> max_seq_length;
  std::optional<int64_t> max_predictions;
};

struct DataOptions {
  static constexpr int64_t kDefaultValidationSamples = 1024;

  std::string data;
  std::string labels;
  std::string validation_data;
  std::string validation_labels;
  double validation_fraction = 0;
  std::optional<int64_t> validation_samples;
  std::optional<int64_t> max_steps_per_epoch;
  uint64_t seed = 42;
  bool no_shuffle = false;
};

struct CheckpointOptions {
  int64_t save_steps = 0;
  int max_checkpoint_count = 2;
  bool resume = false;
  std::string load_directory;
  std::string load_id;
  bool rewarmup = false;
  bool finetune = false;
};

struct TrainOptions {
  WorkloadOptions workload;
  DataOptions data;
  CheckpointOptions checkpoints;
  std::string output_dir;
  std::string job_name;
  bool overwrite = false;
  bool use_pretrain = false;
  std::optional<int64_t> max_steps;
  std::optional<int64_t> validation_steps;
};

}  // namespace chunktide::command
