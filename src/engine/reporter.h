#pragma once

#include <atomic>
#include <optional>

#include "engine/flops.h"
#include "engine/managed_model.h"
#include "report/flops_table.h"
#include "report/tensorboard.h"

namespace chunktide {

// Passes `message` to LibTorch's warning handler: standard error in C++, `warnings` in Python. It
// has no source location, since the cause is in the caller's config or data.
inline void EmitWarning(const std::string& message) {
  c10::warn({c10::UserWarning(), {"Engine", "chunktide", 0}, message, /*verbatim=*/true});
}

// Prints and writes the reports in Config::reports. Only rank 0 prints. A failed write causes a
// warning, and training continues.
class Reporter {
 public:
  // Throws if the profile's directory cannot be created.
  explicit Reporter(ManagedModel& model);
  Reporter(const Reporter&) = delete;
  Reporter& operator=(const Reporter&) = delete;
  // Writes the profile if training ended before Reports::profile_steps.
  ~Reporter();

  void OnBackwardBegin(const at::Tensor& loss);
  void OnBackwardEnd() { in_backward_ = false; }
  void OnStepEnd(const StepReport& report);

 private:
  void StartFlopCounting();
  void FinishFlopCounting(const StepReport& report);
  void PrintReports(const StepReport& report);
  absl::Status WriteMetrics(const StepReport& report);
  absl::Status WriteProfile() const;

  ManagedModel& model_;
  const WeakManagedModel weak_model_{model_.weak_from_this()};
  const Config& config_ = model_.runtime().config();
  const int rank_ = model_.rank_info().rank;
  int64_t step_count_ = 0;  // Since this engine was created.
  std::vector<at::Tensor> losses_;
  std::optional<EventFile> event_file_;
  std::atomic<bool> in_backward_ = false;
  FlopsTable flops_table_;
  std::optional<FlopCounter> flop_counter_;
};

}  // namespace chunktide
