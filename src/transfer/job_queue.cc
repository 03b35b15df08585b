#include "transfer/job_queue.h"

#include <exception>

namespace chunktide {

JobHandle JobQueue::Submit(QueueId queue, Deadline deadline, JobHandles dependencies,
                           JobFunction function, JobInfo info) {
  auto job = std::make_shared<Job>(queue, deadline, info, std::move(function));
  if (queue != QueueId::kCpu) {
    auto event = backend_.RecordEvent();
    RecordFailure(event.status());
    job->compute_event = std::move(event).value_or(nullptr);
  }
  return Enqueue(std::move(job), dependencies);
}

JobHandle JobQueue::SubmitToCpu(Deadline deadline, JobHandles dependencies,
                                std::vector<StreamOperation> operations, JobInfo info) {
  auto run_all = [&executor = backend_.thread_pool(), operations = std::move(operations)] {
    for (const StreamOperation& operation : operations) RunOnCpu(executor, operation);
    return absl::OkStatus();
  };
  return Submit(QueueId::kCpu, deadline, dependencies, std::move(run_all), info);
}

JobHandle JobQueue::Join(JobHandles jobs) {
  const JobHandle* pending = nullptr;
  for (const JobHandle& job : jobs) {
    if (job.is_done()) continue;
    if (pending != nullptr && pending->job_ != job.job_) {
      return Enqueue(std::make_shared<Job>(), jobs);
    }
    pending = &job;
  }
  return pending == nullptr ? JobHandle() : *pending;
}

JobHandle JobQueue::Enqueue(JobPtr job, JobHandles dependencies) {
  const MutexLock lock(mutex_);
  while (pending_count_ >= kMaxPendingJobCount) WaitForProgress();
  ++pending_count_;
  job->sequence_number = submitted_count_++;
  for (const JobHandle& dependency : dependencies) {
    if (dependency.is_done()) continue;
    ++job->dependency_count;
    dependency.job_->dependents.push_back(job);
  }
  JobHandle handle;
  handle.job_ = job;
  if (job->dependency_count == 0) MarkReady(std::move(job));
  return handle;
}

// A job without a function is done at once, which may make its dependents ready.
void JobQueue::MarkReady(JobPtr job) {
  std::vector<JobPtr> ready_jobs = {std::move(job)};
  while (!ready_jobs.empty()) {
    JobPtr next = std::move(ready_jobs.back());
    ready_jobs.pop_back();
    if (next->function) {
      Dispatch(std::move(next));
      continue;
    }
    next->is_done = true;
    --pending_count_;
    for (JobPtr& dependent : std::exchange(next->dependents, {})) {
      if (--dependent->dependency_count == 0) ready_jobs.push_back(std::move(dependent));
    }
  }
}

double JobQueue::Execute(Job& job) {
  double start_time = backend_.GetTime();
  const auto run = [&] {
    if (is_logging_ && job.queue != QueueId::kCpu) {
      // Excludes the wait for the compute stream from the logged time.
      CT_RETURN_IF_ERROR(backend_.Synchronize(static_cast<Stream>(job.queue)));
      start_time = backend_.GetTime();
    }
    return job.function();
  };
  try {
    if (!has_failed_) RecordFailure(backend_.RunJob(job.queue, job.compute_event.get(), run));
  } catch (const std::exception& error) {
    RecordFailure(absl::InternalError(error.what()));
  }
  job.function = nullptr;
  job.compute_event = nullptr;
  return start_time;
}

void JobQueue::Complete(JobPtr job, double start_time) {
  if (is_logging_) log_.push_back({job->queue, job->info, start_time, backend_.GetTime()});
  job->function = nullptr;
  MarkReady(std::move(job));
}

std::vector<FinishedJob> JobQueue::StopLog() {
  is_logging_ = false;
  const MutexLock lock(mutex_);
  return std::exchange(log_, {});
}

void JobQueue::RecordFailure(const absl::Status& status) {
  if (status.ok()) return;
  const MutexLock lock(mutex_);
  if (!has_failed_) failure_message_ = std::string(status.message());
  has_failed_ = true;
}

absl::Status JobQueue::RunInline(JobHandles dependencies,
                                 absl::FunctionRef<absl::Status()> function) {
  CT_RETURN_IF_ERROR(Wait(dependencies));
  RecordFailure(function());
  return GetStatus();
}

absl::Status JobQueue::Wait(JobHandles jobs) {
  for (const JobHandle& job : jobs) {
    if (job.is_done()) continue;
    const std::unique_ptr<ProfilerRange> range = backend_.Annotate("stall");
    const double start_time = backend_.GetTime();
    const MutexLock lock(mutex_);
    while (!job.is_done()) WaitForProgress();
    wait_seconds_ += backend_.GetTime() - start_time;
  }
  return GetStatus();
}

absl::Status JobQueue::Drain() {
  {
    const MutexLock lock(mutex_);
    while (pending_count_ > 0) WaitForProgress();
  }
  return GetStatus();
}

absl::Status JobQueue::GetStatus() const {
  if (!has_failed_) return absl::OkStatus();
  const MutexLock lock(mutex_);
  return MakeError(
      ErrorKind::kFatal,
      "the engine is no longer usable, because a copy or an update failed: " + failure_message_);
}

}  // namespace chunktide
