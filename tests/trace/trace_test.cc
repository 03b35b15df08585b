#include "backend/host_backend.h"
#include "support/planner_inputs.h"
#include "support/status.h"
#include "trace/drift_detector.h"
#include "trace/memory_tracer.h"

namespace chunktide {
namespace {

TEST(MemoryTracer, RecordsPeaksBetweenEventsExcludingChunksAndStalls) {
  HostBackend backend({.device_capacity = MiB(1)});
  BudgetedAllocator& device = backend.budget(Tier::kDevice);
  MemoryTracer tracer(backend);
  const auto start_event = OrThrow(backend.RecordEvent());
  tracer.BeginTrace(/*timed=*/true);
  const MemoryTracer::EventHandle first_event = tracer.RecordEvent(EventType::kUse, ItemId(5), 0);
  ASSERT_OK(tracer.Resume());
  device.ChargeActivation(KiB(10));
  device.ChargeActivation(-KiB(7));
  ASSERT_OK(tracer.Pause());
  const Allocation chunk = OrThrow(device.Allocate(KiB(100)));
  std::this_thread::sleep_for(std::chrono::milliseconds(5));
  tracer.RecordEvent(EventType::kGradient, ItemId(5), 9);
  ASSERT_OK(tracer.Resume());
  tracer.RecordRelease(first_event);

  const Trace trace = OrThrow(tracer.EndTrace());
  ASSERT_EQ(trace.size(), 2);
  EXPECT_EQ(trace.events[0].activations, KiB(10));
  EXPECT_EQ(trace.events[1].activations, KiB(3));
  EXPECT_EQ(trace.events[0].release_index, 1);
  EXPECT_GT(trace.events[0].host_non_chunk_bytes, Bytes());
  EXPECT_LE(trace.GetTotalSeconds() + 0.005,
            OrThrow(backend.GetElapsedSeconds(*start_event, *OrThrow(backend.RecordEvent()))));
}

// Returns how many traces equal to `observed` trigger a replan, or 0 if 1000 do not.
int CountTracesUntilReplan(DriftDetector& detector, const Trace& planned, Trace observed) {
  for (int count = 1; count <= 1000; ++count) {
    observed.timed = detector.NeedsTiming();
    if (detector.ObserveTrace(planned, observed, false)) return count;
  }
  return 0;
}

TEST(DriftDetector, ReplansOnlyForPersistentChange) {
  const Trace planned = MakeChainInput(3, 1, 1, KiB(100)).trace;
  DriftDetector detector(KiB(4));
  EXPECT_EQ(CountTracesUntilReplan(detector, planned, MakeChainInput(3, 1, 1, KiB(101)).trace), 0);
  EXPECT_EQ(CountTracesUntilReplan(detector, planned, MakeChainInput(3, 1, 1, KiB(200)).trace), 3);
  EXPECT_EQ(CountTracesUntilReplan(detector, planned, MakeChainInput(4, 1, 1, KiB(100)).trace), 6);
  EXPECT_EQ(CountTracesUntilReplan(detector, planned, planned), 0);
  EXPECT_EQ(CountTracesUntilReplan(detector, planned, MakeChainInput(3, 1, 1, KiB(10)).trace), 24);
}

TEST(DriftDetector, ReplansIfWarmupWasMuchSlower) {
  DriftDetector detector(KiB(4));
  EXPECT_EQ(CountTracesUntilReplan(detector, MakeChainInput(3, 1, 5).trace,
                                   MakeChainInput(3, 1, 1).trace),
            1);
}

}  // namespace
}  // namespace chunktide
