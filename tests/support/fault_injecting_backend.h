#pragma once

#include <chrono>
#include <memory>
#include <random>

#include "backend/backend.h"

namespace chunktide {

// Draws delays and failures from a seed. By default it injects nothing. Thread-safe.
class FaultInjector {
 public:
  struct Options {
    uint64_t seed = 0;
    std::chrono::microseconds max_delay{0};  // Before each job.
    double allocation_failure_rate = 0;
    double job_failure_rate = 0;
    bool poison = false;  // Fills new and freed memory with NaN.
    bool report_pinning_failure = false;
  };

  void SetOptions(const Options& options);
  Options options() const;

  absl::Status InjectAllocationFault();
  absl::Status InjectJobFault();

 private:
  double DrawUniform() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable Mutex mutex_;
  Options options_ ABSL_GUARDED_BY(mutex_);
  std::minstd_rand random_ ABSL_GUARDED_BY(mutex_);
};

// Decorates `inner`, which must outlive it, with the faults of an injector.
class FaultInjectingBackend final : public Backend {
 public:
  FaultInjectingBackend(Backend& inner, std::shared_ptr<FaultInjector> faults);

  std::string name() const override { return inner_.name(); }
  bool shares_cores() const override { return inner_.shares_cores(); }
  bool pinning_failed() const override {
    return inner_.pinning_failed() || faults_->options().report_pinning_failure;
  }
  absl::Status Launch(Stream stream, const StreamOperation& operation) override {
    return inner_.Launch(stream, operation);
  }
  absl::Status RunJob(QueueId queue, const Event* event,
                      absl::FunctionRef<absl::Status()> job) override;
  absl::StatusOr<std::shared_ptr<const Event>> RecordEvent() override {
    return inner_.RecordEvent();
  }
  absl::Status WaitForEvent(Stream stream, const Event& event) override {
    return inner_.WaitForEvent(stream, event);
  }
  absl::Status Synchronize(Stream stream) override { return inner_.Synchronize(stream); }
  absl::StatusOr<double> GetElapsedSeconds(const Event& start, const Event& end) override {
    return inner_.GetElapsedSeconds(start, end);
  }

 private:
  Backend& inner_;
  const std::shared_ptr<FaultInjector> faults_;
};

}  // namespace chunktide
