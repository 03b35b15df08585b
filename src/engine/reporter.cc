#include "engine/reporter.h"

#include <iostream>

#include "absl/strings/str_format.h"
#include "base/throw.h"
#include "report/runtime_reports.h"

namespace chunktide {
namespace {

void WarnIfFailed(const absl::Status& status) {
  if (status.ok()) return;
  TORCH_WARN("chunktide could not write a report: ", status.message());
}

}  // namespace

Reporter::Reporter(ManagedModel& model) : model_(model) {
  if (!config_.reports.profile.empty()) {
    OrThrow(CreateDirectories(config_.reports.profile));
    StartProfile(model.runtime());
  }
  StartFlopCounting();
}

Reporter::~Reporter() {
  if (weak_model_.lock() != nullptr && step_count_ > 0 && std::uncaught_exceptions() == 0) {
    WarnIfFailed(WriteProfile());
  }
}

void Reporter::OnBackwardBegin(const at::Tensor& loss) {
  if (!config_.reports.tensorboard.empty() && rank_ == 0) losses_.push_back(loss.detach());
  in_backward_ = true;
}

void Reporter::OnStepEnd(const StepReport& report) {
  ++step_count_;
  if (report.skipped && rank_ == 0) {
    const Progress progress = model_.runtime().state().GetProgress();
    EmitWarning(c10::str(
        "step ", report.step, " was skipped because its gradient is not finite",
        config_.precision == Precision::kFp16 ? c10::str(" at loss scale ", report.loss_scale) : "",
        ". Skipped steps: ", progress.steps - progress.updates, " of ", progress.steps));
  }
  if (step_count_ == config_.reports.profile_steps) WarnIfFailed(WriteProfile());
  if (!losses_.empty()) WarnIfFailed(WriteMetrics(report));
  if (flop_counter_) FinishFlopCounting(report);
  PrintReports(report);
  StartFlopCounting();
}

void Reporter::StartFlopCounting() {
  const std::optional<Reports::Flops>& options = config_.reports.flops;
  if (!options || rank_ != 0 || step_count_ + 1 != std::max(options->step, 1)) return;
  for (const ManagedModel::Weight& weight : model_.weights()) {
    flops_table_.AddWeight(weight.name, weight.tensor.numel());
  }
  flop_counter_.emplace([this](const at::RecordFunction& op, double flops) {
    if (in_backward_) return flops_table_.AddBackward(flops);
    std::optional<std::string> weight_name;
    for (const c10::IValue& input : op.inputs()) {
      const auto* storage =
          input.isTensor() ? ManagedStorage::FromTensor(input.toTensor()) : nullptr;
      if (storage == nullptr || storage->model().get() != &model_) continue;
      weight_name = model_.weights()[storage->id()].name;
    }
    flops_table_.AddForward(weight_name, flops);
  });
}

void Reporter::FinishFlopCounting(const StepReport& report) {
  flop_counter_.reset();
  const Reports::Flops options = config_.reports.flops.value_or(Reports::Flops());
  const std::string text = flops_table_.ToString(options, report);
  if (options.file.empty()) {
    std::cout << text << std::flush;
    return;
  }
  if (options.file.has_parent_path()) WarnIfFailed(CreateDirectories(options.file.parent_path()));
  WarnIfFailed(ReplaceFile(options.file, text));
}

void Reporter::PrintReports(const StepReport& report) {
  const Reports& reports = config_.reports;
  const std::vector<ManagedModel::RegionTiming> regions =
      model_.region_timings().withLock([](auto& timings) { return std::exchange(timings, {}); });
  if (rank_ != 0 || report.step % config_.steps_per_print != 0) return;
  std::string text;
  if (reports.wall_clock) {
    absl::StrAppendFormat(
        &text,
        "time (ms) | forward: %.2f | backward: %.2f | step: %.2f | of these, stalled: %.2f\n",
        report.forward_seconds * 1e3, report.backward_seconds * 1e3, report.step_seconds * 1e3,
        report.stall_seconds * 1e3);
  }
  if (reports.recomputation) {
    double seconds = 0;
    Bytes input_bytes;
    for (const ManagedModel::RegionTiming& region : regions) {
      seconds += model_.backend().GetElapsedSeconds(*region.begin, *region.end).value_or(0);
      input_bytes += region.input_bytes;
    }
    absl::StrAppendFormat(&text,
                          "recomputation | regions: %d | time (ms): %.2f | inputs: %s | on the "
                          "host per micro-batch: %s\n",
                          regions.size(), seconds * 1e3, ToString(input_bytes),
                          ToString(Bytes(GetPlanReport(model_.runtime()).offloaded_input_bytes)));
  }
  for (const auto& [purpose, stats] :
       reports.collectives ? model_.runtime().rank_group().TakeCommStats() : CommStatsMap()) {
    absl::StrAppendFormat(&text, "collectives | %s | calls: %d | sent: %s | time (ms): %.2f\n",
                          purpose, stats.call_count, ToString(stats.sent_bytes),
                          stats.seconds * 1e3);
  }
  if (!text.empty()) std::cout << text << std::flush;
}

// Writes TensorBoard scalars with DeepSpeed's tags. The x axis is the sample count.
absl::Status Reporter::WriteMetrics(const StepReport& report) {
  const int64_t sample_count = report.step * config_.GetTrainBatchSize();
  double loss = 0;
  for (const at::Tensor& micro_batch_loss : losses_) {
    loss += micro_batch_loss.item<double>() / static_cast<double>(losses_.size());
  }
  losses_.clear();
  if (!event_file_) {
    CT_ASSIGN_OR_RETURN(auto file, EventFile::Create(config_.reports.tensorboard, sample_count));
    event_file_.emplace(std::move(file));
  }
  return event_file_->AddScalars(sample_count, {{"Train/Samples/train_loss", loss},
                                                {"Train/Samples/lr", report.lr},
                                                {"Train/Samples/loss_scale", report.loss_scale},
                                                {"Train/Samples/grad_norm", report.grad_norm}});
}

absl::Status Reporter::WriteProfile() const {
  if (config_.reports.profile.empty() || !IsProfiling(model_.runtime())) return absl::OkStatus();
  CT_ASSIGN_OR_RETURN(const Profile profile, TakeProfile(model_.runtime()));
  return chunktide::WriteProfile(
      profile, config_.reports.profile / (rank_ == 0 ? "" : c10::str("rank-", rank_)));
}

}  // namespace chunktide
