#include "command/train.h"

#include <ATen/Context.h>
#include <c10/core/GradMode.h>

#include <chrono>
#include <format>

#include "base/throw.h"
#include "command/dataset.h"
#include "command/resume_point.h"
#include "command/stop_signals.h"
#include "config/config_analysis.h"
#include "engine/weight_layout.h"

namespace chunktide::command {
namespace {

// The defaults of `chunktide train` without --model. The device budget is half of the model state.
void UseDemoDefaults(TrainOptions& options) {
  WorkloadOptions& workload = options.workload;
  workload.model = "llama-tiny";
  if (!options.data.data.empty() || !workload.config_file.empty()) return;
  options.max_steps = options.max_steps.value_or(600);
  // Explicit flags take precedence.
  const bool has_default_batch_shape =
      !workload.max_seq_length && !workload.overrides.contains("train_micro_batch_size_per_gpu") &&
      workload.overrides.try_emplace("train_batch_size", "4").second;
  workload.overrides.try_emplace("steps_per_print", "20");
  if (has_default_batch_shape) {
    workload.overrides.try_emplace("chunktide.device_budget", "26MiB");
    // On a GPU, the libraries' workspaces alone would exceed that budget.
    workload.overrides.try_emplace("chunktide.use_cuda", "false");
  }
}

std::unique_ptr<models::Model> CreateCheckedModel(const TrainOptions& options,
                                                  const models::ModelDirectory& model_directory,
                                                  Precision precision) {
  if (options.use_pretrain && !model_directory.has_weights()) {
    throw Error("--use_pretrain was given, but " + options.workload.model + " has no weights");
  }
  std::unique_ptr<models::Model> model =
      models::Model::Create(model_directory.config(), ToScalarType(precision));
  const DataOptions& data = options.data;
  model_directory.CheckWeights(
      *model, {data.data, data.labels, data.validation_data, data.validation_labels});
  return model;
}

void WarnAboutUnusedFlags(const TrainOptions& options, const Config& config,
                          const models::Model& model) {
  const DataOptions& data = options.data;
  const bool has_validation = !data.validation_data.empty() || data.validation_fraction > 0;
  const bool loads_checkpoint =
      options.checkpoints.resume || !options.checkpoints.load_directory.empty();
  for (const auto& [is_unused, message] : std::initializer_list<std::pair<bool, const char*>>{
           {options.workload.overrides.contains("fp16.loss_scale") &&
                config.precision != Precision::kFp16,
            "--loss_scale has no effect without fp16"},
           {options.workload.max_predictions && (!model.is_masked_lm() || !data.labels.empty()),
            "--max_pred has no effect with a causal model or with --labels"},
           {options.validation_steps && !has_validation,
            "--val_steps has no effect without --val_data or --val_fraction"},
           {data.validation_samples && !has_validation,
            "--val_samples has no effect without --val_data or --val_fraction"},
           {!data.labels.empty() && !data.validation_data.empty() && data.validation_labels.empty(),
            "--labels has no effect on --val_data, which takes its labels from --val_labels"},
           {options.checkpoints.rewarmup && !loads_checkpoint,
            "--rewarmup has no effect without --load_cp or --resume"},
       }) {
    if (is_unused) PrintWarning(message);
  }
}

class Trainer {
 public:
  explicit Trainer(const TrainOptions& options)
      : options_(options),
        config_(options.workload.ReadConfig(1)),
        model_directory_(options.workload.model),
        model_(CreateCheckedModel(options, model_directory_, config_.precision)),
        dataset_(Dataset::CreateForTraining(options, model_directory_, *model_, batch_size())),
        validation_dataset_(
            Dataset::CreateForValidation(options, model_directory_, *model_, dataset_.length())),
        total_step_count_(options.max_steps.value_or(GetStepsPerEpoch())),
        startup_group_(config_.distribution),
        output_(options, startup_group_),
        identity_(BuildIdentity()),
        resume_point_(options.checkpoints, output_, identity_, *model_),
        engine_(PrepareTensors(), BuildEngineConfig()),
        progress_bar_(total_step_count_, batch_size() * dataset_.length(),
                      config_.steps_per_print) {
    for (const std::string& warning : config_.warnings) PrintWarning(warning);
    WarnAboutUnusedFlags(options, config_, *model_);
    if (const int64_t length = dataset_.truncated_length(); length > 0) {
      PrintWarning(
          std::format("--max_seq_length truncates the last {} tokens of each row", length));
    }
  }

  // Destroys the model first: the engine skips restoring parameters that have no other owner.
  ~Trainer() { model_.reset(); }

  int Run() {
    Initialize();
    InstallStopSignalHandlers();
    const CheckpointOptions& checkpoints = options_.checkpoints;
    // A rollback may delete the checkpoints that it supersedes only if it saves a newer one.
    const bool saves_at_end = checkpoints.save_steps > 0 || checkpoints.resume ||
                              output_.ContainsCheckpoint(resume_point_.checkpoint_path());
    for (int64_t printed_plan_version = 0; step_ < total_step_count_;) {
      StepRecord record = RunStep();
      const bool is_last_step = step_ == total_step_count_;
      if (validation_dataset_ &&
          (is_last_step || step_ % options_.validation_steps.value_or(GetStepsPerEpoch()) == 0)) {
        record.validation_loss = ComputeValidationLoss(*validation_dataset_);
      }
      OpenOutput(step_ - 1);
      output_.AppendMetrics(record, batch_size() * dataset_.length());
      if (const PlanReport plan = engine_.plan();
          std::exchange(printed_plan_version, plan.version) != plan.version) {
        progress_bar_.Print(plan.ToString());
      }
      progress_bar_.ShowStep(record);

      const bool is_save_step = checkpoints.save_steps > 0 && step_ % checkpoints.save_steps == 0;
      if (is_save_step || stop_signal_ != 0 || (is_last_step && saves_at_end)) SaveCheckpoint();
      if (stop_signal_ != 0 && !is_last_step) {
        progress_bar_.Print(
            "Stopped. To resume, run the same command with --resume --output_dir " +
            (options_.job_name.empty() ? output_.path() : output_.path().parent_path()).string() +
            "\n");
        return 128 + stop_signal_;
      }
    }
    OpenOutput(step_);
    if (engine_.rank() == 0) model_directory_.ExportModel(output_.path(), *model_, engine_);
    engine_.Barrier();
    if (!saves_at_end) output_.DeleteSuperseded();
    progress_bar_.Print("Saved the model in " + output_.path().string() + "\n");
    return 0;
  }

 private:
  int world_size() const { return config_.distribution.ranks.value_or(1); }
  int64_t batch_size() const { return config_.GetTrainBatchSize(); }
  int64_t GetStepsPerEpoch() const {
    return std::max<int64_t>(dataset_.samples_per_epoch() / batch_size(), 1);
  }

  // The values that must match for a run to resume from a checkpoint.
  Json::Value BuildIdentity() const {
    Json::Value identity;
    identity["data"] = dataset_.identity();
    identity["model"] = model_directory_.config().json();
    for (const char* key : {"dtype", "torch_dtype", "transformers_version"}) {
      identity["model"].removeMember(key);
    }
    identity["checksums"] = dataset_.checksums();
    // A run whose output directory is its model directory replaces those weights.
    std::error_code ignored_error;
    if (!std::filesystem::equivalent(options_.workload.model, output_.path(), ignored_error)) {
      identity["checksums"]["--model"] = model_directory_.ComputeChecksum(*model_);
    }
    return identity;
  }

  // The values that must match for a restart to reproduce the output that it overwrites.
  Json::Value BuildRunDescription() const {
    Json::Value description = identity_;
    const Json::Value settings = ToJsonValue(config_);
    for (const char* key :
         {"optimizer", "schedule", "gradient_clipping", "precision", "train_batch_size"}) {
      description[key] = settings[key];
    }
    description["steps"] = total_step_count_;
    description["from"] = options_.checkpoints.load_directory.empty()
                              ? options_.workload.model
                              : options_.checkpoints.load_directory;
    return description;
  }

  // The config is read twice: the step count depends on its batch size, and its schedule may depend
  // on the step count.
  Config BuildEngineConfig() const {
    if (!resume_point_.is_resuming()) output_.CheckNoDataLoss(BuildRunDescription());
    Config config = options_.workload.ReadConfig(
        std::max<int64_t>(total_step_count_ - resume_point_.schedule_start(), 0));
    config.warnings.clear();  // The constructor prints them, after every check has passed.
    return config;
  }

  ModelTensors PrepareTensors() const {
    model_directory_.AssignExportDtypes(*model_);
    ModelTensors tensors = model_->GetTensors();
    for (const auto& [name, tensor] : tensors.weights) {
      tensor.requires_grad_(!resume_point_.IsFrozen(name));
    }
    return tensors;
  }

  void Initialize() {
    at::manual_seed(options_.data.seed);
    if (!resume_point_.has_checkpoint()) model_directory_.LoadWeights(*model_, engine_);
    // All ranks initialize the same weights, then use distinct seeds for dropout.
    if (engine_.rank() > 0) at::manual_seed(options_.data.seed + engine_.rank());
    if (resume_point_.has_checkpoint()) {
      position_ = resume_point_.LoadCheckpoint(engine_, batch_size());
      ReconcileLearningRate();
    }
    step_ = engine_.progress().steps;
    const std::string weights = model_directory_.has_weights() ? "its weights" : "random weights";
    progress_bar_.Print(c10::str(
        "Training ", options_.workload.model, " from ",
        resume_point_.has_checkpoint() ? resume_point_.checkpoint_path().string() : weights, ": ",
        std::max<int64_t>(total_step_count_ - step_, 0), " steps of ", batch_size(), " x ",
        dataset_.length(), " tokens, into ", output_.path().string(), "\n"));
    if (step_ >= total_step_count_ && step_ > 0 && !resume_point_.is_resuming()) {
      throw Error(c10::str(
          "the checkpoint is already at step ", step_,
          ". Raise --max_steps, which includes the checkpoint's steps, or add --finetune"));
    }
  }

  // A checkpoint restores the hyperparameters that a Python or C++ program had changed.
  void ReconcileLearningRate() {
    // Setting the progress applies the schedule, which sets the lr of the next update.
    if (config_.schedule) return engine_.SetProgress(engine_.progress());
    double& lr = engine_.group().lr;
    if (options_.workload.overrides.contains("optimizer.params.lr")) lr = config_.optimizer.lr;
    if (lr == config_.optimizer.lr) return;
    PrintWarning(
        std::format("the lr stays at {}, as set by the program that saved {}. To change it, pass "
                    "--lr or configure a scheduler",
                    lr, resume_point_.checkpoint_path().string()));
  }

  void OpenOutput(int64_t step) {
    if (engine_.rank() == 0 && !output_.is_open()) {
      output_.Open(BuildRunDescription(), resume_point_.is_resuming(),
                   resume_point_.checkpoint_path(), step);
    }
  }

  // Micro-batches are assigned to ranks round-robin, so the global batch is independent of the
  // world size.
  StepRecord RunStep() {
    const auto start_time = std::chrono::steady_clock::now();
    std::vector<models::Batch> batches;
    double target_count = 0;
    for (int micro_batch = 0; micro_batch < config_.gradient_accumulation_steps; ++micro_batch) {
      batches.push_back(dataset_.ReadBatch(
          position_ + (micro_batch * world_size() + engine_.rank()) * config_.micro_batch_size,
          config_.micro_batch_size));
      target_count += batches.back().divisor;
    }
    target_count = std::max(engine_.Sum({target_count})[0], 1.0);

    // The engine averages over micro-batches and ranks, so this divisor weights targets equally.
    const double micro_batch_count = config_.gradient_accumulation_steps * world_size();
    StepRecord record;
    std::vector<at::Tensor> losses;
    for (models::Batch& batch : batches) {
      batch.divisor = target_count / micro_batch_count;
      const at::Tensor loss =
          model_->ComputeLoss(ToDevice(batch, engine_.device()), /*training=*/true);
      engine_.Backward(loss);
      losses.push_back(loss.detach());
      record.report = engine_.Step();
    }
    for (const at::Tensor& loss : losses) record.loss += loss.item<double>() / micro_batch_count;

    std::vector<double> sums = GetStopSignalFlags();
    sums.push_back(record.loss);
    sums = engine_.Sum(sums);
    record.loss = sums.back();
    stop_signal_ = SelectStopSignal(sums);
    position_ += batch_size();
    step_ = record.report.step;
    record.seconds =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start_time).count();
    return record;
  }

  double ComputeValidationLoss(Dataset& dataset) {
    const c10::NoGradGuard no_grad;
    std::vector<double> sums = {0, 0};
    const int64_t size = config_.micro_batch_size;
    for (int64_t first_index = engine_.rank() * size; first_index < dataset.samples_per_epoch();
         first_index += world_size() * size) {
      models::Batch batch =
          dataset.ReadBatch(first_index, std::min(size, dataset.samples_per_epoch() - first_index));
      sums[1] += std::exchange(batch.divisor, 1);
      sums[0] +=
          model_->ComputeLoss(ToDevice(batch, engine_.device()), /*training=*/false).item<double>();
    }
    sums = engine_.Sum(sums);
    return sums[0] / sums[1];
  }

  void SaveCheckpoint() {
    output_.SyncMetrics();
    CallerState state = engine_.rank() == 0 ? model_directory_.ReadModelFiles() : CallerState();
    state.merge(ResumePoint::SerializeTrainerState(position_, identity_));
    const std::string name = std::format("step-{}", step_);
    // Superseded checkpoints are about to be deleted, so they must not displace others.
    const int max_count = options_.checkpoints.max_checkpoint_count;
    const std::filesystem::path path =
        engine_.Save(output_.checkpoint_directory(),
                     {.name = name,
                      .keep = max_count == 0 ? 0 : max_count + output_.CountSuperseded(name),
                      .state = std::move(state)});
    output_.DeleteSuperseded(name);
    progress_bar_.Print("Saved " + path.string() + "\n");
  }

  const TrainOptions& options_;
  const Config config_;
  const models::ModelDirectory model_directory_;
  std::unique_ptr<models::Model> model_;
  Dataset dataset_;
  std::optional<Dataset> validation_dataset_;
  const int64_t total_step_count_;
  StartupGroup startup_group_;
  OutputDirectory output_;
  const Json::Value identity_;
  ResumePoint resume_point_;
  Engine engine_;
  ProgressBar progress_bar_;
  int64_t step_ = 0;
  int64_t position_ = 0;  // In samples.
  int stop_signal_ = 0;   // Received by any rank, or 0.
};

}  // namespace

int RunTrainCommand(TrainOptions options) {
  if (options.workload.model.empty()) UseDemoDefaults(options);
  return Trainer(options).Run();
}

}  // namespace chunktide::command
