#include "runtime/machine_probe.h"

#include <algorithm>
#include <chrono>
#include <numeric>

#include "base/log.h"
#include "base/status.h"

namespace chunktide {
namespace {

// The CPU update's state must exceed the last-level cache. The interconnect needs less.
constexpr Bytes kMaxHostBytes = MiB(512);
constexpr Bytes kMaxDeviceBytes = MiB(128);
constexpr Bytes kMinDeviceBytes = KiB(4);
// A PCIe 4 workstation, for budgets that leave no memory for measuring.
constexpr MachineBandwidths kDefaultBandwidths{.h2d = 22e9,
                                               .d2h = 22e9,
                                               .duplex = 36e9,
                                               .cpu_update = 45e9,
                                               .host_memory = 55e9,
                                               .device_update = 800e9};

struct Workload {
  QueueId queue;
  Bytes bytes;
  StreamOperation operation;
};

absl::Status RunWorkload(Backend& backend, const Workload& workload) {
  if (workload.queue == QueueId::kCpu) {
    RunOnCpu(backend.thread_pool(), workload.operation);
    return absl::OkStatus();
  }
  CT_RETURN_IF_ERROR(backend.Launch(static_cast<Stream>(workload.queue), workload.operation));
  return backend.Synchronize(static_cast<Stream>(workload.queue));
}

// Returns an update whose operands fill `memory`, which contains zeros.
Workload MakeUpdateWorkload(QueueId queue, const Allocation& memory, StateDtypes dtypes,
                            UpdatePhase phase = UpdatePhase::kUpdate) {
  Bytes element_size;
  for (const StateType type : kStateTypes) element_size += GetElementSize(dtypes, type);
  const int64_t count = memory.size() / (element_size * Layout::kAlignment) * Layout::kAlignment;
  std::byte* next = memory.data();
  const auto allocate_array = [&](StateType type) -> void* {
    return std::exchange(next, next + GetElementSize(dtypes, type) * count);
  };
  // Only the traffic matters, so the number of moments selects the rule.
  const KernelRule rule = dtypes.moment_count > 1 ? KernelRule::kAdam : KernelRule::kSgd;
  UpdateArgs args{.dtypes = dtypes,
                  .scalars = {.rule = rule},
                  .element_count = count,
                  .gradient = allocate_array(StateType::kGradient),
                  .weight = allocate_array(StateType::kWeight),
                  .master = allocate_array(StateType::kMaster),
                  .moment1 = static_cast<float*>(allocate_array(StateType::kMoment1)),
                  .moment2 = static_cast<float*>(allocate_array(StateType::kMoment2))};
  args.phase = phase;
  return {queue, GetTraffic(args), args};
}

// Returns the total bytes a second of concurrent `workloads`, as the best of two attempts. Each
// repeats until all have finished once, so that they overlap throughout.
absl::StatusOr<double> MeasureBandwidth(ChunkManager& chunks,
                                        const std::vector<Workload>& workloads) {
  using Clock = std::chrono::steady_clock;
  JobQueue& jobs = chunks.jobs();
  double best = 0;
  for (int attempt = 0; attempt < 2; ++attempt) {
    std::atomic<size_t> finished_count = 0;
    std::vector<double> bandwidths(workloads.size());
    for (size_t i = 0; i < workloads.size(); ++i) {
      jobs.Submit(workloads[i].queue, 0, {}, [&, i] {
        const Clock::time_point start_time = Clock::now();
        int64_t iteration_count = 0;
        do {
          CT_RETURN_IF_ERROR(RunWorkload(chunks.backend(), workloads[i]));
          if (++iteration_count == 1) ++finished_count;
        } while (finished_count < workloads.size() && jobs.GetStatus().ok());
        const double seconds = std::chrono::duration<double>(Clock::now() - start_time).count();
        bandwidths[i] = (workloads[i].bytes * iteration_count).ToDouble() / std::max(seconds, 1e-9);
        return absl::OkStatus();
      });
    }
    CT_RETURN_IF_ERROR(jobs.Drain());
    best = std::max(best, std::accumulate(bandwidths.begin(), bandwidths.end(), 0.0));
  }
  return best;
}

// Returns zeroed device memory, or an empty allocation if too little is free.
absl::StatusOr<Allocation> TryAllocateZeros(ChunkManager& chunks, Bytes max_size) {
  CT_RETURN_IF_ERROR(chunks.jobs().Drain());
  chunks.allocator().ProcessDeferredFrees();
  const Bytes size = std::min(
      {kMaxDeviceBytes, max_size, chunks.allocator().GetAvailableBytes(Tier::kDevice) / 2});
  absl::StatusOr<Allocation> memory =
      size < kMinDeviceBytes ? Allocation() : chunks.allocator().Allocate(Tier::kDevice, size);
  if (size < kMinDeviceBytes || IsOutOfBudget(memory.status())) {
    Log("assuming default bandwidths: cannot measure with a buffer of " + ToString(size));
    return Allocation();
  }
  CT_RETURN_IF_ERROR(memory.status());
  CT_RETURN_IF_ERROR(chunks.jobs().RunInline({}, [&] {
    return chunks.backend().Launch(Stream::kCompute, ZeroArgs{memory->data(), memory->size()});
  }));
  return memory;
}

}  // namespace

absl::StatusOr<double> MeasureDeviceUpdate(ChunkManager& chunks, StateDtypes dtypes,
                                           Bytes state_size) {
  CT_ASSIGN_OR_RETURN(const Allocation state, TryAllocateZeros(chunks, state_size / 8));
  if (!state) return kDefaultBandwidths.device_update;
  return MeasureBandwidth(chunks, {MakeUpdateWorkload(QueueId::kUpdate, state, dtypes)});
}

absl::StatusOr<MachineBandwidths> MeasureMachine(ChunkManager& chunks, StateDtypes dtypes,
                                                 Bytes state_size) {
  BudgetedAllocator& host_allocator = chunks.budget(Tier::kHost);
  MachineBandwidths machine = kDefaultBandwidths;
  CT_ASSIGN_OR_RETURN(machine.device_update, MeasureDeviceUpdate(chunks, dtypes, state_size));
  const Bytes size = std::min({kMaxHostBytes, state_size / 8, host_allocator.free_bytes() / 4});
  CT_ASSIGN_OR_RETURN(const Allocation device, TryAllocateZeros(chunks, size));
  if (!device) return machine;
  CT_ASSIGN_OR_RETURN(const Allocation host,
                      host_allocator.Allocate(std::min(device.size(), size)));
  CT_ASSIGN_OR_RETURN(const Allocation state, host_allocator.Allocate(size));

  const Bytes half = std::min(device.size(), size) / 2;
  const Workload h2d{QueueId::kH2d, half, CopyArgs{device.data(), host.data(), half}};
  const Workload d2h{QueueId::kD2h, half, CopyArgs{host.data() + half, device.data() + half, half}};
  const Workload cpu = MakeUpdateWorkload(QueueId::kCpu, state, dtypes);

  CT_ASSIGN_OR_RETURN(machine.h2d, MeasureBandwidth(chunks, {h2d}));
  CT_ASSIGN_OR_RETURN(machine.d2h, MeasureBandwidth(chunks, {d2h}));
  CT_ASSIGN_OR_RETURN(machine.cpu_update, MeasureBandwidth(chunks, {cpu}));
  if (!chunks.backend().shares_cores()) {
    const Workload master = MakeUpdateWorkload(QueueId::kCpu, state, dtypes, UpdatePhase::kMaster);
    CT_ASSIGN_OR_RETURN(machine.cpu_master_phase, MeasureBandwidth(chunks, {master}));
  }
  CT_ASSIGN_OR_RETURN(const double duplex, MeasureBandwidth(chunks, {h2d, d2h}));
  CT_ASSIGN_OR_RETURN(const double combined, MeasureBandwidth(chunks, {h2d, d2h, cpu}));
  machine.duplex = std::max({duplex, machine.h2d, machine.d2h});
  machine.host_memory =
      std::max({combined, machine.duplex, machine.cpu_update, machine.cpu_master_phase});
  return machine;
}

}  // namespace chunktide
