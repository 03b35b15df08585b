#include "distributed/communicator.h"

#include <chrono>

#include "absl/strings/str_format.h"
#include "base/checksum.h"

namespace chunktide {

JobHandle Communicator::SubmitOnDevice(const char* purpose, JobInfo info, JobHandles dependencies,
                                       Operation operation) {
  RecordCall(purpose, info.bytes);
  last_job_ = jobs_.Submit(
      QueueId::kCollective, 0, {jobs_.Join(dependencies), last_job_},
      [this, purpose, operation = std::move(operation)] { return RunTimed(purpose, operation); },
      info);
  return last_job_;
}

absl::Status Communicator::AllReduceOr(std::vector<uint8_t>& flags) {
  CT_ASSIGN_OR_RETURN(const std::vector<uint8_t> gathered, AllGather<uint8_t>(flags));
  for (size_t i = 0; i < gathered.size(); ++i) flags[i % flags.size()] |= gathered[i];
  return absl::OkStatus();
}

absl::Status Communicator::BroadcastIfDifferent(void* data, Bytes size) {
  CT_ASSIGN_OR_RETURN(const auto checksums, AllGather<uint32_t>({ComputeCrc32c(data, size)}));
  if (std::ranges::count(checksums, checksums[0]) == world_size()) return absl::OkStatus();
  return RunOnHost("broadcast", rank_info().rank == 0 ? size * (world_size() - 1) : Bytes(),
                   [&](Collectives& collectives) { return collectives.Broadcast(data, size); });
}

void Communicator::RecordCall(const char* purpose, Bytes sent_bytes) {
  if (verbose_ && rank_info().rank == 0) {
    absl::PrintF("collective: %s, %s\n", purpose, ToString(sent_bytes));
  }
  const MutexLock lock(mutex_);
  stats_[purpose] += {1, sent_bytes};
}

absl::Status Communicator::RunTimed(const char* purpose, const Operation& operation) {
  const auto start_time = std::chrono::steady_clock::now();
  absl::Status status = operation(collectives_);
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start_time;
  const MutexLock lock(mutex_);
  stats_[purpose].seconds += elapsed.count();
  return status;
}

CommStatsMap Communicator::TakeStats() {
  const MutexLock lock(mutex_);
  return std::exchange(stats_, {});
}

}  // namespace chunktide
