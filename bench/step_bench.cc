// Compares a complete training step with its floor: the same model's forward and backward, with
// every weight on the device and no optimizer.

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/randint.h>

#include <CLI/CLI.hpp>
#include <iostream>

#include "absl/strings/str_format.h"
#include "engine/weight_layout.h"
#include "models/model_directory.h"
#include "timing.h"

namespace chunktide::bench {
namespace {

constexpr int kWarmupStepCount = 3;

struct Workload {
  std::string model = "llama-7b";
  int64_t batch_size = 4;
  int64_t length = 2048;
  int step_count = 5;
  std::string json =
      R"({"bf16": {"enabled": true}, "optimizer": {"params": {"lr": 1e-5, "betas": [0.9, 0.95], "weight_decay": 0.1}}})";
  Config::Values overrides;
};

// Each timed step includes the deferred update of the step before.
template <typename Step>
double MeasureStepSeconds(const Workload& workload, Step step) {
  for (int i = 0; i < kWarmupStepCount; ++i) step();
  std::vector<double> times(workload.step_count);
  for (double& seconds : times) seconds = MeasureSeconds(step);
  return ComputeMedian(times);
}

double MeasureFloorSeconds(const Workload& workload, const models::Model& model,
                           const at::Tensor& tokens) {
  for (const models::Model::Weight& weight : model.weights()) {
    weight.tensor.set_data(
        at::empty(weight.tensor.sizes(), weight.tensor.options().device(tokens.device())));
  }
  model.InitializeWeights();
  return MeasureStepSeconds(workload, [&] {
    const at::Tensor loss = model.ComputeLoss(models::Batch::MakeCausal(tokens), /*training=*/true);
    loss.backward();
    for (const models::Model::Weight& weight : model.weights()) {
      weight.tensor.mutable_grad().reset();
    }
    loss.item();
  });
}

std::unique_ptr<models::Model> CreateModel(const Workload& workload, const Config& config) {
  return models::Model::Create(
      models::ModelDirectory(workload.model, /*read_weights=*/false).config(),
      ToScalarType(config.precision));
}

// Leaves `tokens` on the engine's device.
double MeasureTrainingSeconds(const Workload& workload, const Config& config, at::Tensor& tokens) {
  std::unique_ptr<models::Model> model = CreateModel(workload, config);
  std::unique_ptr<Engine> engine;
  const double startup_seconds = MeasureSeconds([&] {
    engine = std::make_unique<Engine>(model->GetTensors(), config);
    model->InitializeWeights();
    engine->Synchronize();
  });
  tokens = tokens.to(engine->device());
  StepReport report;
  const double seconds = MeasureStepSeconds(workload, [&] {
    for (int micro_batch = 0; micro_batch < config.gradient_accumulation_steps; ++micro_batch) {
      engine->Backward(model->ComputeLoss(models::Batch::MakeCausal(tokens), /*training=*/true));
      report = engine->Step();
    }
  });
  const PlanReport plan = engine->plan();
  absl::PrintF("%sstart-up %.2f s, step %.4f s (predicted %+.1f%%), h2d %s, d2h %s\n\n",
               plan.ToString(), startup_seconds, seconds,
               100 * (plan.predicted_step_seconds / seconds - 1),
               ToString(Bytes(report.bytes_to_device)), ToString(Bytes(report.bytes_to_host)));
  model.reset();  // The engine skips restoring parameters that have no other owner.
  return seconds;
}

void RunBenchmark(const Workload& workload) {
  Config config = Config::FromJson(workload.json, workload.overrides);
  const std::unique_ptr<models::Model> baseline_model = CreateModel(workload, config);
  at::Tensor tokens = at::randint(baseline_model->vocabulary_size(),
                                  {workload.batch_size, workload.length}, at::kLong);
  config.keep_regions = false;
  const double recomputing = MeasureTrainingSeconds(workload, config, tokens);
  config.keep_regions = true;
  const double retaining = MeasureTrainingSeconds(workload, config, tokens);
  const double floor =
      MeasureFloorSeconds(workload, *baseline_model, tokens) * config.gradient_accumulation_steps;
  absl::PrintF(
      "floor %.4f s\nstep / floor, with every layer recomputed: %.3f\n"
      "step / floor, with retained activations: %.3f\n",
      floor, recomputing / floor, retaining / floor);
}

}  // namespace
}  // namespace chunktide::bench

int main(int argc, char** argv) try {
  chunktide::bench::Workload workload;
  CLI::App app("Times a training step against forward and backward alone");
  app.option_defaults()->always_capture_default();
  app.add_option("--model", workload.model,
                 "A preset or a Hugging Face model directory, whose weights are not read");
  app.add_option("--batch", workload.batch_size)->check(CLI::PositiveNumber);
  app.add_option("--length", workload.length)->check(CLI::PositiveNumber);
  app.add_option("--steps", workload.step_count)->check(CLI::PositiveNumber);
  app.add_option("--config", workload.json, "A config, as JSON text");
  for (const std::string key : {"device_budget", "host_budget"}) {
    app.add_option_function<std::string>("--" + key, [&workload, key](const std::string& size) {
      workload.overrides["chunktide." + key] = size;
    });
  }
  CLI11_PARSE(app, argc, argv);
  chunktide::bench::RunBenchmark(workload);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
