#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "backend/backend.h"
#include "trace/recorded_call.h"
#include "trace/trace.h"

namespace chunktide {

// Records the trace of each micro-batch. Event order and device memory are cheap and always
// recorded; time and host memory only in a timed trace. For a profile it also logs every call.
// Thread-compatible.
class MemoryTracer {
 public:
  // Refers to a trace event. It expires when its micro-batch ends.
  struct EventHandle {
    int64_t micro_batch = -1;
    int event_index = 0;
  };

  // An interval of the model's compute, on the clock of Backend::GetTime.
  struct ComputeSpan {
    size_t call_index = 0;  // The call that precedes it.
    double begin = 0;
    double end = 0;
    double wait_seconds = 0;  // How long the engine waited for its jobs just before `begin`.
  };
  struct CallLog {
    std::vector<RecordedCall> calls;
    std::vector<ComputeSpan> compute;
  };

  explicit MemoryTracer(Backend& backend) : backend_(backend) {}

  bool recording() const { return recording_; }
  bool timing() const { return trace_.timed; }
  int64_t micro_batch() const { return micro_batch_; }

  void BeginTrace(bool timed);
  void BeginBackward() { trace_.backward_begin = trace_.size(); }
  absl::StatusOr<Trace> EndTrace();
  void DiscardTrace();

  // Call these on entering and leaving the engine. The time between them is not compute.
  absl::Status Pause();
  absl::Status Resume(double wait_seconds = 0);

  // Has no effect unless recording().
  EventHandle RecordEvent(EventType type, ItemId item, int64_t size, Bytes retainable = {});
  void RecordRelease(EventHandle handle);

  // Sets the current size of all retained activations, which traces exclude.
  void SetRetainedBytes(Bytes retained_bytes);
  // Sets whether compute from the next Resume on is recomputation.
  void SetRecomputing(bool recomputing) { recomputing_ = recomputing; }

  // Calls are logged from StartCallLog to TakeCallLog. Call RecordCall between Pause and Resume.
  absl::Status StartCallLog();
  bool logging() const { return origin_ != nullptr; }
  void RecordCall(RecordedCall::Type type, int64_t id = 0, int64_t size = 0);
  absl::StatusOr<CallLog> TakeCallLog();

 private:
  struct Span {
    size_t index = 0;  // Of a trace event or a call.
    std::shared_ptr<const Event> begin;
    std::shared_ptr<const Event> end;
    double wait_seconds = 0;
    bool recomputing = false;
  };

  Bytes CollectPeak();
  absl::StatusOr<int64_t> GetNanoseconds(const Span& span) const;

  Backend& backend_;
  bool recording_ = false;
  int64_t micro_batch_ = 0;
  Trace trace_;
  std::vector<Span> spans_;
  Bytes retained_bytes_;
  bool recomputing_ = false;

  std::shared_ptr<const Event> origin_;
  double origin_time_ = 0;
  Bytes activations_at_pause_;
  std::vector<RecordedCall> calls_;
  std::vector<Span> call_spans_;
};

}  // namespace chunktide
