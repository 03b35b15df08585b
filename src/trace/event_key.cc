#include "trace/event_key.h"

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"

namespace chunktide {

EventKeys MergeEventKeys(const EventKeys& known, const EventKeys& latest, bool backward,
                         std::optional<uint32_t> deferrable_type) {
  absl::flat_hash_map<EventKey, size_t> known_indices;
  for (size_t i = 0; i < known.size(); ++i) known_indices[known[i]] = i;
  // These keys are inserted when the loop over `latest` reaches them.
  absl::flat_hash_set<EventKey> pending(latest.begin(), latest.end());

  EventKeys merged;
  size_t next = 0;
  const auto copy_until = [&](size_t end) {
    for (; next < end; ++next) {
      if (!pending.contains(known[next])) merged.push_back(known[next]);
    }
  };
  for (const EventKey& key : latest) {
    const auto found = known_indices.find(key);
    if (found != known_indices.end() && found->second >= next) {
      pending.erase(key);
      if (key.type != deferrable_type || found->second == next) copy_until(found->second + 1);
      continue;
    }
    while (key.type != deferrable_type && next < known.size() && !pending.contains(known[next]) &&
           (known[next].type != key.type || (known[next].id < key.id) != backward)) {
      copy_until(next + 1);
    }
    merged.push_back(key);
  }
  copy_until(known.size());
  return merged;
}

}  // namespace chunktide
