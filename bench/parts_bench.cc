// Microbenchmarks of the engine's components.
#include <benchmark/benchmark.h>

#include "backend/host_backend.h"
#include "backend/simulated_backend.h"
#include "base/throw.h"
#include "chunk/chunk_manager.h"
#include "plan/planner.h"
#include "support/planner_inputs.h"
#include "support/recorded_traces.h"
#include "trace/memory_tracer.h"

namespace chunktide::bench {
namespace {

// Concurrent host-to-device and device-to-host copies of state.range() bytes each.
void MeasureTransfers(benchmark::State& state) {
  HostBackend backend({GiB(1), GiB(1)});
  const std::unique_ptr<JobQueue> jobs = JobQueue::Create(backend);
  AsyncMover mover(backend, *jobs);
  const Bytes size(state.range());
  const Allocation device = OrThrow(backend.budget(Tier::kDevice).Allocate(size * 2));
  const Allocation host = OrThrow(backend.budget(Tier::kHost).Allocate(size * 2));
  for ([[maybe_unused]] const auto iteration : state) {
    OrThrow(jobs->Wait(
        {mover.SubmitCopies(Tier::kHost, Tier::kDevice, {{device.data(), host.data(), size}}, 0, {},
                            {}),
         mover.SubmitCopies(Tier::kDevice, Tier::kHost,
                            {{host.data() + size, device.data() + size, size}}, 0, {}, {})}));
  }
  state.SetBytesProcessed(state.iterations() * 2 * size.count());
}
BENCHMARK(MeasureTransfers)->Range(4 << 10, 64 << 20)->UseRealTime();

// A fetch that evicts, among state.range() chunks of which half fit. No bytes are copied.
void MeasureEvictingFetch(benchmark::State& state) {
  SimulatedBackend backend({MiB(1) * (state.range() / 2), GiB(1000)}, kH100Bandwidths);
  ChunkManager chunks(backend);
  for (int64_t i = 0; i < state.range(); ++i) {
    const BufferId id = chunks.CreateBuffer(MiB(1));
    chunks.SetKeepHostAllocation(id, true);
    OrThrow(chunks.Fetch(id, Tier::kHost, 0));
  }
  int64_t now = 0;
  for ([[maybe_unused]] const auto iteration : state) {
    const BufferId id(now % state.range());
    OrThrow(chunks.Fetch(id, Tier::kDevice, now));
    chunks.SetNextUse(id, -++now);
  }
}
BENCHMARK(MeasureEvictingFetch)->RangeMultiplier(10)->Range(100, 100'000)->Iterations(300'000);

// One trace event in a micro-batch that is not timed (0), is timed (1), or is profiled (2).
void MeasureTracing(benchmark::State& state) {
  constexpr int kEventCount = 1000;
  HostBackend backend({GiB(1), GiB(1)});
  MemoryTracer tracer(backend);
  while (state.KeepRunningBatch(kEventCount)) {
    if (state.range() == 2) OrThrow(tracer.StartCallLog());
    tracer.BeginTrace(/*timed=*/state.range() == 1);
    for (int i = 0; i < kEventCount; ++i) {
      OrThrow(tracer.Pause());
      tracer.RecordRelease(tracer.RecordEvent(EventType::kUse, ItemId(i), 0));
      tracer.RecordCall(RecordedCall::Type::kAcquire, i);
      OrThrow(tracer.Resume());
    }
    benchmark::DoNotOptimize(OrThrow(tracer.EndTrace()));
    benchmark::DoNotOptimize(OrThrow(tracer.TakeCallLog()));
  }
}
BENCHMARK(MeasureTracing)->DenseRange(0, 2);

// The plan search for state.range() chunk groups, with device capacity for a fifth of their state.
void MeasurePlanning(benchmark::State& state) {
  PlannerInput input = MakeChainInput(static_cast<int>(state.range()), 1 << 24, 1e-3, MiB(1));
  input.machine = kH100Bandwidths;
  input.device_capacity = MiB(48) * state.range();
  input.host_capacity = GiB(1) * state.range();
  const LivenessAnalysis liveness(input);
  for ([[maybe_unused]] const auto iteration : state) {
    benchmark::DoNotOptimize(OrThrow(PlanOffloaded(input, liveness)));
  }
  state.SetComplexityN(state.range());
}
BENCHMARK(MeasurePlanning)
    ->RangeMultiplier(10)
    ->Range(100, 10'000)
    ->Unit(benchmark::kMillisecond)
    ->Complexity();

}  // namespace
}  // namespace chunktide::bench
