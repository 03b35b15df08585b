#pragma once

#include <chrono>
#include <string>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "distributed/collectives.h"

namespace chunktide {

// The arguments from which a process group is created.
struct Rendezvous {
  c10::intrusive_ptr<c10d::Store> store;
  std::chrono::milliseconds timeout;

  Rendezvous AddPrefix(const std::string& prefix) const {
    return {c10::make_intrusive<c10d::PrefixStore>(prefix, store), timeout};
  }
};

// Returns a key prefix that is the same on all ranks and has never been used in the store, which
// may have keys of earlier engines, and of processes that the launcher has since restarted.
// Throws Error if a rank does not call this within the timeout.
std::string AgreeOnKeyPrefix(const Rendezvous& rendezvous, const RankInfo& rank_info);

}  // namespace chunktide
