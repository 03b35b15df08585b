#include "runtime/activation_cache.h"

namespace chunktide {

using CallType = RecordedCall::Type;

ActivationCache::ActivationCache(RuntimeContext& context)
    : context_(context), chunks_(context.chunks) {
  // The oldest region would occupy its memory for the longest time.
  chunks_.allocator().SetReclaimCallback(
      [this] { return !retained_.empty() && RemoveRetained(retained_.begin()->first) != nullptr; });
}

// Plans are built from timed micro-batches, which must include the cost of recomputation.
bool ActivationCache::ShouldRetainActivations() const {
  const MutexLock lock(context_.mutex);
  return context_.tracer.recording() && !context_.tracer.timing() &&
         context_.executor.FindRetainedSaveEvent() != nullptr;
}

absl::StatusOr<CheckpointInput> ActivationCache::SaveInput(const void* data, Bytes size,
                                                           RegionActivations region) {
  const RuntimeCallGuard guard(context_);
  CT_RETURN_IF_ERROR(context_.BeginAccess(/*training=*/true));
  const TraceEvent* planned = context_.executor.FindRetainedSaveEvent();
  if (region.owner != nullptr && region.size == Bytes() && planned != nullptr) {
    // Measuring activations would free them, so assume that they are proportional to the input.
    region.size =
        planned->retainable_bytes.ScaleBy(size.ToDouble() / static_cast<double>(planned->size));
  }
  const CheckpointInput input{context_.inputs.Add(size), context_.tracer.micro_batch(),
                              next_sequence_number_++, region.size};
  if (auto owner = std::move(region.owner); owner != nullptr && region.size > Bytes()) {
    AddRetainedBytes(region.size);
    retained_[input.sequence_number] = {region.size, std::move(owner)};
  }
  const BufferId buffer = input.buffer;
  absl::Status status = chunks_.RunInline({{buffer, Tier::kDevice, Access::kOverwrite}}, [&] {
    return context_.backend.Launch(
        Stream::kCompute, CopyArgs{chunks_.buffer(buffer).data(Tier::kDevice), data, size});
  });
  if (!status.ok()) {
    context_.inputs.Remove(input);
    RemoveRetained(input.sequence_number);
    return status;
  }
  const auto position = context_.executor.MatchEvent(EventType::kSave, input.item);
  {
    const BufferGuard buffer_guard(chunks_, buffer);
    context_.executor.IssuePrefetches();
  }
  context_.executor.OnRelease(position, buffer);
  context_.tracer.RecordEvent(EventType::kSave, input.item, size.count(), region.size);
  if (region.size > Bytes()) context_.tracer.RecordCall(CallType::kRegion, 0, region.size.count());
  context_.tracer.RecordCall(CallType::kSaveInput, input.sequence_number, size.count());
  return input;
}

absl::StatusOr<std::shared_ptr<ActivationOwner>> ActivationCache::RestoreInput(
    const CheckpointInput& input, void* data) {
  const RuntimeCallGuard guard(context_);
  CT_RETURN_IF_ERROR(context_.BeginAccess(/*training=*/false));
  const BufferGuard buffer_guard(chunks_, input.buffer);
  // An input from an earlier micro-batch is not part of this one's trace.
  const bool traced = input.micro_batch == context_.tracer.micro_batch();
  if (traced) context_.executor.MatchEvent(EventType::kUse, input.item);
  context_.miss_count += chunks_.buffer(input.buffer).data(Tier::kDevice) == nullptr ? 1 : 0;
  CT_RETURN_IF_ERROR(chunks_.Fetch(input.buffer, Tier::kDevice, context_.executor.now()));
  context_.executor.IssuePrefetches();
  CT_RETURN_IF_ERROR(chunks_.RunInline({{input.buffer, Tier::kDevice, Access::kRead}}, [&] {
    const ManagedBuffer& buffer = chunks_.buffer(input.buffer);
    return context_.backend.Launch(Stream::kCompute,
                                   CopyArgs{data, buffer.data(Tier::kDevice), buffer.size});
  }));
  if (traced) context_.tracer.RecordEvent(EventType::kUse, input.item, 0);
  context_.tracer.RecordCall(CallType::kRestoreInput, input.sequence_number);
  if (input.retainable_bytes == Bytes()) return nullptr;

  RegionActivations region = ExtractRetained(input.sequence_number);
  restored_bytes_ += region.size;
  context_.tracer.SetRecomputing(true);
  return std::move(region.owner);
}

void ActivationCache::EndRecompute() {
  const RuntimeCallGuard guard(context_);
  const bool was_retained = restored_bytes_ > Bytes();
  ResetRecompute();
  context_.tracer.RecordCall(CallType::kRecomputed, 0, was_retained ? 1 : 0);
}

void ActivationCache::ResetRecompute() {
  context_.tracer.SetRecomputing(false);
  AddRetainedBytes(-std::exchange(restored_bytes_, Bytes()));
}

void ActivationCache::DiscardInput(const CheckpointInput& input) {
  std::shared_ptr<ActivationOwner> owner;  // Destroyed after the mutex is unlocked.
  const RuntimeCallGuard guard(context_);
  context_.inputs.Remove(input);
  owner = RemoveRetained(input.sequence_number);
  context_.tracer.RecordCall(CallType::kFreeInput, input.sequence_number);
}

RegionActivations ActivationCache::ExtractRetained(int64_t sequence_number) {
  const auto entry = retained_.extract(sequence_number);
  return entry ? std::move(entry.mapped()) : RegionActivations();
}

std::shared_ptr<ActivationOwner> ActivationCache::RemoveRetained(int64_t sequence_number) {
  RegionActivations region = ExtractRetained(sequence_number);
  AddRetainedBytes(-region.size);
  return std::move(region.owner);
}

void ActivationCache::AddRetainedBytes(Bytes change) {
  if (change != Bytes()) context_.tracer.SetRetainedBytes(retained_bytes_ += change);
}

}  // namespace chunktide
