#pragma once

#include <array>
#include <functional>
#include <initializer_list>
#include <optional>
#include <queue>
#include <vector>

#include "backend/machine_bandwidths.h"
#include "backend/memory_tier.h"
#include "base/bytes.h"
#include "base/ids.h"

namespace chunktide {

// A discrete-event model of JobQueue. Each work queue runs one job at a time, earliest deadline
// first, and concurrent jobs share the bandwidth of the interconnect and of host memory.
class JobSimulator {
 public:
  // A default-constructed id is done.
  using JobId = Id<struct SimulatedJobTag>;

  explicit JobSimulator(const MachineBandwidths& bandwidths) : bandwidths_(bandwidths) {
    jobs_.Add({.done = true});
  }

  // `observer` receives each completed job and its start time, and may submit more jobs.
  void SetObserver(std::function<void(JobId, double)> observer) { observer_ = std::move(observer); }

  // The master phase of a two-phase update has a bandwidth of its own.
  JobId Submit(QueueId queue, Bytes bytes, int64_t deadline,
               std::initializer_list<JobId> dependencies, bool is_master_phase = false);

  const MachineBandwidths& bandwidths() const { return bandwidths_; }
  double now() const { return now_; }
  bool is_done(JobId job) const { return jobs_[job].done; }
  void Advance(double seconds);
  void WaitFor(JobId job);
  // Some job must be ready or running.
  void WaitForAny();

 private:
  struct JobState {
    size_t queue_index = 0;
    double remaining_bytes = 0;
    int64_t deadline = 0;
    bool is_master_phase = false;
    int dependency_count = 0;
    bool done = false;
    std::vector<JobId> dependents;
  };
  using Entry = std::pair<int64_t, JobId>;

  std::array<double, kQueueCount> ComputeRates() const;
  double AdvanceToNextCompletion(double max_seconds);
  void CompleteJob(JobId job);

  const MachineBandwidths bandwidths_;
  double now_ = 0;
  IdVector<JobId, JobState> jobs_;
  std::array<std::priority_queue<Entry, std::vector<Entry>, std::greater<>>, kQueueCount> ready_;
  std::array<std::optional<JobId>, kQueueCount> running_;
  std::array<double, kQueueCount> start_times_{};
  std::function<void(JobId, double)> observer_;
};

}  // namespace chunktide
