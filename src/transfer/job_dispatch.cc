// The two implementations of JobQueue.

#include <condition_variable>
#include <map>
#include <queue>
#include <thread>
#include <tuple>

#include "backend/job_simulator.h"
#include "base/log.h"
#include "transfer/job_queue.h"

namespace chunktide {
namespace {

class ThreadedJobQueue final : public JobQueue {
 public:
  explicit ThreadedJobQueue(Backend& backend) : JobQueue(backend) {
    for (Worker& worker : workers_) worker.thread = std::jthread([&] { RunWorker(worker); });
  }
  ~ThreadedJobQueue() override {
    LogIfError(Drain(), "draining the job queue");
    const MutexLock lock(mutex_);
    is_stopping_ = true;
    for (Worker& worker : workers_) worker.job_ready.notify_one();
  }

 protected:
  void Dispatch(JobPtr job) override {
    Worker& worker = workers_[job->queue];
    worker.ready_jobs.push(std::move(job));
    worker.job_ready.notify_one();
  }
  void WaitForProgress() override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { mutex_.Wait(job_done_); }

 private:
  using IsLater = decltype([](const JobPtr& a, const JobPtr& b) {
    return std::tie(a->deadline, a->sequence_number) > std::tie(b->deadline, b->sequence_number);
  });
  struct Worker {
    std::priority_queue<JobPtr, std::vector<JobPtr>, IsLater> ready_jobs;  // Guarded by `mutex_`.
    std::condition_variable job_ready;
    std::jthread thread;
  };

  void RunWorker(Worker& worker) {
    const MutexLock lock(mutex_);
    while (!is_stopping_) {
      if (worker.ready_jobs.empty()) {
        mutex_.Wait(worker.job_ready);
        continue;
      }
      JobPtr job = worker.ready_jobs.top();
      worker.ready_jobs.pop();
      mutex_.Unlock();
      const double start_time = Execute(*job);
      mutex_.Lock();
      Complete(std::move(job), start_time);
      job_done_.notify_all();
    }
  }

  bool is_stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::condition_variable job_done_;
  EnumArray<QueueId, Worker, kQueueCount> workers_;  // Last, so that the threads are joined first.
};

// Advances the simulator's clock by each job's duration, and never calls its function.
class SimulatedJobQueue final : public JobQueue {
 public:
  explicit SimulatedJobQueue(Backend& backend)
      : JobQueue(backend), simulator_(*backend.simulator()) {
    simulator_.SetObserver([this](JobSimulator::JobId id, double start_time) {
      const MutexLock lock(mutex_);
      Complete(std::move(jobs_.extract(id).mapped()), start_time);
    });
  }
  ~SimulatedJobQueue() override { LogIfError(Drain(), "draining the job queue"); }

 protected:
  void Dispatch(JobPtr job) override {
    const JobSimulator::JobId id = simulator_.Submit(job->queue, job->info.bytes, job->deadline, {},
                                                     job->info.is_master_phase);
    jobs_[id] = std::move(job);
  }
  void WaitForProgress() override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    mutex_.Unlock();
    simulator_.WaitForAny();
    mutex_.Lock();
  }

 private:
  JobSimulator& simulator_;
  std::map<JobSimulator::JobId, JobPtr> jobs_;
};

}  // namespace

std::unique_ptr<JobQueue> JobQueue::Create(Backend& backend) {
  if (backend.simulator() != nullptr) return std::make_unique<SimulatedJobQueue>(backend);
  return std::make_unique<ThreadedJobQueue>(backend);
}

}  // namespace chunktide
