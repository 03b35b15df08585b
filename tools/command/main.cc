#include <c10/util/Exception.h>

#include <csignal>
#include <iostream>

#include "absl/strings/str_join.h"
#include "chunktide/checkpoint.h"
#include "chunktide/eviction.h"
#include "command/check_config.h"
#include "command/flags.h"
#include "command/output_directory.h"
#include "command/plan.h"
#include "command/simulate.h"
#include "command/train.h"

namespace chunktide::command {
namespace {

void AddTrainCommand(CLI::App& app, int& exit_status) {
  CLI::App& train =
      *app.add_subcommand("train", "Train a language model. Without flags, runs a small demo");
  const auto options = std::make_shared<TrainOptions>();
  AddTrainFlags(train, *options);
  train.callback([options, &exit_status] { exit_status = RunTrainCommand(*options); });
}

void AddExportCommand(CLI::App& app) {
  CLI::App& command =
      *app.add_subcommand("export", "Export a checkpoint as a Hugging Face model directory");
  const auto options = std::make_shared<ExportOptions>();
  const CLI::Option* checkpoint =
      command
          .add_option("CHECKPOINT", "A checkpoint, or a directory whose newest checkpoint is used")
          ->required();
  const CLI::Option* output_directory = command.add_option("OUT", "Output directory")->required();
  static const std::map<std::string, Precision> kDtypes = {
      {"bf16", Precision::kBf16}, {"fp16", Precision::kFp16}, {"fp32", Precision::kFp32}};
  command
      .add_option_function<std::string>(
          "--dtype", [options](const std::string& name) { options->precision = kDtypes.at(name); },
          "Dtype of the exported weights [each weight's original dtype]")
      ->check(CLI::IsMember(kDtypes));
  command.add_flag("--trainable_only", options->trainable_only, "Omit frozen weights and buffers");
  command.add_flag("--overwrite_output_dir", options->overwrite,
                   "Overwrite an existing model in OUT");
  command.callback([=] {
    Export(FindCheckpointDirectory(checkpoint->as<std::string>()),
           output_directory->as<std::string>(), *options);
  });
}

void AddPlanCommand(CLI::App& app, int& exit_status) {
  CLI::App& plan = *app.add_subcommand(
      "plan", "Predict a training run's memory use and step time with a dry run");
  const auto options = std::make_shared<PlanOptions>();
  plan.add_option("--machine", options->machine,
                  "this, h100, or a machine description file [this]");
  plan.add_option("--profile", options->profile_directory,
                  "Directory for trace.json and report.html of the simulated run");
  plan.add_flag("--json", options->json, "Print JSON");
  AddWorkloadFlags(plan, options->workload);
  AddOverrideFlag(plan, options->workload.overrides, "--ranks", "chunktide.ranks",
                  "World size. --machine describes each rank");
  plan.get_option("--model")->required();
  plan.callback([options, &exit_status] { exit_status = RunPlanCommand(*options) ? 0 : 1; });
}

void AddSimulateCommand(CLI::App& app) {
  CLI::App& simulate = *app.add_subcommand(
      "simulate", "Replay a trace under other policies, budgets and chunk sizes");
  const auto options = std::make_shared<SweepOptions>();
  const auto add_list_option = [&](const std::string& flag, auto& values, const std::string& help) {
    return simulate.add_option(flag, values, help + ". A comma-separated list runs a sweep")
        ->delimiter(',')
        ->take_all()
        ->allow_extra_args(false);
  };
  simulate.add_option("TRACE", options->trace, "A profile's trace.json, or its directory")
      ->required();
  add_list_option("--policy", options->policies, "all, " + absl::StrJoin(EvictionPolicies(), ", "));
  add_list_option("--device_budget", options->device_budgets,
                  "Device memory limit, such as 512MiB");
  add_list_option("--chunk_size", options->chunk_sizes, "Chunk size in elements")
      ->check(CLI::PositiveNumber);
  simulate.add_option("--host_budget", options->host_budget, "Host memory limit, such as 8GiB");
  simulate.add_option("--plot", options->plot, "Output SVG file for a plot of the sweep");
  simulate.add_flag("--json", options->json, "Print the rows as JSON");
  simulate.callback([options] { RunSimulateCommand(*options); });
}

void AddCheckConfigCommand(CLI::App& app) {
  CLI::App& check = *app.add_subcommand(
      "check-config", "Print the status of each config key and the resolved settings");
  const auto overrides = std::make_shared<Config::Values>();
  const CLI::Option* file =
      check.add_option("FILE", "A DeepSpeed or PatrickStar config")->required();
  const CLI::Option* json = check.add_flag("--json")->description("Print JSON");
  AddOverrideFlag(check, *overrides, "--ranks", "chunktide.ranks",
                  "World size for resolving batch sizes");
  check.callback([=] { CheckConfig(file->as<std::string>(), *overrides, json->count() > 0); });
}

int ReportError(const std::string& message) {
  std::cerr << "chunktide: error: " + message + '\n';
  return 1;
}

int RunCli(int argc, char** argv) try {
  // Exceeding RLIMIT_FSIZE then fails the write, as a full disk does.
  std::signal(SIGXFSZ, SIG_IGN);
  CLI::App app("Trains models that are too large for the GPU", "chunktide");
  app.set_version_flag("--version", CHUNKTIDE_VERSION);
  app.option_defaults()->take_last();
  app.require_subcommand(1);
  int exit_status = 0;
  AddTrainCommand(app, exit_status);
  AddExportCommand(app);
  AddPlanCommand(app, exit_status);
  AddSimulateCommand(app);
  AddCheckConfigCommand(app);
  CLI11_PARSE(app, argc, argv);
  return exit_status;
} catch (const c10::Error& error) {
  return ReportError(error.what_without_backtrace());
} catch (const std::exception& error) {
  return ReportError(error.what());
}

}  // namespace
}  // namespace chunktide::command

int main(int argc, char** argv) { return chunktide::command::RunCli(argc, argv); }
