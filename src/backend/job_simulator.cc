#include "backend/job_simulator.h"

#include <algorithm>
#include <limits>

namespace chunktide {

JobSimulator::JobId JobSimulator::Submit(QueueId queue, Bytes bytes, int64_t deadline,
                                         std::initializer_list<JobId> dependencies,
                                         bool is_master_phase) {
  const JobId job =
      jobs_.Add({.queue_index = static_cast<size_t>(queue),
                 .remaining_bytes = bytes.ToDouble(),
                 .deadline = deadline,
                 .is_master_phase = is_master_phase && bandwidths_.cpu_master_phase > 0});
  for (const JobId dependency : dependencies) {
    if (is_done(dependency)) continue;
    ++jobs_[job].dependency_count;
    jobs_[dependency].dependents.push_back(job);
  }
  if (jobs_[job].dependency_count == 0) ready_[jobs_[job].queue_index].emplace(deadline, job);
  return job;
}

void JobSimulator::Advance(double seconds) {
  while (seconds > 0) seconds -= AdvanceToNextCompletion(seconds);
}

void JobSimulator::WaitFor(JobId job) {
  while (!is_done(job)) WaitForAny();
}

void JobSimulator::WaitForAny() {
  AdvanceToNextCompletion(std::numeric_limits<double>::infinity());
}

// A shared bandwidth limit slows all its users by the same factor.
std::array<double, kQueueCount> JobSimulator::ComputeRates() const {
  const auto is_busy = [&](QueueId queue) {
    return running_[static_cast<size_t>(queue)].has_value();
  };
  double h2d = is_busy(QueueId::kH2d) ? bandwidths_.h2d : 0;
  double d2h = is_busy(QueueId::kD2h) ? bandwidths_.d2h : 0;
  double cpu = 0;
  if (const std::optional<JobId> job = running_[static_cast<size_t>(QueueId::kCpu)]) {
    cpu = jobs_[*job].is_master_phase ? bandwidths_.cpu_master_phase : bandwidths_.cpu_update;
  }
  const double duplex_factor = bandwidths_.duplex / std::max(bandwidths_.duplex, h2d + d2h);
  h2d *= duplex_factor;
  d2h *= duplex_factor;
  const double memory_factor =
      bandwidths_.host_memory / std::max(bandwidths_.host_memory, h2d + d2h + cpu);
  return {h2d * memory_factor, d2h * memory_factor, bandwidths_.device_update, bandwidths_.network,
          cpu * memory_factor};
}

// Returns the elapsed time, which is at most `max_seconds`.
double JobSimulator::AdvanceToNextCompletion(double max_seconds) {
  for (size_t i = 0; i < kQueueCount; ++i) {
    if (running_[i] || ready_[i].empty()) continue;
    running_[i] = ready_[i].top().second;
    ready_[i].pop();
    start_times_[i] = now_;
  }
  const std::array<double, kQueueCount> rates = ComputeRates();
  std::array<double, kQueueCount> remaining_seconds{};
  double elapsed = max_seconds;
  for (size_t i = 0; i < kQueueCount; ++i) {
    if (const std::optional<JobId> job = running_[i]) {
      remaining_seconds[i] = jobs_[*job].remaining_bytes / rates[i];
      elapsed = std::min(elapsed, remaining_seconds[i]);
    }
  }
  now_ += elapsed;
  for (size_t i = 0; i < kQueueCount; ++i) {
    if (const std::optional<JobId> job = running_[i]) {
      jobs_[*job].remaining_bytes = (remaining_seconds[i] - elapsed) * rates[i];
      if (remaining_seconds[i] <= elapsed) CompleteJob(*job);
    }
  }
  return elapsed;
}

void JobSimulator::CompleteJob(JobId job) {
  JobState& state = jobs_[job];
  state.done = true;
  running_[state.queue_index].reset();
  for (const JobId dependent : state.dependents) {
    JobState& next = jobs_[dependent];
    if (--next.dependency_count == 0) ready_[next.queue_index].emplace(next.deadline, dependent);
  }
  if (observer_) observer_(job, start_times_[state.queue_index]);
}

}  // namespace chunktide
