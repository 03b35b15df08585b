#include "plan/cost_model.h"

#include <algorithm>
#include <deque>

#include "backend/job_simulator.h"

namespace chunktide {
namespace {

using JobId = JobSimulator::JobId;

class CostModel {
 public:
  CostModel(const PlannerInput& input, const LivenessAnalysis& liveness, const Plan& plan,
            const Footprint& footprint)
      : input_(input), liveness_(liveness), plan_(plan), footprint_(footprint) {
    items_.resize(liveness.items().size());
    groups_.resize(input.groups.size());
    for (const ChunkGroupId group : input.groups.ids()) {
      items_[ToItemId(group)].resident = plan.starts_on_device[group];
      groups_[group].jobs = BuildUpdateJobs(plan.offload_modes[group], input.update);
    }
  }

  CostEstimate EstimateStep() && {
    // A micro-batch before the step leaves the gradients' d2h copies in flight, as in the steady
    // state. Two-phase updates delay those copies.
    const int extra_count = input_.micro_batch_count - 1;
    const bool two_phase =
        std::ranges::contains(plan_.offload_modes, offload_mode::kTwoPhaseCpuUpdate);
    if (extra_count == 0 && two_phase) BeginUpdates();
    SimulateMicroBatch(/*accumulate=*/extra_count > 0);
    simulator_.WaitFor(accumulations_[1]);
    CostEstimate step = MeasureCost([this] {
      BeginUpdates();
      SimulateMicroBatch(/*accumulate=*/false);
    });
    if (extra_count > 0) {
      const CostEstimate extra = MeasureCost([this] { SimulateMicroBatch(/*accumulate=*/true); });
      step.seconds += extra.seconds * extra_count;
      step.h2d_bytes += extra.h2d_bytes * extra_count;
      step.d2h_bytes += extra.d2h_bytes * extra_count;
    }
    step.seconds += MeasureCost([this] { simulator_.WaitFor(accumulations_[1]); }).seconds;
    return step;
  }

 private:
  struct ItemState {
    bool resident = false;
    bool dirty = false;
    JobId device_write;  // The last job that writes the replica on the device.
    JobId host_write;
  };
  struct GroupState {
    UpdateJobs jobs;
    bool update_pending = false;
    JobId gradient_write;
    JobId moment_phase;  // Of a two-phase update. The next gradient waits for it.
  };

  CostEstimate MeasureCost(auto simulate) {
    const double start_time = simulator_.now();
    traffic_ = {};
    simulate();
    return {simulator_.now() - start_time, traffic_.h2d_bytes, traffic_.d2h_bytes};
  }

  JobId SubmitJob(QueueId queue, Bytes size, int deadline,
                  std::initializer_list<JobId> dependencies, bool is_master_phase = false) {
    if (queue == QueueId::kH2d) traffic_.h2d_bytes += size;
    if (queue == QueueId::kD2h) traffic_.d2h_bytes += size;
    return simulator_.Submit(queue, size, deadline_base_ + deadline, dependencies, is_master_phase);
  }
  // Submits a d2h copy whose source takes device memory until the copy completes.
  JobId SubmitOffload(Bytes size, int deadline, std::initializer_list<JobId> dependencies) {
    deferred_bytes_ += size;
    deferred_frees_.emplace_back(SubmitJob(QueueId::kD2h, size, deadline, dependencies), size);
    return deferred_frees_.back().first;
  }
  // The mean traffic of an update over steps, some of which do not use `group`.
  Bytes GetExpectedBytes(ChunkGroupId group, Bytes per_element) const {
    return (per_element * input_.groups[group].element_count)
        .ScaleBy(liveness_.GetUseProbability(group));
  }
  // Returns the item whose uses wait for the update of `group`.
  ItemState& GetConsumer(ChunkGroupId group) {
    return items_[ToItemId(input_.groups[group].unsharded_group.value_or(group))];
  }

  void BeginUpdates() {
    for (const ChunkGroupId id : liveness_.first_use_order()) {
      GroupState& group = groups_[id];
      const StatePlacement mode = plan_.offload_modes[id];
      const int deadline = liveness_.GetFirstUse(id);
      const bool is_updated = mode != offload_mode::kFrozen && deadline < input_.trace.size();
      group.update_pending = is_updated && !mode.updates_on_cpu();
      if (!is_updated || !mode.updates_on_cpu()) continue;
      JobId update = group.gradient_write;
      for (const UpdateJob& job : group.jobs) {
        const Bytes size = GetExpectedBytes(id, job.kernel_bytes);
        if (job.phase == UpdatePhase::kMoments) {
          group.moment_phase =
              SubmitJob(QueueId::kCpu, size, liveness_.GetFirstGradient(id), {update});
        } else {
          update =
              SubmitJob(QueueId::kCpu, size, deadline, {update}, job.phase == UpdatePhase::kMaster);
        }
      }
      items_[ToItemId(id)].host_write = update;
      if (ItemState& consumer = GetConsumer(id); consumer.resident) {
        const Bytes size = GetExpectedBytes(id, GetByteSize(input_.update.dtypes.weight));
        consumer.device_write = SubmitJob(QueueId::kH2d, size, deadline, {update});
      }
    }
    next_update_ = 0;
  }

  // Starts staged updates in order, up to the first whose weights are not resident.
  void ContinueUpdates() {
    for (; next_update_ < liveness_.first_use_order().size(); ++next_update_) {
      const ChunkGroupId id = liveness_.first_use_order()[next_update_];
      if (!groups_[id].update_pending || !plan_.offload_modes[id].NeedsStaging()) continue;
      ItemState& item = GetConsumer(id);
      if (!item.resident) return;
      const int deadline = liveness_.GetFirstUse(id);
      Bytes h2d_bytes;
      for (const UpdateJob& job : groups_[id].jobs) h2d_bytes += job.h2d_bytes;
      // The staging ring limits how far h2d copies get ahead of d2h copies.
      item.device_write =
          SubmitJob(QueueId::kH2d, GetExpectedBytes(id, h2d_bytes), deadline,
                    {item.device_write, groups_[id].gradient_write, write_backs_[0]});
      const Bytes d2h_bytes = GetExpectedBytes(id, groups_[id].jobs.back().d2h_bytes);
      write_backs_ = {write_backs_[1],
                      SubmitJob(QueueId::kD2h, d2h_bytes, deadline, {item.device_write})};
    }
  }

  void SimulateMicroBatch(bool accumulate) {
    auto prefetch = plan_.prefetches.begin();
    for (int t = 0; t < input_.trace.size(); ++t) {
      for (; !deferred_frees_.empty(); deferred_frees_.pop_front()) {
        const auto [job, size] = deferred_frees_.front();
        const bool fits = footprint_.device[t] + deferred_bytes_ <= input_.device_capacity;
        if (fits && !simulator_.is_done(job)) break;
        simulator_.WaitFor(job);
        deferred_bytes_ -= size;
      }
      for (; prefetch != plan_.prefetches.end() && prefetch->start == t; ++prefetch) {
        const auto [id, start, use] = *prefetch;
        if (input_.trace.events[use].probability < plan_.min_prefetch_probability) continue;
        FetchItem(items_[id], liveness_.items()[id].size, use);
      }
      ContinueUpdates();
      if (input_.trace.events[t].type == EventType::kGradient) {
        SimulateGradient(t, accumulate);
      } else {
        SimulateUse(t);
      }
    }
    deadline_base_ += input_.trace.size();
  }

  void FetchItem(ItemState& item, Bytes size, int deadline) {
    item.resident = true;
    item.device_write = SubmitJob(QueueId::kH2d, size, deadline, {item.host_write});
  }

  void SimulateUse(int t) {
    const TraceEvent& event = input_.trace.events[t];
    const Bytes size = liveness_.items()[event.item].size;
    ItemState& item = items_[event.item];
    if (event.probability < plan_.min_prefetch_probability && event.type == EventType::kUse &&
        !item.resident) {
      FetchItem(item, size.ScaleBy(event.probability), t);
      ContinueUpdates();
    }
    simulator_.WaitFor(item.device_write);
    item.dirty |= event.type == EventType::kSave;
    if (const ChunkGroupId id(event.item.index());
        liveness_.IsChunkGroup(event.item) && std::exchange(groups_[id].update_pending, false)) {
      // The update takes device time on whichever stream it runs.
      for (const UpdateJob& job : groups_[id].jobs) {
        simulator_.Advance(GetExpectedBytes(id, job.kernel_bytes).ToDouble() /
                           input_.machine.device_update);
      }
      item.dirty = true;
    }
    simulator_.Advance(event.seconds);
    if (!plan_.evict_after[t]) return;
    item.resident = false;
    if (std::exchange(item.dirty, false)) item.host_write = SubmitOffload(size, t, {});
  }

  void SimulateGradient(int t, bool accumulate) {
    const TraceEvent& event = input_.trace.events[t];
    const auto get_size = [&](StateType type) {
      return (GetElementSize(input_.update.dtypes, type) * event.size).ScaleBy(event.probability);
    };
    if (const ChunkGroupId id(event.item.index());
        plan_.offload_modes[id].gradient_tier() == Tier::kHost) {
      const Bytes size = get_size(StateType::kWeight);
      const Bytes accumulated_size = get_size(StateType::kGradient);
      GroupState& group = groups_[id];
      if (accumulate || accumulated_size != size) {
        const JobId copy = SubmitOffload(size, t, {accumulations_[0]});
        group.gradient_write =
            SubmitJob(QueueId::kCpu, size + accumulated_size * (accumulate ? 2 : 1), t,
                      {copy, group.gradient_write, group.moment_phase});
        accumulations_ = {accumulations_[1], group.gradient_write};
      } else {
        group.gradient_write = SubmitOffload(size, t, {group.moment_phase});
      }
    }
    simulator_.Advance(event.seconds);
  }

  const PlannerInput& input_;
  const LivenessAnalysis& liveness_;
  const Plan& plan_;
  const Footprint& footprint_;
  JobSimulator simulator_{input_.machine};
  IdVector<ItemId, ItemState> items_;
  IdVector<ChunkGroupId, GroupState> groups_;
  std::deque<std::pair<JobId, Bytes>> deferred_frees_;
  Bytes deferred_bytes_;
  std::array<JobId, 2> write_backs_;           // The d2h copies of the last two staged updates.
  std::array<JobId, 2> accumulations_;         // The last two gradient accumulations on the host.
  size_t next_update_ = input_.groups.size();  // An index into first_use_order().
  int64_t deadline_base_ = 0;
  CostEstimate traffic_;
};

}  // namespace

CostEstimate EstimateCost(const PlannerInput& input, const LivenessAnalysis& liveness,
                          const Plan& plan, const Footprint& footprint) {
  return CostModel(input, liveness, plan, footprint).EstimateStep();
}

}  // namespace chunktide
