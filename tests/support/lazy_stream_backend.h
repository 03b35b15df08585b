#pragma once

#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "backend/backend.h"

namespace chunktide {

// A worst-case GPU. The compute stream runs nothing until something waits for it, and freed device
// memory is reused at once, so a missing event produces wrong bytes.
class LazyStreamBackend final : public Backend {
 public:
  explicit LazyStreamBackend(const Options& options)
      : Backend(options, [this](Bytes size) { return Allocate(size); }) {}

  // For the model's own kernels and activations.
  void Launch(std::function<void()> kernel);
  Allocation Allocate(Bytes size);
  // Counted independently of the budget.
  Bytes allocated() const { return allocated_; }

  std::string name() const override { return "a lazy-stream device"; }
  absl::Status Launch(Stream stream, const StreamOperation& operation) override;
  absl::StatusOr<std::shared_ptr<const Event>> RecordEvent() override;
  absl::Status WaitForEvent(Stream stream, const Event& event) override;
  absl::Status Synchronize(Stream stream) override;
  absl::StatusOr<double> GetElapsedSeconds(const Event& /*start*/, const Event& /*end*/) override {
    return 1e-5;
  }

 private:
  void RunUntil(int64_t position);

  Mutex mutex_;
  std::deque<std::function<void()>> queue_ ABSL_GUARDED_BY(mutex_);
  int64_t finished_ ABSL_GUARDED_BY(mutex_) = 0;

  // Only the calling thread allocates.
  std::vector<Allocation> blocks_;
  std::map<Bytes, std::vector<std::byte*>> free_;
  Bytes allocated_;
};

}  // namespace chunktide
