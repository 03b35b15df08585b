#include "trace/memory_tracer.h"

#include <algorithm>
#include <cmath>

#include "base/status.h"
#include "base/system.h"

namespace chunktide {
namespace {

// Bounds the trace of a loop that runs forward with gradients enabled and never runs backward.
constexpr int kMaxEventCount = 1 << 21;
// Reading the resident set size costs system calls.
constexpr int kEventsPerHostSample = 16;

void UpdateMax(Bytes& max, Bytes value) { max = std::max(max, value); }

}  // namespace

void MemoryTracer::BeginTrace(bool timed) {
  recording_ = true;
  trace_.timed = timed;
}

Bytes MemoryTracer::CollectPeak() {
  const Bytes peak = backend_.budget(Tier::kDevice).ResetActivationPeak();
  if (trace_.size() > 0) UpdateMax(trace_.events.back().activations, peak - retained_bytes_);
  return peak;
}

void MemoryTracer::SetRetainedBytes(Bytes retained_bytes) {
  CollectPeak();
  retained_bytes_ = retained_bytes;
}

absl::Status MemoryTracer::Pause() {
  if (logging()) {
    const Bytes peak = CollectPeak();
    if (!calls_.empty()) UpdateMax(calls_.back().peak_activations, peak);
    activations_at_pause_ = backend_.budget(Tier::kDevice).usage().activations;
  }
  std::shared_ptr<const Event> now;
  for (std::vector<Span>* spans : {&spans_, &call_spans_}) {
    if (spans->empty() || spans->back().end != nullptr) continue;
    if (now == nullptr) {
      CT_ASSIGN_OR_RETURN(now, backend_.RecordEvent());
    }
    spans->back().end = now;
  }
  return absl::OkStatus();
}

absl::Status MemoryTracer::Resume(double wait_seconds) {
  const bool timed = trace_.timed && !trace_.events.empty() && trace_.size() < kMaxEventCount;
  if (!timed && calls_.empty()) return absl::OkStatus();
  CT_ASSIGN_OR_RETURN(const auto now, backend_.RecordEvent());
  if (timed) spans_.push_back({trace_.events.size() - 1, now, nullptr, 0, recomputing_});
  if (calls_.empty()) return absl::OkStatus();
  call_spans_.push_back({calls_.size() - 1, now, nullptr, wait_seconds});
  CollectPeak();  // Excludes the engine's own allocations from the call's peak.
  return absl::OkStatus();
}

MemoryTracer::EventHandle MemoryTracer::RecordEvent(EventType type, ItemId item, int64_t size,
                                                    Bytes retainable) {
  if (!recording_ || trace_.size() == kMaxEventCount) return {};
  CollectPeak();
  const int index = trace_.size();
  TraceEvent event{.type = type, .item = item, .size = size, .release_index = index};
  event.retainable_bytes = retainable;
  if (trace_.timed && backend_.simulator() == nullptr) {
    event.host_non_chunk_bytes =
        index % kEventsPerHostSample == 0
            ? GetResidentMemory() - backend_.budget(Tier::kHost).usage().total()
            : trace_.events.back().host_non_chunk_bytes;
  }
  trace_.events.push_back(event);
  return {micro_batch_, index};
}

void MemoryTracer::RecordRelease(EventHandle handle) {
  if (handle.micro_batch != micro_batch_) return;
  trace_.events[handle.event_index].release_index = trace_.size() - 1;
}

// Integer sums do not depend on how a span is split, so a replay plans from identical times.
absl::StatusOr<int64_t> MemoryTracer::GetNanoseconds(const Span& span) const {
  if (span.end == nullptr) return 0;
  CT_ASSIGN_OR_RETURN(const double seconds, backend_.GetElapsedSeconds(*span.begin, *span.end));
  return std::llround(seconds * 1e9);
}

absl::StatusOr<Trace> MemoryTracer::EndTrace() {
  CT_RETURN_IF_ERROR(Pause());
  CollectPeak();
  for (const Span& span : spans_) {
    CT_ASSIGN_OR_RETURN(const int64_t nanoseconds, GetNanoseconds(span));
    TraceEvent& event = trace_.events[span.index];
    event.seconds += static_cast<double>(nanoseconds);
    if (span.recomputing) event.recompute_seconds += static_cast<double>(nanoseconds);
  }
  for (TraceEvent& event : trace_.events) {
    event.seconds /= 1e9;
    event.recompute_seconds /= 1e9;
  }
  Trace trace = std::move(trace_);
  DiscardTrace();
  trace_.events.reserve(trace.events.size());
  return trace;
}

void MemoryTracer::DiscardTrace() {
  recording_ = false;
  ++micro_batch_;
  trace_ = {};
  spans_.clear();
}

absl::Status MemoryTracer::StartCallLog() {
  CT_RETURN_IF_ERROR(backend_.Synchronize(Stream::kCompute));
  CT_ASSIGN_OR_RETURN(origin_, backend_.RecordEvent());
  origin_time_ = backend_.GetTime();
  return absl::OkStatus();
}

void MemoryTracer::RecordCall(RecordedCall::Type type, int64_t id, int64_t size) {
  if (!logging()) return;
  calls_.push_back({type, id, size, activations_at_pause_});
  calls_.back().retained_bytes = retained_bytes_;
}

absl::StatusOr<MemoryTracer::CallLog> MemoryTracer::TakeCallLog() {
  CallLog log{std::exchange(calls_, {})};
  const std::shared_ptr<const Event> origin = std::move(origin_);
  for (const Span& span : std::exchange(call_spans_, {})) {
    CT_ASSIGN_OR_RETURN(const int64_t nanoseconds, GetNanoseconds(span));
    CT_ASSIGN_OR_RETURN(const double offset, backend_.GetElapsedSeconds(*origin, *span.begin));
    log.calls[span.index].nanoseconds += nanoseconds;
    const double begin = origin_time_ + offset;
    const double end = begin + static_cast<double>(nanoseconds) / 1e9;
    log.compute.push_back({span.index, begin, end, span.wait_seconds});
  }
  return log;
}

}  // namespace chunktide
