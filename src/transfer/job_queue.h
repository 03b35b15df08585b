#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "backend/backend.h"
#include "base/ids.h"
#include "base/mutex.h"
#include "base/status.h"

namespace chunktide {

// When a job's result is needed, in trace events since the engine was created.
using Deadline = int64_t;
inline constexpr Deadline kImmediately = 0;

// Describes a job, for profiles and for a simulated machine.
struct JobInfo {
  Bytes bytes;  // Copied or sent, or read and written by its kernels.
  std::optional<BufferId> buffer;
  bool is_master_phase = false;  // Of a two-phase update.
};

struct FinishedJob {
  QueueId queue = QueueId::kCpu;
  JobInfo info;
  double start_time = 0;
  double end_time = 0;
};

using JobFunction = std::move_only_function<absl::Status()>;

struct Job {
  QueueId queue = QueueId::kCpu;
  Deadline deadline = 0;
  JobInfo info;
  JobFunction function;  // Empty for a join, and for a job that has run.
  std::shared_ptr<const Event> compute_event;
  std::atomic<bool> is_done = false;

  // Guarded by the JobQueue's mutex.
  int64_t sequence_number = 0;
  int dependency_count = 0;
  std::vector<std::shared_ptr<Job>> dependents;
};

// A default-constructed handle is done.
class JobHandle {
 public:
  bool is_done() const { return job_ == nullptr || job_->is_done; }

 private:
  friend class JobQueue;
  std::shared_ptr<Job> job_;
};
using JobHandles = absl::Span<const JobHandle>;

// Tracks the dependencies of all work that runs concurrently with the model. Each work queue runs
// its ready job with the earliest deadline, so only dependencies order jobs. Jobs make no decisions
// and take no lock of their submitter's.
//
// The first failure is fatal: later jobs are skipped, and every wait returns it. Thread-safe.
class JobQueue {
 public:
  // Returns a queue with one thread for each QueueId, or one that only times its jobs if `backend`
  // is simulated. Destroying it waits for every job.
  static std::unique_ptr<JobQueue> Create(Backend& backend);
  virtual ~JobQueue() = default;

  // `function` starts after `dependencies`. Except on kCpu, it also follows the work that is now in
  // the compute stream, and the job is done when its stream is idle. Blocks if the queue is full.
  JobHandle Submit(QueueId queue, Deadline deadline, JobHandles dependencies, JobFunction function,
                   JobInfo info = {});
  // Submits `operations` on host memory to the CPU's queue.
  JobHandle SubmitToCpu(Deadline deadline, JobHandles dependencies,
                        std::vector<StreamOperation> operations, JobInfo info);
  // The result is done when all of `jobs` are.
  JobHandle Join(JobHandles jobs);
  // Runs `function` on the calling thread, after `dependencies`. Its failure is fatal too.
  absl::Status RunInline(JobHandles dependencies, absl::FunctionRef<absl::Status()> function);
  // RunInline for one operation in the compute stream. CopyAndWait also synchronizes that stream.
  absl::Status LaunchInline(JobHandles dependencies, const StreamOperation& operation) {
    return RunInline(dependencies, [&] { return backend_.Launch(Stream::kCompute, operation); });
  }
  absl::Status CopyAndWait(JobHandles dependencies, const CopyArgs& args) {
    CT_RETURN_IF_ERROR(LaunchInline(dependencies, args));
    return RunInline({}, [&] { return backend_.Synchronize(Stream::kCompute); });
  }

  absl::Status Wait(JobHandles jobs);
  absl::Status Drain();
  absl::Status GetStatus() const;

  // The time that callers have spent in Wait.
  double wait_seconds() const { return wait_seconds_; }
  void StartLog() { is_logging_ = true; }
  std::vector<FinishedJob> StopLog();

 protected:
  using JobPtr = std::shared_ptr<Job>;

  explicit JobQueue(Backend& backend) : backend_(backend) {}

  // Receives a job whose dependencies are done, and later calls Complete for it.
  virtual void Dispatch(JobPtr job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) = 0;
  // Returns when some job may have completed.
  virtual void WaitForProgress() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) = 0;

  // Runs the function of `job`, and returns the time at which it started.
  double Execute(Job& job) ABSL_LOCKS_EXCLUDED(mutex_);
  void Complete(JobPtr job, double start_time) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable Mutex mutex_;

 private:
  static constexpr int kMaxPendingJobCount = 1 << 16;

  JobHandle Enqueue(JobPtr job, JobHandles dependencies);
  void MarkReady(JobPtr job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RecordFailure(const absl::Status& status);

  Backend& backend_;
  int64_t submitted_count_ ABSL_GUARDED_BY(mutex_) = 0;
  int pending_count_ ABSL_GUARDED_BY(mutex_) = 0;
  std::string failure_message_ ABSL_GUARDED_BY(mutex_);
  std::vector<FinishedJob> log_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> has_failed_ = false;
  std::atomic<double> wait_seconds_ = 0;
  std::atomic<bool> is_logging_ = false;
};

}  // namespace chunktide
