#include <algorithm>
#include <span>

#include "absl/container/flat_hash_map.h"
#include "trace/event_key.h"
#include "trace/trace.h"

namespace chunktide {
namespace {

// Accumulates the occurrences of one event over several traces.
struct EventAccumulator {
  TraceEvent total{.probability = 0};  // Its release_index is relative to the event's own index.
  double timed_probability = 0;

  void AddEvent(const TraceEvent& event, int event_index, bool timed) {
    total.type = event.type;
    total.item = event.item;
    total.size = std::max(total.size, event.size);
    total.release_index = std::max(total.release_index, event.release_index - event_index);
    total.activations = std::max(total.activations, event.activations);
    total.host_non_chunk_bytes = std::max(total.host_non_chunk_bytes, event.host_non_chunk_bytes);
    total.retainable_bytes = std::max(total.retainable_bytes, event.retainable_bytes);
    total.seconds += event.seconds;
    total.recompute_seconds += event.recompute_seconds;
    total.probability += event.probability;
    if (timed) timed_probability += event.probability;
  }
};

// Appends the merged events of forward, or of backward, to `merged`.
void AppendPhase(std::span<const Trace> traces, bool backward, Trace& merged) {
  EventKeys order;
  absl::flat_hash_map<EventKey, EventAccumulator> accumulators;
  for (const Trace& trace : traces) {
    EventKeys keys;
    absl::flat_hash_map<EventKey, uint32_t> counts;
    const int end = backward ? trace.size() : trace.backward_begin;
    for (int t = backward ? trace.backward_begin : 0; t < end; ++t) {
      const TraceEvent& event = trace.events[t];
      EventKey key{static_cast<uint32_t>(event.type), static_cast<uint32_t>(event.item.index())};
      key.occurrence = counts[key]++;
      accumulators[keys.emplace_back(key)].AddEvent(event, t, trace.timed);
    }
    order = MergeEventKeys(order, keys, backward);
  }
  for (const EventKey& key : order) {
    const auto& [total, timed_probability] = accumulators[key];
    TraceEvent& event = merged.events.emplace_back(total);
    event.probability /= static_cast<double>(traces.size());
    const double weight = timed_probability > 0 ? event.probability / timed_probability : 0;
    event.seconds *= weight;
    event.recompute_seconds *= weight;
  }
}

}  // namespace

Trace MergeTraces(const std::vector<Trace>& traces) {
  Trace merged{.timed = true};
  AppendPhase(traces, /*backward=*/false, merged);
  merged.backward_begin = merged.size();
  AppendPhase(traces, /*backward=*/true, merged);

  // Makes each release_index absolute, and lower than the index of the item's next use.
  absl::flat_hash_map<size_t, int> next_uses;
  for (int t = merged.size() - 1; t >= 0; --t) {
    TraceEvent& event = merged.events[t];
    int& next_use = next_uses.try_emplace(event.item.index(), merged.size()).first->second;
    event.release_index = std::min(t + event.release_index, next_use - 1);
    if (event.type != EventType::kGradient) next_use = t;
  }
  return merged;
}

}  // namespace chunktide
