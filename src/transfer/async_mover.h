#pragma once

#include <utility>

#include "transfer/job_queue.h"

namespace chunktide {

// Submits every copy between memory tiers, and counts those to and from the device. The caller
// keeps the memory allocated until the job is done. Thread-compatible.
class AsyncMover {
 public:
  AsyncMover(Backend& backend, JobQueue& jobs) : backend_(backend), jobs_(jobs) {}

  // Submits `copies` between two adjacent tiers as one job.
  JobHandle SubmitCopies(Tier source, Tier destination, std::vector<CopyArgs> copies,
                         Deadline deadline, JobHandles dependencies, BufferId buffer);

  // Makes SubmitCopies wait for its job, which is PatrickStar's `with_async_move: false`.
  void SetBlocking(bool is_blocking) { is_blocking_ = is_blocking; }
  // Counts a copy between the device and the host that the model's own stream makes.
  void RecordTraffic(Tier destination, Bytes size) { traffic_[destination] += size; }
  // Returns the bytes counted since the previous call, by destination.
  PerTier<Bytes> ResetTraffic() { return std::exchange(traffic_, {}); }

 private:
  Backend& backend_;
  JobQueue& jobs_;
  PerTier<Bytes> traffic_;
  bool is_blocking_ = false;
};

}  // namespace chunktide
