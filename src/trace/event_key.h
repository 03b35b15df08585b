#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

namespace chunktide {

// Identifies an event across micro-batches whose event sequences differ.
struct EventKey {
  uint32_t type = 0;
  uint32_t id = 0;
  uint32_t occurrence = 0;  // The index among the events with the same `type` and `id`.

  bool operator==(const EventKey&) const = default;
  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const EventKey& key) {
    return Hash::combine(std::move(hash), key.type, key.id, key.occurrence);
  }
};
using EventKeys = std::vector<EventKey>;

// Returns the union of both sequences, preserving the order of `latest`. Keys that neither orders
// are sorted by `id`, descending if `backward`, so that experts appear in index order. A key of
// `deferrable_type` keeps its position in `known`, unless that is earlier than in `latest`.
EventKeys MergeEventKeys(const EventKeys& known, const EventKeys& latest, bool backward,
                         std::optional<uint32_t> deferrable_type = std::nullopt);

}  // namespace chunktide
