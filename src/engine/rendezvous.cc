#include "engine/rendezvous.h"

#include <format>
#include <ranges>
#include <thread>

#include "absl/strings/str_join.h"
#include "base/file.h"
#include "chunktide/error.h"

// Each peer posts a new random token under its rank. Rank 0 replies under that token with the
// prefix, until the peer acknowledges under the prefix. So a stale key only costs an unread reply.
namespace chunktide {
namespace {

using namespace std::chrono_literals;

std::string GetRequestKey(int rank) { return std::format("request/{}", rank); }
std::string GetReplyKey(const std::string& token) { return "reply/" + token; }
std::string GetAcknowledgementKey(const std::string& prefix, int rank) {
  return std::format("acknowledgement/{}/{}", prefix, rank);
}

[[noreturn]] void ThrowTimeout(const std::string& rank_list, std::chrono::milliseconds timeout) {
  throw Error(std::format("rank {} did not create an engine within chunktide.timeout, {} seconds",
                          rank_list, std::chrono::duration<double>(timeout).count()));
}

std::string PublishPrefix(c10d::Store& store, int world_size, std::chrono::milliseconds timeout) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  std::string prefix = MakeUniqueToken();
  auto pending_ranks = std::views::iota(1, world_size) | std::ranges::to<std::vector>();
  while (!pending_ranks.empty()) {
    if (std::chrono::steady_clock::now() > deadline) {
      ThrowTimeout(absl::StrJoin(pending_ranks, ", "), timeout);
    }
    for (const int rank : pending_ranks) {
      if (!store.check({GetRequestKey(rank)})) continue;
      store.set(GetReplyKey(store.get_to_str(GetRequestKey(rank))), prefix);
    }
    std::this_thread::sleep_for(5ms);
    std::erase_if(pending_ranks,
                  [&](int rank) { return store.check({GetAcknowledgementKey(prefix, rank)}); });
  }
  return prefix;
}

std::string RequestPrefix(c10d::Store& store, int rank, std::chrono::milliseconds timeout) {
  const std::string token = MakeUniqueToken();
  store.set(GetRequestKey(rank), token);
  try {
    store.wait({GetReplyKey(token)}, timeout);
  } catch (const c10::DistStoreError&) {
    ThrowTimeout("0", timeout);
  }
  std::string prefix = store.get_to_str(GetReplyKey(token));
  store.set(GetAcknowledgementKey(prefix, rank), "");
  return prefix;
}

}  // namespace

std::string AgreeOnKeyPrefix(const Rendezvous& rendezvous, const RankInfo& rank_info) {
  const auto& [store, timeout] = rendezvous;
  return rank_info.rank == 0 ? PublishPrefix(*store, rank_info.world_size, timeout)
                             : RequestPrefix(*store, rank_info.rank, timeout);
}

}  // namespace chunktide
