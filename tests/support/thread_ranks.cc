#include "support/thread_ranks.h"

#include <array>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <numeric>
#include <thread>

#include "base/status.h"

namespace chunktide {
namespace {

enum class CollectiveType : uint8_t { kAllGather, kAllToAll, kBroadcast };

class InProcessAllGather {
 public:
  struct Message {
    CollectiveType type = CollectiveType::kAllGather;
    std::vector<std::byte> bytes;
  };

  explicit InProcessAllGather(int world_size) : pending_(world_size) {}

  // Returns every rank's message.
  absl::StatusOr<std::vector<Message>> GatherMessages(int rank, Message message) {
    std::unique_lock lock(mutex_);
    pending_[rank] = std::move(message);
    const int64_t round = completed_round_count_;
    if (++arrived_count_ == pending_.size()) {
      gathered_ = pending_;
      arrived_count_ = 0;
      ++completed_round_count_;
      changed_.notify_all();
    }
    changed_.wait_for(lock, kTimeout, [&] { return completed_round_count_ > round || aborted_; });
    if (completed_round_count_ == round) {
      return absl::UnavailableError("a peer rank exited or timed out");
    }
    for (const Message& peer : gathered_) {
      if (peer.type != gathered_[0].type || peer.bytes.size() != gathered_[0].bytes.size()) {
        return absl::UnavailableError("the ranks' collectives differ in type or size");
      }
    }
    return gathered_;
  }

  // Fails the current and later rounds.
  void Abort() {
    const std::scoped_lock lock(mutex_);
    aborted_ = true;
    changed_.notify_all();
  }

 private:
  static constexpr std::chrono::seconds kTimeout{20};

  std::vector<Message> pending_;
  std::vector<Message> gathered_;
  size_t arrived_count_ = 0;
  int64_t completed_round_count_ = 0;
  bool aborted_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
};

using ProcessGroups = std::array<InProcessAllGather, 2>;  // By CommDevice.

class InProcessCollectives final : public Collectives {
 public:
  InProcessCollectives(ProcessGroups& groups, RankInfo rank_info)
      : groups_(groups), rank_info_(rank_info) {}

  const RankInfo& rank_info() const override { return rank_info_; }
  absl::Status AllGather(CommDevice device, void* destination, const void* source,
                         Bytes size) override {
    return RunCollective(device, CollectiveType::kAllGather, source, size, Bytes(), size,
                         destination);
  }
  absl::Status AllToAll(CommDevice device, void* destination, const void* source,
                        std::span<const Bytes> sizes) override {
    return RunCollective(device, CollectiveType::kAllToAll, source,
                         std::accumulate(sizes.begin(), sizes.end(), Bytes()),
                         std::accumulate(sizes.begin(), sizes.begin() + rank_info_.rank, Bytes()),
                         sizes[rank_info_.rank], destination);
  }
  absl::Status Broadcast(void* data, Bytes size) override {
    return RunCollective(CommDevice::kHost, CollectiveType::kBroadcast, data, size, Bytes(), size,
                         data);
  }

 private:
  // Receives `receive_size` bytes at `offset` of each sending rank's message.
  absl::Status RunCollective(CommDevice device, CollectiveType type, const void* source,
                             Bytes send_size, Bytes offset, Bytes receive_size, void* destination) {
    const auto* bytes = static_cast<const std::byte*>(source);
    CT_ASSIGN_OR_RETURN(const auto messages,
                        groups_[std::to_underlying(device)].GatherMessages(
                            rank_info_.rank, {type, {bytes, bytes + send_size}}));
    const int sender_count = type == CollectiveType::kBroadcast ? 1 : rank_info_.world_size;
    for (int rank = 0; rank < sender_count; ++rank) {
      std::copy_n(messages[rank].bytes.data() + offset, receive_size.count(),
                  static_cast<std::byte*>(destination) + receive_size * rank);
    }
    return absl::OkStatus();
  }

  ProcessGroups& groups_;
  const RankInfo rank_info_;
};

}  // namespace

std::vector<std::string> RunRanks(int world_size, const std::function<void(Collectives&)>& body) {
  ProcessGroups groups = {InProcessAllGather(world_size), InProcessAllGather(world_size)};
  std::vector<std::string> errors(world_size);
  std::vector<std::jthread> threads;
  threads.reserve(world_size);
  for (int rank = 0; rank < world_size; ++rank) {
    threads.emplace_back([&, rank] {
      try {
        InProcessCollectives collectives(groups, {rank, world_size, rank, world_size});
        body(collectives);
      } catch (const std::exception& error) {
        errors[rank] = error.what();
      }
      for (InProcessAllGather& group : groups) group.Abort();
    });
  }
  threads.clear();
  return errors;
}

}  // namespace chunktide
