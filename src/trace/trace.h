#pragma once

// A trace event is a point in a micro-batch at which the model calls the engine. A trace is the
// sequence of events of one micro-batch's forward and backward.

#include <algorithm>
#include <cstdint>
#include <vector>

#include "base/bytes.h"
#include "base/ids.h"

namespace chunktide {

// A buffer that an event needs on the device. The first ids are the weights of the chunk groups
// with the same index. The rest are checkpoint inputs, in the order in which they are saved.
using ItemId = Id<struct ItemTag>;
inline ItemId ToItemId(ChunkGroupId group) { return ItemId(group.index()); }

enum class EventType : uint8_t {
  kUse,       // The item is read.
  kSave,      // The item, a checkpoint input, is created. It is freed after its use.
  kGradient,  // A tensor in the item's chunk group receives a gradient. It needs no weights.
};

struct TraceEvent {
  EventType type = EventType::kUse;
  ItemId item;
  int64_t size = 0;       // kSave: bytes. kGradient: elements.
  int release_index = 0;  // The last event at which the item is still in use.

  // These cover the time until the next event.
  Bytes activations;           // The peak device memory outside chunks.
  Bytes host_non_chunk_bytes;  // Resident host memory outside chunks. Only in timed traces.
  double seconds = 0;          // Compute time without stalls. Only in timed traces.

  double probability = 1;  // That the event occurs. It is below 1 only in a merged trace.

  // A recorded trace shows every checkpointed region as recomputed. Only a plan retains some.
  double recompute_seconds = 0;  // The part of `seconds` that recomputes a region.
  Bytes retainable_bytes;        // kSave of a region's first input: its activations, if retainable.
  bool retained = false;         // Whether the plan retains them.
};

struct Trace {
  std::vector<TraceEvent> events;
  int backward_begin = 0;
  bool timed = false;

  int size() const { return static_cast<int>(events.size()); }

  Bytes GetPeak(Bytes TraceEvent::* field) const {
    Bytes peak;
    for (const TraceEvent& event : events) peak = std::max(peak, event.*field);
    return peak;
  }

  double GetTotalSeconds() const {
    double seconds = 0;
    for (const TraceEvent& event : events) seconds += event.seconds;
    return seconds;
  }
};

// Returns a trace with every event of all `traces`, for a model with data-dependent control flow.
// Each event has its maximum memory usage and its mean time over `traces`.
Trace MergeTraces(const std::vector<Trace>& traces);

}  // namespace chunktide
