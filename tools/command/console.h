#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "chunktide/report.h"

namespace chunktide::command {

// Writes to standard error, on rank 0 only.
void PrintWarning(const std::string& message);

struct StepRecord {
  StepReport report;
  double loss = 0;
  double seconds = 0;
  std::optional<double> validation_loss;
};

// Prints a line every `print_interval` steps, and for each skipped or validated step. On a
// terminal, a progress bar below those lines shows every step. Only rank 0 prints.
class ProgressBar {
 public:
  ProgressBar(int64_t total_step_count, int64_t tokens_per_step, int print_interval);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { Print(""); }

  void ShowStep(const StepRecord& record);
  // `text` must consist of complete lines.
  void Print(const std::string& text) const;

 private:
  const int64_t total_step_count_;
  const int64_t tokens_per_step_;
  const int print_interval_;
  const bool is_terminal_;
  int64_t shown_step_count_ = 0;
  double smoothed_seconds_ = 0;
};

}  // namespace chunktide::command
