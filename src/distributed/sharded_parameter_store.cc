#include "distributed/sharded_parameter_store.h"

#include <format>
#include <numeric>

#include "base/checksum.h"
#include "base/system.h"
#include "distributed/one_bit.h"
#include "kernel/cpu.h"

namespace chunktide {
namespace {

using enum CollectiveRequest::Type;

template <typename Tag>
int32_t ToRequestId(Id<Tag> id) {
  return static_cast<int32_t>(id.index());
}

bool IsWeight(Part part) { return part == Part::kValue || part == Part::kMaster; }

// Places the unsharded moment buffers on the host, and returns what they and the unsharded
// gradients take.
UnplannedMemory PlaceUnshardedBuffers(RuntimeContext& context) {
  const bool stores_compression_errors = GetOptimizer(context.config.rule).compresses_momentum;
  UnplannedMemory memory;
  for (const ChunkGroupId shard : context.sharding.chunk_group_ids()) {
    const ChunkGroupId group = context.sharding.GetUnshardedId(shard);
    const auto get_size = [&](StateType type) {
      if (!context.state.layout().groups()[shard].trainable) return Bytes();
      return RoundUp(context.state.GetBuffer(group, type).size, GetPageSize());
    };
    for (const StateType type : {StateType::kMoment1, StateType::kMoment2}) {
      context.state.SetPreferredTier(group, type, Tier::kHost);
      if (stores_compression_errors) memory.host_bytes += get_size(type);
    }
    memory.gradient_groups.push_back(group);
    if (context.sharding.accumulates_locally()) {
      memory.gradient_bytes += get_size(StateType::kGradient);
    }
  }
  return memory;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Runtime>> CreateRuntime(Backend& backend, const TensorSpecs& tensors,
                                                       const Config& config,
                                                       const RuntimeOptions& options,
                                                       Collectives* collectives) {
  const RankInfo rank_info = collectives != nullptr ? collectives->rank_info() : RankInfo();
  const auto make_store = [&](RuntimeContext& context) -> std::unique_ptr<ParameterStore> {
    if (rank_info.world_size == 1) return std::make_unique<LocalParameterStore>(context);
    return std::make_unique<ShardedParameterStore>(context, *collectives);
  };
  auto runtime =
      std::make_unique<Runtime>(backend, tensors, config, options, rank_info, make_store);
  CT_RETURN_IF_ERROR(runtime->Prepare());
  return runtime;
}

ShardedParameterStore::ShardedParameterStore(RuntimeContext& context, Collectives& collectives)
    : context_(context),
      communicator_(collectives, context.chunks.jobs(), context.config.reports.each_collective),
      has_gradient_(context.tensors.size()) {
  context.plan_manager.set_unplanned_memory(PlaceUnshardedBuffers(context));
}

absl::Status ShardedParameterStore::ExecuteRequest(CollectiveRequest request) {
  switch (request.type) {
    case kGather:
      return gatherer_.Unshard(ChunkGroupId(request.id), /*retain=*/false);
    case kRead:
      return ExecuteRead(TensorId(request.id), static_cast<Part>(request.part), nullptr);
    case kNorm:
      return AllReduceSquaredNorm().status();
    case kForward:
      scheduler_.StartSchedule(forward_, /*reduce_gradients=*/false);
      return absl::OkStatus();
    default:
      return reducer_.ReduceGradient(TensorId(-request.id), Allocation());
  }
}

absl::StatusOr<std::byte*> ShardedParameterStore::AcquireWeight(TensorId tensor, Access access,
                                                                bool training) {
  if (access == Access::kWrite) CT_RETURN_IF_ERROR(NegotiateWrite(tensor, Part::kValue, {}));
  if (!sharding_.gathers_on_use()) {
    return local_.AcquireWeight(GetModelTensor(tensor), access, training);
  }
  if (const ChunkGroupId group = sharding_.GetChunkGroup(tensor); !gatherer_.IsInUse(group)) {
    CollectiveSchedule& schedule = in_backward_ ? backward_ : forward_;
    if (training || in_backward_) schedule.RecordAccess(CollectiveSchedule::kGather, group.index());
    CT_RETURN_IF_ERROR(context_.RecordFatalError(UnshardGroup(group)));
  }
  return gatherer_.AcquireWeight(tensor);
}

absl::Status ShardedParameterStore::UnshardGroup(ChunkGroupId group) {
  CT_ASSIGN_OR_RETURN(bool unsharded, scheduler_.TryUnshard(group));
  if (!unsharded && !in_backward_ &&
      forward_.FindEntry(CollectiveSchedule::kGather, group.index(), 0) == 0) {
    CT_RETURN_IF_ERROR(negotiator_.SubmitRequest({kForward}));
    CT_ASSIGN_OR_RETURN(unsharded, scheduler_.TryUnshard(group));
  }
  if (unsharded) return absl::OkStatus();
  return negotiator_.SubmitRequest({kGather, ToRequestId(group)}, [&] {
    scheduler_.SetUnscheduledGroup(group);
    return gatherer_.Unshard(group, /*retain=*/true);
  });
}

void ShardedParameterStore::ReleaseWeight(TensorId tensor, bool ends_write) {
  // Even a disagreement is fatal, since the write cannot be undone. The next call reports it.
  if (ends_write) {
    LogIfError(context_.RecordFatalError(CommitOperatorWrite(tensor)), "a weight write");
  }
  if (sharding_.gathers_on_use()) return gatherer_.ReleaseWeight(tensor);
  local_.ReleaseWeight(GetModelTensor(tensor), /*ends_write=*/false);
}

// Writes to every rank's shard what an operator has written to the model's weights.
absl::Status ShardedParameterStore::CommitOperatorWrite(TensorId tensor) {
  std::vector<float> values(sharding_.GetElementCount(tensor));
  if (sharding_.gathers_on_use()) {
    const Bytes size = context_.state.GetByteSize(StateType::kWeight, std::ssize(values));
    std::vector<std::byte> weights(size.size());
    CT_RETURN_IF_ERROR(
        context_.chunks.jobs().CopyAndWait({}, {weights.data(), gatherer_.data(tensor), size}));
    ToFloat(context_.config.precision, weights.data(), std::ssize(values), values.data());
  } else {
    CT_RETURN_IF_ERROR(context_.accessor.EndWeightWrite(GetModelTensor(tensor)));
    CT_RETURN_IF_ERROR(local_.ReadTensor(GetModelTensor(tensor), Part::kValue, values.data()));
  }
  return WriteOnAllRanks(tensor, Part::kValue, std::move(values));
}

absl::Status ShardedParameterStore::BeginBackward(bool is_last_micro_batch, bool variance_frozen) {
  compress_momentum_ = variance_frozen;
  reduce_gradients_ = !compress_momentum_ && (is_last_micro_batch || !sharding_.defers_reduction());
  CT_RETURN_IF_ERROR(negotiator_.SubmitRequest({kBackward, reduce_gradients_ ? 1 : 0}));
  in_backward_ = true;
  scheduler_.StartSchedule(backward_, reduce_gradients_ && context_.config.distribution.overlap);
  return absl::OkStatus();
}

absl::Status ShardedParameterStore::AddGradient(TensorId tensor, Allocation gradient) {
  has_gradient_[tensor.index()] = 1;
  backward_.RecordAccess(CollectiveSchedule::kReduce, tensor.index());
  if (compress_momentum_) return local_.AddGradient(tensor, std::move(gradient));
  if (!reduce_gradients_ || !context_.config.distribution.overlap) {
    return reducer_.AccumulateLocally(tensor, std::move(gradient));
  }
  CT_ASSIGN_OR_RETURN(const bool scheduled,
                      context_.RecordFatalError(scheduler_.TryReduce(tensor, gradient)));
  if (scheduled) return absl::OkStatus();
  // The id is negated so that later tensors are selected first, in the order of backward.
  return negotiator_.SubmitRequest({kReduce, -ToRequestId(tensor)}, [&] {
    return reducer_.ReduceGradient(tensor, std::move(gradient));
  });
}

absl::Status ShardedParameterStore::FinalizeBackward() {
  in_backward_ = false;
  CT_RETURN_IF_ERROR(negotiator_.SubmitRequest({kEndBackward}));
  return context_.RecordFatalError(ReduceAndMergeSchedules());
}

absl::Status ShardedParameterStore::ReduceAndMergeSchedules() {
  scheduler_.SetUnscheduledGroup(std::nullopt);
  if (reduce_gradients_) CT_RETURN_IF_ERROR(reducer_.ReduceAccumulated());
  CT_RETURN_IF_ERROR(communicator_.AllReduceOr(has_gradient_));
  for (const TensorId tensor : sharding_.tensor_ids()) {
    if (!HasGradient(tensor)) local_.DropGradient(tensor);  // Every rank contributed zeros.
  }
  for (CollectiveSchedule* schedule : {&forward_, &backward_}) {
    if (schedule == &forward_ && !sharding_.gathers_on_use()) continue;
    CT_ASSIGN_OR_RETURN(const auto required_by_rank,
                        communicator_.AllGatherLists(schedule->TakeRequiredEntries()));
    schedule->MergeEntries(required_by_rank);
  }
  return absl::OkStatus();
}

void ShardedParameterStore::DropGradient(TensorId tensor) {
  has_gradient_[tensor.index()] = 0;
  local_.DropGradient(tensor);
  local_.DropGradient(sharding_.GetUnshardedId(tensor));
}

void ShardedParameterStore::DiscardGradients() {
  // Peer ranks then fail at the end of their backward, and discard their gradients too.
  if (std::exchange(in_backward_, false)) {
    LogIfError(negotiator_.SubmitRequest({kAbortBackward}), "aborting a backward");
  }
  if (context_.fatal_status.ok()) {
    LogIfError(context_.RecordFatalError(reducer_.WaitForReductions()), "waiting for reductions");
  }
  std::ranges::fill(has_gradient_, 0);
  backward_.TakeRequiredEntries();
  local_.DiscardGradients();
}

absl::StatusOr<double> ShardedParameterStore::AllReduceSquaredNorm() {
  CT_RETURN_IF_ERROR(reducer_.ReduceAccumulated());
  CT_ASSIGN_OR_RETURN(const double local_norm, local_.ComputeSquaredNorm());
  if (!sharding_.is_sharded() && !compress_momentum_) return local_norm;
  CT_ASSIGN_OR_RETURN(const auto norms, communicator_.AllGather<double>({local_norm}));
  // For gradients that are never reduced, use the mean of the ranks' squared norms. Each gradient
  // was divided by the world size.
  return std::accumulate(norms.begin(), norms.end(), 0.0) *
         (compress_momentum_ ? communicator_.world_size() : 1);
}

absl::StatusOr<double> ShardedParameterStore::ComputeSquaredNorm() {
  absl::StatusOr<double> squared_norm;
  CT_RETURN_IF_ERROR(negotiator_.SubmitRequest({kNorm}, [&] {
    squared_norm = AllReduceSquaredNorm();
    return squared_norm.status();
  }));
  return squared_norm;
}

absl::StatusOr<double> ShardedParameterStore::BeginStep() {
  // Ranks that dropped different gradients would issue different collectives.
  const uint32_t checksum = ComputeCrc32c(has_gradient_.data(), Bytes(std::ssize(has_gradient_)));
  CT_RETURN_IF_ERROR(negotiator_.SubmitRequest({kStep, static_cast<int32_t>(checksum)}));
  scheduler_.SetUnscheduledGroup(std::nullopt);
  return context_.RecordFatalError(AllReduceSquaredNorm());
}

absl::Status ShardedParameterStore::ScheduleUpdates(GetHyperparameters get_group,
                                                    StepSettings settings) {
  settings.momentum_given = settings.variance_frozen;
  absl::Status status = context_.RecordFatalError(ScheduleShardUpdates(get_group, settings));
  std::ranges::fill(has_gradient_, 0);
  return status;
}

absl::Status ShardedParameterStore::ScheduleShardUpdates(GetHyperparameters get_group,
                                                         const StepSettings& settings) {
  for (const TensorId tensor : sharding_.tensor_ids()) {
    if (!settings.momentum_given || !HasGradient(tensor)) continue;
    CT_RETURN_IF_ERROR(
        AllReduceCompressedMomentum(context_, communicator_, tensor, get_group(tensor).beta1,
                                    settings.gradient_scale * communicator_.world_size()));
  }
  // Only now does this rank have a gradient for every tensor that it will update.
  CT_RETURN_IF_ERROR(context_.accessor.PrepareUpdates());
  CT_RETURN_IF_ERROR(local_.ScheduleUpdates(get_group, settings));
  if (context_.optimizer.traits().uses_trust_ratio && sharding_.is_sharded()) {
    CT_ASSIGN_OR_RETURN(auto norms, context_.optimizer.ComputeShardNorms(context_.executor.now()));
    norms.resize(has_gradient_.size());
    CT_ASSIGN_OR_RETURN(const auto norms_by_rank, communicator_.AllGatherLists(std::move(norms)));
    context_.optimizer.ApplyTrustRatios(norms_by_rank);
  }
  if (!sharding_.keeps_unsharded_weights()) return absl::OkStatus();
  // All are issued now, so that one rank can later run the model without its peers.
  for (const ChunkGroupId group : sharding_.chunk_group_ids()) {
    const auto is_updated = [this](TensorId tensor) { return HasGradient(tensor); };
    if (std::ranges::none_of(sharding_.layout().groups()[group].tensors, is_updated)) continue;
    CT_RETURN_IF_ERROR(gatherer_.GatherUpdatedWeights(group));
  }
  return absl::OkStatus();
}

absl::Status ShardedParameterStore::AllGatherWeights() {
  if (!sharding_.keeps_unsharded_weights()) return absl::OkStatus();
  for (const ChunkGroupId group : sharding_.chunk_group_ids()) {
    CT_RETURN_IF_ERROR(context_.RecordFatalError(gatherer_.GatherUpdatedWeights(group)));
  }
  return absl::OkStatus();
}

absl::Status ShardedParameterStore::ReadTensor(TensorId tensor, Part part, float* values) {
  if (part == Part::kValue && !sharding_.gathers_on_use()) {
    return local_.ReadTensor(GetModelTensor(tensor), part, values);
  }
  if (!sharding_.is_sharded() && part != Part::kGradient) {
    return local_.ReadTensor(tensor, part, values);
  }
  return negotiator_.SubmitRequest({kRead, ToRequestId(tensor), static_cast<int32_t>(part)},
                                   [&] { return ExecuteRead(tensor, part, values); });
}

absl::Status ShardedParameterStore::ExecuteRead(TensorId tensor, Part part, float* values) {
  if (part == Part::kGradient) CT_RETURN_IF_ERROR(reducer_.ReduceAccumulated());
  if (!sharding_.is_sharded()) {
    return values != nullptr ? local_.ReadTensor(tensor, part, values) : absl::OkStatus();
  }
  std::vector<float> shard(sharding_.GetShardStride(tensor));
  CT_RETURN_IF_ERROR(local_.ReadTensor(tensor, part, shard.data()));
  CT_ASSIGN_OR_RETURN(const auto unsharded, communicator_.AllGather<float>(shard, "read"));
  if (values != nullptr) std::copy_n(unsharded.begin(), sharding_.GetElementCount(tensor), values);
  return absl::OkStatus();
}

absl::Status ShardedParameterStore::WriteTensor(TensorId tensor, Part part, const float* values) {
  if (IsWeight(part) && gatherer_.IsInUse(sharding_.GetChunkGroup(tensor))) {
    return MakeError(ErrorKind::kRecoverable,
                     std::format("cannot write {} while it is in use: at stage 3, only an operator "
                                 "or its data pointer can write it then",
                                 context_.tensors[tensor].name));
  }
  return WriteOnAllRanks(tensor, part, {values, values + sharding_.GetElementCount(tensor)});
}

absl::Status ShardedParameterStore::LoadWeight(TensorId tensor, const void* weights,
                                               Tier /*source*/) {
  std::vector<float> values(sharding_.GetElementCount(tensor));
  ToFloat(context_.config.precision, weights, std::ssize(values), values.data());
  return WriteOnAllRanks(tensor, Part::kMaster, std::move(values));
}

absl::Status ShardedParameterStore::NegotiateWrite(TensorId tensor, Part part,
                                                   std::span<float> values) {
  CT_RETURN_IF_ERROR(
      negotiator_.SubmitRequest({kWrite, ToRequestId(tensor), static_cast<int32_t>(part)}));
  scheduler_.SetUnscheduledGroup(std::nullopt);
  CT_RETURN_IF_ERROR(context_.RecordFatalError(reducer_.WaitForReductions()));
  const Bytes size = GetByteSize(values);
  return context_.RecordFatalError(communicator_.BroadcastIfDifferent(values.data(), size));
}

absl::Status ShardedParameterStore::WriteOnAllRanks(TensorId tensor, Part part,
                                                    std::vector<float> values) {
  CT_RETURN_IF_ERROR(NegotiateWrite(tensor, part, values));
  const float* shard = values.data() + sharding_.GetLocalShard(tensor).begin;
  CT_RETURN_IF_ERROR(context_.RecordFatalError(local_.WriteTensor(tensor, part, shard)));
  const TensorId unsharded = sharding_.GetUnshardedId(tensor);
  if (part == Part::kGradient) {
    has_gradient_[tensor.index()] = 1;
    local_.DropGradient(unsharded);
  }
  if (!sharding_.keeps_unsharded_weights() || !IsWeight(part)) return absl::OkStatus();
  // The unsharded weights must be rounded as the shards are.
  return context_.RecordFatalError(
      part == Part::kMaster ? context_.accessor.WriteRoundedWeight(unsharded, values.data())
                            : context_.accessor.Write(unsharded, part, 1, values.data()));
}

// Prefetched all-gathers wait for peer ranks that may not have issued them yet.
absl::Status ShardedParameterStore::FlushCollectives() {
  if (!context_.fatal_status.ok()) return absl::OkStatus();
  return context_.RecordFatalError(scheduler_.FinishSchedule());
}

}  // namespace chunktide
