#pragma once

#include <algorithm>
#include <vector>

#include "base/mutex.h"
#include "base/status.h"
#include "distributed/collectives.h"
#include "transfer/job_queue.h"

namespace chunktide {

// Issues every collective, and counts its bytes and time by purpose. Thread-compatible.
class Communicator {
 public:
  using Operation = std::function<absl::Status(Collectives&)>;

  // If `verbose`, rank 0 prints each collective.
  Communicator(Collectives& collectives, JobQueue& jobs, bool verbose)
      : collectives_(collectives), jobs_(jobs), verbose_(verbose) {}

  const RankInfo& rank_info() const { return collectives_.rank_info(); }
  int world_size() const { return rank_info().world_size; }

  // Device collectives run in the order of these calls.
  JobHandle SubmitOnDevice(const char* purpose, JobInfo info, JobHandles dependencies,
                           Operation operation);

  // The other collectives run on the host, and block.
  absl::Status RunOnHost(const char* purpose, Bytes sent_bytes, const Operation& operation) {
    RecordCall(purpose, sent_bytes);
    return RunTimed(purpose, operation);
  }

  // Concatenates every rank's `local`. All must have the same length.
  template <typename T>
  absl::StatusOr<std::vector<T>> AllGather(absl::Span<const T> local,
                                           const char* purpose = "agreement") {
    std::vector<T> gathered(local.size() * world_size());
    const Bytes size(static_cast<int64_t>(sizeof(T) * local.size()));
    if (local.empty()) return gathered;
    CT_RETURN_IF_ERROR(RunOnHost(purpose, size * (world_size() - 1), [&](Collectives& collectives) {
      return collectives.AllGather(CommDevice::kHost, gathered.data(), local.data(), size);
    }));
    return gathered;
  }

  // Returns every rank's `local`, indexed by rank. Their lengths may differ.
  template <typename List>
  absl::StatusOr<std::vector<List>> AllGatherLists(List local) {
    CT_ASSIGN_OR_RETURN(const std::vector<size_t> sizes, AllGather<size_t>({local.size()}));
    local.resize(std::ranges::max(sizes));
    CT_ASSIGN_OR_RETURN(const auto gathered, AllGather(absl::MakeConstSpan(local)));
    std::vector<List> lists;
    for (const size_t size : sizes) {
      const auto* begin = gathered.data() + lists.size() * local.size();
      lists.emplace_back(begin, begin + size);
    }
    return lists;
  }

  // Sets each flag that is set on any rank.
  absl::Status AllReduceOr(std::vector<uint8_t>& flags);
  // Sets `data` to rank 0's. If it is already equal on all ranks, only checksums are sent.
  absl::Status BroadcastIfDifferent(void* data, Bytes size);

  // Returns the statistics since the previous call.
  CommStatsMap TakeStats();

 private:
  void RecordCall(const char* purpose, Bytes sent_bytes);
  absl::Status RunTimed(const char* purpose, const Operation& operation);

  Collectives& collectives_;
  JobQueue& jobs_;
  const bool verbose_;
  JobHandle last_job_;
  Mutex mutex_;
  CommStatsMap stats_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace chunktide
