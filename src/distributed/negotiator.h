#pragma once

#include <compare>
#include <functional>

#include "distributed/collective_scheduler.h"

namespace chunktide {

// One rank's request in a negotiation round. Ranks all-gather their requests and execute the
// smallest by (type, id).
struct CollectiveRequest {
  // NOLINTNEXTLINE(performance-enum-size): a request is sent as bytes, so it has no padding.
  enum Type : int32_t {
    // All ranks take part in these, whatever they requested.
    kGather,
    kRead,
    kNorm,
    kForward,
    kReduce,
    // Every rank must make the same request.
    kBackward,
    kEndBackward,
    kAbortBackward,
    kStep,
    kWrite,
    kGatherStrings,
    kLeave,
  };

  bool needs_agreement() const { return type >= kBackward; }
  auto operator<=>(const CollectiveRequest&) const = default;

  Type type = kLeave;
  int32_t id = 0;    // A tensor, a chunk group, or another value that must match.
  int32_t part = 0;  // For kRead and kWrite.
};

// Selects the collectives that are in no schedule, and runs those of RankGroup.
//
// A collective that only one rank starts would hang. So each is either in a CollectiveSchedule,
// which all ranks follow, or is selected in a negotiation round, in which every rank sends its
// request. A rank finishes its schedule before it joins a round. The first micro-batch has no
// schedule, and takes one round for each collective.
//
// If the ranks' requests disagree, nothing is executed and the error is ErrorKind::kRecoverable.
// Any other error is fatal, since peer ranks cannot know which collectives this rank has issued.
class Negotiator final : public RankGroup {
 public:
  using RequestHandler = std::function<absl::Status(CollectiveRequest)>;

  // `handler` executes each selected request that needs no agreement, whichever rank made it.
  Negotiator(RuntimeContext& context, Communicator& communicator, CollectiveScheduler& scheduler,
             RequestHandler handler)
      : context_(context),
        communicator_(communicator),
        scheduler_(scheduler),
        handler_(std::move(handler)) {}

  // Takes part in negotiation rounds until `request` is selected. If `execute` is set, it replaces
  // the handler for that request. Callers of these two methods lock the context's mutex.
  absl::Status SubmitRequest(CollectiveRequest request,
                             const std::function<absl::Status()>& execute = nullptr);
  // As in ParameterStore.
  Bytes TakeSentBytes();

  absl::StatusOr<std::vector<std::string>> AllGatherStrings(const std::string& local) override;
  absl::Status BroadcastIfDifferent(void* data, Bytes size) override;
  void LeaveGroup(bool wait) override;
  bool HasLeftGroup() const override;
  CommStatsMap TakeCommStats() override;

 private:
  // Returns the last round's requests, indexed by rank.
  absl::StatusOr<std::vector<CollectiveRequest>> RunRounds(
      CollectiveRequest request, const std::function<absl::Status()>& execute);

  RuntimeContext& context_;
  Communicator& communicator_;
  CollectiveScheduler& scheduler_;
  const RequestHandler handler_;
  CommStatsMap stats_;
};

}  // namespace chunktide
