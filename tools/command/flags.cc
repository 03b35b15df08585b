#include "command/flags.h"

#include "command/console.h"
#include "models/presets.h"

namespace chunktide::command {
namespace {

CLI::Range MakeCountRange(int64_t min_value) { return {min_value, int64_t{1} << 31}; }

// An empty value is usually an unset shell variable, and a repeated flag would drop an input.
CLI::Option* AddPathFlag(CLI::App& app, const std::string& flag, std::string& path,
                         const std::string& help) {
  return app.add_option(flag, path, help)
      ->multi_option_policy(CLI::MultiOptionPolicy::Throw)
      ->check([](const std::string& value) { return value.empty() ? "the value is empty" : ""; });
}

void AddOverrideSwitch(CLI::App& app, Config::Values& overrides, const std::string& flag,
                       const Config::Values& values, const std::string& help) {
  app.add_flag_callback(
      flag,
      [&overrides, values] {
        for (const auto& [key, value] : values) overrides[key] = value;
      },
      help);
}

void AddDataFlags(CLI::App& app, DataOptions& options) {
  app.option_defaults()->group("Data");
  AddPathFlag(app, "--data", options.data,
              "Token ids in .npy or .bin, or text to read as bytes [a built-in text]");
  AddPathFlag(app, "--labels", options.labels,
              "A .npy of labels with the shape of --data. The loss ignores -100");
  CLI::Option* validation_data =
      AddPathFlag(app, "--val_data", options.validation_data, "Token ids for the validation loss");
  AddPathFlag(app, "--val_labels", options.validation_labels, "Labels for --val_data")
      ->needs(validation_data);
  app.add_option("--val_fraction", options.validation_fraction,
                 "Fraction at the end of --data to use for validation")
      ->check(CLI::Range(0.0, 1.0))
      ->excludes(validation_data);
  app.add_option("--val_samples", options.validation_samples,
                 "Maximum number of validation samples [1024]")
      ->check(MakeCountRange(1));
  app.add_option("--max_steps_per_epoch", options.max_steps_per_epoch,
                 "Maximum number of steps per epoch")
      ->check(MakeCountRange(1));
  app.add_option("--seed", options.seed,
                 "Seed for weight initialization, dropout, masking and shuffling [42]");
  app.add_flag("--no_shuffle", options.no_shuffle, "Read samples in file order");
  app.add_flag_callback(
      "--do_lower_case",
      [] {
        PrintWarning(
            "--do_lower_case has no effect on token ids. Pass it to tools/tokenize_text.py");
      },
      "Ignored. Pass it to tools/tokenize_text.py");
  app.add_option_function<int64_t>(
      "--refresh_bucket_size",
      [](int64_t /*size*/) {
        PrintWarning("--refresh_bucket_size has no effect, since there is only one task");
      },
      "Ignored, since there is only one task");
}

void AddCheckpointFlags(CLI::App& app, CheckpointOptions& options) {
  app.option_defaults()->group("Checkpoints");
  app.add_option("--save_steps", options.save_steps,
                 "Save a checkpoint every N steps, and after the last step")
      ->check(MakeCountRange(0));
  app.add_option("--keep_checkpoints,--save_total_limit", options.max_checkpoint_count,
                 "Maximum number of checkpoints to keep. 0 keeps all [2]")
      ->check(CLI::NonNegativeNumber);
  app.add_flag("--resume", options.resume,
               "Resume from the newest valid checkpoint in the output directory, if any");
  CLI::Option* load = AddPathFlag(app, "--load_training_checkpoint,--load_cp",
                                  options.load_directory, "Load a checkpoint from this directory");
  AddPathFlag(app, "--load_checkpoint_id,--load_cp_id", options.load_id,
              "Name or step of the checkpoint to load [the newest]")
      ->needs(load);
  app.add_flag("--finetune", options.finetune, "Load only the checkpoint's weights")->needs(load);
  app.add_flag("--rewarmup", options.rewarmup, "Restart the lr schedule after loading");
}

}  // namespace

CLI::Option* AddOverrideFlag(CLI::App& app, Config::Values& overrides, const std::string& flag,
                             const std::string& key, const std::string& help) {
  return app
      .add_option_function<std::string>(
          flag, [&overrides, key](const std::string& value) { overrides[key] = value; },
          help + " (" + key + ")")
      ->type_name("VALUE");
}

void AddWorkloadFlags(CLI::App& app, WorkloadOptions& options) {
  Config::Values& overrides = options.overrides;
  app.option_defaults()->group("Model and batch");
  AddPathFlag(app, "--config-file,--cf,--deepspeed_config", options.config_file,
              "A DeepSpeed or PatrickStar config");
  AddPathFlag(app, "--model", options.model,
              "A Hugging Face model directory, or a preset: " + models::JoinPresetNames());
  app.add_option("--max_seq_length", options.max_seq_length,
                 "Tokens per sample [the row length, or 128]")
      ->check(CLI::Range(2, 1 << 24));
  app.add_option("--max_predictions_per_seq,--max_pred", options.max_predictions,
                 "Maximum number of masked tokens per sample, for BERT [80]")
      ->check(MakeCountRange(1));
  AddOverrideFlag(app, overrides, "--train_batch_size", "train_batch_size",
                  "Samples per step, summed over all ranks");
  AddOverrideFlag(app, overrides, "--gradient_accumulation_steps", "gradient_accumulation_steps",
                  "Micro-batches per step");
  for (const std::string dtype : {"fp16", "bf16"}) {
    Config::Values values = {{"fp16.enabled", "false"},
                             {"bf16.enabled", "false"},
                             {"bfloat16.enabled", "false"},
                             {"amp.enabled", "false"}};
    values[dtype + ".enabled"] = "true";
    AddOverrideSwitch(app, overrides, "--" + dtype, values, "Compute in " + dtype);
  }
  app.get_option("--fp16")->excludes("--bf16");
  AddOverrideSwitch(app, overrides, "--use_lamb", {{"optimizer.type", "lamb"}},
                    "Use the LAMB optimizer");

  app.option_defaults()->group("Memory and ranks");
  AddOverrideFlag(app, overrides, "--device_budget", "chunktide.device_budget",
                  "Device memory limit, such as 512MiB");
  AddOverrideFlag(app, overrides, "--host_budget", "chunktide.host_budget",
                  "Host memory limit, such as 8GiB");
  AddOverrideFlag(app, overrides, "--policy", "chunktide.eviction_policy",
                  "Eviction policy to use instead of the planner");
  AddOverrideFlag(app, overrides, "--stage", "zero_optimization.stage", "ZeRO stage");
  AddOverrideSwitch(app, overrides, "--optimize_on_cpu",
                    {{"optimizer.params.use_hybrid_adam", "false"}},
                    "Run every optimizer update on the CPU");
  AddOverrideSwitch(app, overrides, "--delay_allreduce",
                    {{"chunktide.overlap_reductions", "false"}},
                    "Reduce gradients after backward, without overlap");
  AddOverrideSwitch(app, overrides, "--no_cuda", {{"chunktide.use_cuda", "false"}},
                    "Use an emulated device in host memory");
}

void AddTrainFlags(CLI::App& app, TrainOptions& options) {
  Config::Values& overrides = options.workload.overrides;
  AddWorkloadFlags(app, options.workload);
  AddOverrideFlag(app, overrides, "--local_rank,--local-rank", "chunktide.gpu",
                  "Index of this rank's GPU");
  AddDataFlags(app, options.data);

  app.option_defaults()->group("Training");
  app.add_flag("--use_pretrain", options.use_pretrain,
               "Fail if the model directory has no weights");
  app.add_option("--max_steps", options.max_steps, "Total number of steps [one epoch]")
      ->check(CLI::Range(int64_t{0}, int64_t{1} << 40));
  AddOverrideFlag(app, overrides, "--lr", "optimizer.params.lr", "Learning rate");
  AddOverrideFlag(app, overrides, "--max_grad_norm", "gradient_clipping",
                  "Maximum gradient norm. 0 disables clipping");
  AddOverrideFlag(app, overrides, "--loss_scale", "fp16.loss_scale",
                  "Static loss scale. 0 selects dynamic scaling");
  AddOverrideFlag(app, overrides, "--max_lamb", "optimizer.params.max_coeff",
                  "Maximum LAMB trust ratio");
  AddOverrideFlag(app, overrides, "--min_lamb", "optimizer.params.min_coeff",
                  "Minimum LAMB trust ratio");
  AddCheckpointFlags(app, options.checkpoints);

  app.option_defaults()->group("Output");
  app.add_option("--output_dir", options.output_dir,
                 "Directory for metrics, checkpoints and the trained model [out/run-N]");
  app.add_option("--job_name", options.job_name,
                 "Write to this subdirectory of --output_dir, or of out");
  app.add_flag("--overwrite_output_dir", options.overwrite,
               "Overwrite an existing run or model in the output directory");
  app.add_option("--val_steps", options.validation_steps,
                 "Validate every N steps, and after the last step [one epoch]")
      ->check(MakeCountRange(1));
  AddOverrideFlag(app, overrides, "--print_steps", "steps_per_print",
                  "Print metrics every N steps");
  AddOverrideSwitch(app, overrides, "--wall_clock_breakdown", {{"wall_clock_breakdown", "true"}},
                    "Print the time of each phase");
  AddOverrideFlag(app, overrides, "--profile", "chunktide.profile",
                  "Directory for trace.json and report.html");
  AddOverrideFlag(app, overrides, "--profile_steps", "chunktide.profile_steps",
                  "Number of steps to profile [8]");
}

}  // namespace chunktide::command
