#include "command/console.h"

#include <unistd.h>

#include <cmath>
#include <iostream>

#include "absl/strings/str_format.h"
#include "base/launcher_environment.h"

namespace chunktide::command {
namespace {

constexpr int kBarWidth = 20;

bool IsRankZero() {
  static const bool kIsRankZero =
      LauncherEnvironment::Read().value_or(LauncherEnvironment()).rank == 0;
  return kIsRankZero;
}

}  // namespace

void PrintWarning(const std::string& message) {
  if (IsRankZero()) std::cerr << "chunktide: warning: " << message << '\n';
}

ProgressBar::ProgressBar(int64_t total_step_count, int64_t tokens_per_step, int print_interval)
    : total_step_count_(total_step_count),
      tokens_per_step_(tokens_per_step),
      print_interval_(print_interval),
      is_terminal_(isatty(STDOUT_FILENO) != 0) {}

void ProgressBar::Print(const std::string& text) const {
  if (IsRankZero()) std::cout << (is_terminal_ ? "\x1b[K" : "") << text << std::flush;
}

void ProgressBar::ShowStep(const StepRecord& record) {
  const StepReport& report = record.report;
  // The first two steps include tracing, planning and pinning, so the average excludes them.
  smoothed_seconds_ =
      std::lerp(smoothed_seconds_, record.seconds, ++shown_step_count_ <= 3 ? 1 : 0.1);
  const auto remaining_seconds = static_cast<int64_t>(
      smoothed_seconds_ * static_cast<double>(total_step_count_ - report.step));
  const std::string throughput = absl::StrFormat(
      "%.0f tokens/s  %d:%02d:%02d left", static_cast<double>(tokens_per_step_) / smoothed_seconds_,
      remaining_seconds / 3600, remaining_seconds / 60 % 60, remaining_seconds % 60);

  if (report.skipped || record.validation_loss || shown_step_count_ == 1 ||
      report.step == total_step_count_ || report.step % print_interval_ == 0) {
    Print(absl::StrFormat(
        "step %d/%d  loss %.4f%s  %s  lr %.3g  %s\n", report.step, total_step_count_, record.loss,
        record.validation_loss ? absl::StrFormat("  val_loss %.4f", *record.validation_loss) : "",
        report.skipped ? "skipped: the gradient is not finite"
                       : absl::StrFormat("norm %.3f", report.grad_norm),
        report.lr, throughput));
  }
  if (!is_terminal_) return;
  // The carriage return makes the next output overwrite the bar.
  Print(absl::StrFormat("[%-*s] %d/%d  %s\r", kBarWidth,
                        std::string(kBarWidth * report.step / total_step_count_, '#'), report.step,
                        total_step_count_, throughput));
}

}  // namespace chunktide::command
