#include "distributed/negotiator.h"

#include <algorithm>
#include <array>
#include <format>

namespace chunktide {
namespace {

using enum CollectiveRequest::Type;

// `requests` are indexed by rank, and all need agreement. If they differ, returns a recoverable
// error that names this rank's request and a peer's.
absl::Status CheckAgreement(const std::vector<CollectiveRequest>& requests, int rank) {
  constexpr std::array kDescriptions = {"is beginning a backward pass",
                                        "is ending a backward pass",
                                        "has failed in its backward pass",
                                        "is taking a step",
                                        "is writing a weight or its state",
                                        "is saving, loading or summing",
                                        "has finished training"};
  const CollectiveRequest local = requests[rank];
  // A rank that has stopped is the most likely cause.
  const auto peer = std::ranges::max_element(requests, {}, [&](const CollectiveRequest& request) {
    return std::pair(request != local, request.type);
  });
  if (*peer == local) return absl::OkStatus();
  return MakeError(
      ErrorKind::kRecoverable,
      std::format("rank {} {}{} while rank {} {}. All ranks must make the same calls to train, "
                  "write, save and load",
                  peer - requests.begin(), kDescriptions.at(peer->type - kBackward),
                  peer->type == local.type ? " with different arguments" : "", rank,
                  kDescriptions.at(local.type - kBackward)));
}

}  // namespace

absl::Status Negotiator::SubmitRequest(CollectiveRequest request,
                                       const std::function<absl::Status()>& execute) {
  CT_RETURN_IF_ERROR(context_.fatal_status);
  CT_ASSIGN_OR_RETURN(const auto requests, context_.RecordFatalError(RunRounds(request, execute)));
  if (!request.needs_agreement()) return absl::OkStatus();
  return CheckAgreement(requests, communicator_.rank_info().rank);
}

absl::StatusOr<std::vector<CollectiveRequest>> Negotiator::RunRounds(
    CollectiveRequest request, const std::function<absl::Status()>& execute) {
  for (;;) {
    CT_RETURN_IF_ERROR(scheduler_.FinishSchedule());
    // After a failed collective, this round would only wait for its timeout too.
    CT_RETURN_IF_ERROR(context_.chunks.jobs().GetStatus());
    CT_ASSIGN_OR_RETURN(auto requests, communicator_.AllGather<CollectiveRequest>({request}));
    const CollectiveRequest selected = std::ranges::min(requests);
    if (selected.needs_agreement()) return requests;
    CT_RETURN_IF_ERROR(selected == request && execute ? execute() : handler_(selected));
    if (selected == request) return requests;
  }
}

Bytes Negotiator::TakeSentBytes() {
  Bytes sent_bytes;
  for (const auto& [purpose, stats] : communicator_.TakeStats()) {
    sent_bytes += stats.sent_bytes;
    stats_[purpose] += stats;
  }
  return sent_bytes;
}

CommStatsMap Negotiator::TakeCommStats() {
  const MutexLock lock(context_.mutex);
  return std::exchange(stats_, {});
}

absl::StatusOr<std::vector<std::string>> Negotiator::AllGatherStrings(const std::string& local) {
  const MutexLock lock(context_.mutex);
  CT_RETURN_IF_ERROR(SubmitRequest({kGatherStrings}));
  scheduler_.SetUnscheduledGroup(std::nullopt);
  return context_.RecordFatalError(communicator_.AllGatherLists(local));
}

absl::Status Negotiator::BroadcastIfDifferent(void* data, Bytes size) {
  const MutexLock lock(context_.mutex);
  CT_RETURN_IF_ERROR(SubmitRequest({kWrite, static_cast<int32_t>(size.count()), -1}));
  return context_.RecordFatalError(communicator_.BroadcastIfDifferent(data, size));
}

void Negotiator::LeaveGroup(bool wait) {
  const MutexLock lock(context_.mutex);
  // A recoverable error means that a peer rank is not leaving yet.
  while (wait) {
    const absl::Status status = SubmitRequest({kLeave});
    wait = !status.ok() && GetErrorKind(status) == ErrorKind::kRecoverable;
  }
  context_.fatal_status.Update(MakeError(
      ErrorKind::kFatal, "the engine is no longer usable: this rank has left the process group"));
}

bool Negotiator::HasLeftGroup() const {
  const MutexLock lock(context_.mutex);
  return !context_.fatal_status.ok();
}

}  // namespace chunktide
