#include <algorithm>
#include <cmath>
#include <format>

#include "base/json.h"
#include "report/profile.h"

namespace chunktide {
namespace {

// Each track is a thread in Chrome's trace event format. The work queues follow in QueueId order.
constexpr size_t kComputeTrack = 1;
constexpr size_t kStallTrack = 2;
constexpr size_t kFirstQueueTrack = 3;

class TimelineWriter {
 public:
  explicit TimelineWriter(double origin_time) : origin_time_(origin_time) {}

  void NameTrack(size_t track, const char* name) {
    AddEvent('M',
             std::format(R"("tid":{},"name":"thread_name","args":{{"name":"{}"}})", track, name));
  }

  void AddSpan(size_t track, const std::string& name, double begin, double end, Bytes size = {}) {
    const double start = std::max(ToMicroseconds(begin), track_ends_[track]);
    track_ends_[track] = std::max(ToMicroseconds(end), start);
    std::string& quoted_name = quoted_names_[name];
    if (quoted_name.empty()) quoted_name = ToJson(name);
    AddEvent('X', std::format(R"("tid":{},"name":{},"ts":{:.3f},"dur":{:.3f}{})", track,
                              quoted_name, start, track_ends_[track] - start,
                              size > Bytes() ? FormatArgs(size) : ""));
  }

  void AddCounter(const char* name, double time, Bytes size) {
    AddEvent('C', std::format(R"("name":"{}","ts":{:.3f}{})", name, ToMicroseconds(time),
                              FormatArgs(size)));
  }

  const std::string& text() const { return text_; }

 private:
  static std::string FormatArgs(Bytes size) {
    return std::format(R"(,"args":{{"bytes":{}}})", size.count());
  }
  // Rounds to integer nanoseconds, so that adjacent spans on a track do not overlap when printed.
  double ToMicroseconds(double time) const {
    return std::round(std::max(time - origin_time_, 0.0) * 1e9) / 1e3;
  }
  void AddEvent(char phase, std::string_view fields) {
    text_ += std::format(",\n{{\"ph\":\"{}\",\"pid\":1,{}}}", phase, fields);
  }

  const double origin_time_;
  std::string text_ = R"({"ph":"M","pid":1,"name":"process_name","args":{"name":"chunktide"}})";
  std::array<double, kFirstQueueTrack + kQueueCount> track_ends_{};
  std::map<std::string, std::string> quoted_names_;
};

}  // namespace

std::string FormatTraceJson(const Profile& profile) {
  using enum RecordedCall::Type;
  const RecordedTrace& trace = profile.recorded_trace;
  TimelineWriter writer(profile.changes.empty() ? profile.GetLastStep().begin
                                                : profile.changes.front().time);
  writer.NameTrack(kComputeTrack, "compute");
  writer.NameTrack(kStallTrack, "stalls");
  for (size_t i = 0; i < kQueueCount; ++i) writer.NameTrack(kFirstQueueTrack + i, kQueueNames[i]);

  const char* phase = "forward";
  for (const MemoryTracer::ComputeSpan& span : profile.compute) {
    const RecordedCall& call = trace.calls[span.call_index];
    if (call.type == kBackward) phase = "backward";
    if (call.type == kEndBackward) phase = "forward";
    std::string name = call.type == kEndBackward || call.type == kStep ? "the caller" : phase;
    if (call.type == kAcquire) name += ": " + trace.tensors[TensorId(call.id)].name;
    writer.AddSpan(kComputeTrack, name, span.begin, span.end);
    if (call.type == kAcquire) writer.AddCounter("activations", span.begin, call.peak_activations);
  }
  for (const Profile::Stall& stall : profile.FindStalls()) {
    const std::string name = stall.cause + (stall.tensor.empty() ? "" : ": ") + stall.tensor;
    writer.AddSpan(kStallTrack, name, stall.begin, stall.end());
  }
  for (const FinishedJob& job : profile.jobs) {
    const auto queue = static_cast<size_t>(job.queue);
    const auto name = job.info.buffer ? profile.GetName(*job.info.buffer) : kQueueNames[queue];
    writer.AddSpan(kFirstQueueTrack + queue, name, job.start_time, job.end_time, job.info.bytes);
  }
  PerTier<Bytes> chunk_bytes;
  for (const ChunkManager::AllocationEvent& event : profile.changes) {
    writer.AddCounter(event.tier == Tier::kDevice ? "chunks on the device" : "chunks on the host",
                      event.time, chunk_bytes[event.tier] += event.size);
  }
  return std::format("{{\"traceEvents\":[\n{}],\n\"{}\":{}}}\n", writer.text(),
                     RecordedTrace::kJsonKey, trace.ToJson());
}

}  // namespace chunktide
