#include "chunk/chunk_manager.h"

#include <format>

#include "absl/container/inlined_vector.h"
#include "base/status.h"

namespace chunktide {

BufferId ChunkManager::CreateBuffer(Bytes size, bool is_evictable) {
  if (unused_ids_.empty()) unused_ids_.push_back(buffers_.Add({}));
  const BufferId id = unused_ids_.back();
  unused_ids_.pop_back();
  buffers_[id] = {.size = size, .is_evictable = is_evictable};
  return id;
}

void ChunkManager::DestroyBuffer(BufferId id) {
  SetKeepHostAllocation(id, false);
  Discard(id);
  unused_ids_.push_back(id);
}

void ChunkManager::ResizeBuffer(BufferId id, Bytes size) {
  CT_CHECK(!buffers_[id].exists() && buffers_[id].data(Tier::kDevice) == nullptr);
  if (buffers_[id].replicas[Tier::kHost].allocation.size() < size) Free(id, Tier::kHost);
  buffers_[id].size = size;
}

void ChunkManager::SetNextUse(BufferId id, Deadline next_use) {
  const EvictionKey old_key = GetEvictionKey(id);
  buffers_[id].next_use = next_use;
  UpdateEvictionOrder(old_key);
}

void ChunkManager::SetKeepHostAllocation(BufferId id, bool keep) {
  const EvictionKey old_key = GetEvictionKey(id);
  buffers_[id].keeps_host_allocation = keep;
  UpdateEvictionOrder(old_key);
}

void ChunkManager::UpdateEvictionOrder(const EvictionKey& old_key) {
  auto node = eviction_order_.extract(old_key);
  if (node.empty()) return;
  node.value() = GetEvictionKey(std::get<BufferId>(old_key));
  eviction_order_.insert(std::move(node));
}

absl::Status ChunkManager::Allocate(BufferId id, Tier tier) {
  Allocation& allocation = buffers_[id].replicas[tier].allocation;
  if (allocation) return absl::OkStatus();
  const BufferGuard guard(*this, id);
  allocator_.ProcessDeferredFrees(tier);
  if (tier == Tier::kDevice) allocator_.EnforceDeviceLimit(buffers_[id].size);
  CT_ASSIGN_OR_RETURN(allocation, allocator_.Allocate(tier, buffers_[id].size));
  LogAllocation(id, tier, allocation.size());
  if (tier == Tier::kDevice) eviction_order_.insert(GetEvictionKey(id));
  return absl::OkStatus();
}

absl::Status ChunkManager::Fetch(BufferId id, Tier tier, Deadline deadline) {
  ManagedBuffer& buffer = buffers_[id];
  ManagedBuffer::Replica& replica = buffer.replicas[tier];
  if (replica.is_valid) return absl::OkStatus();
  const BufferGuard guard(*this, id);
  CT_RETURN_IF_ERROR(Allocate(id, tier));

  // A buffer without data is zeroed, which only the device and the host can do.
  const Tier origin = buffer.FindValidTier().value_or(std::min(tier, Tier::kHost));
  const ZeroArgs zero{buffer.data(tier), buffer.size};
  JobHandle job;
  if (origin != tier) {
    const Tier source = origin < tier ? GetUpperTier(tier) : GetLowerTier(tier);
    const auto copy = [&](const JobHandle& dependency) {
      return mover_.SubmitCopies(source, tier,
                                 {{buffer.data(tier), buffer.data(source), buffer.size}}, deadline,
                                 {replica.last_access, dependency}, id);
    };
    CT_ASSIGN_OR_RETURN(job, Submit({{id, source, Access::kRead}}, deadline, copy));
  } else if (tier == Tier::kDevice) {
    CT_RETURN_IF_ERROR(jobs_->LaunchInline({replica.last_access}, zero));
  } else {
    job = jobs_->SubmitToCpu(deadline, {replica.last_access}, {zero}, {buffer.size, id});
  }
  replica.is_valid = true;
  replica.last_write = replica.last_access = job;
  return absl::OkStatus();
}

absl::Status ChunkManager::Evict(BufferId id, Tier tier, Deadline deadline) {
  const ManagedBuffer& buffer = buffers_[id];
  if (buffer.use_count > 0 || (tier == Tier::kDevice && !buffer.is_evictable)) {
    return absl::FailedPreconditionError(
        std::format("cannot evict buffer {}: use_count is {} and is_evictable is {}", id.index(),
                    buffer.use_count, buffer.is_evictable));
  }
  if (buffer.is_valid(tier) && !buffer.FindValidTier(/*excluded=*/tier)) {
    CT_RETURN_IF_ERROR(
        Fetch(id, HasLowerTier(tier) ? GetLowerTier(tier) : GetUpperTier(tier), deadline));
  }
  Free(id, tier);
  return absl::OkStatus();
}

void ChunkManager::Discard(BufferId id) {
  CT_CHECK(buffers_[id].use_count == 0);
  for (const Tier tier : kTiers) {
    buffers_[id].replicas[tier].is_valid = false;
    if (tier != Tier::kHost || !buffers_[id].keeps_host_allocation) Free(id, tier);
  }
}

absl::StatusOr<JobHandle> ChunkManager::Submit(BufferAccesses accesses, Deadline deadline,
                                               SubmitFunction submit) {
  absl::InlinedVector<BufferGuard, kStateTypes.size()> guards;
  absl::InlinedVector<JobHandle, kStateTypes.size()> dependencies;
  for (const auto& [id, tier, access] : accesses) {
    guards.emplace_back(*this, id);
    CT_RETURN_IF_ERROR(access == Access::kOverwrite ? Allocate(id, tier)
                                                    : Fetch(id, tier, deadline));
    const ManagedBuffer::Replica& replica = buffers_[id].replicas[tier];
    dependencies.push_back(access == Access::kRead ? replica.last_write : replica.last_access);
  }
  CT_ASSIGN_OR_RETURN(JobHandle job, submit(jobs_->Join(dependencies)));
  for (const BufferAccess& access : accesses) RecordAccess(access, job);
  return job;
}

absl::Status ChunkManager::RunInline(BufferAccesses accesses,
                                     absl::FunctionRef<absl::Status()> function) {
  const auto run = [&](const JobHandle& dependency) -> absl::StatusOr<JobHandle> {
    CT_RETURN_IF_ERROR(jobs_->RunInline({dependency}, function));
    return JobHandle();
  };
  return Submit(accesses, kImmediately, run).status();
}

void ChunkManager::RecordAccess(const BufferAccess& access, const JobHandle& job) {
  ManagedBuffer& buffer = buffers_[access.id];
  ManagedBuffer::Replica& replica = buffer.replicas[access.tier];
  CT_CHECK(replica.allocation);
  replica.last_access = jobs_->Join({replica.last_access, job});
  if (access.access == Access::kRead) return;
  replica.last_write = replica.last_access;
  for (const Tier tier : kTiers) buffer.replicas[tier].is_valid = tier == access.tier;
  if (access.tier == Tier::kDevice && !buffer.keeps_host_allocation) Free(access.id, Tier::kHost);
}

void ChunkManager::Free(BufferId id, Tier tier) {
  if (buffers_[id].data(tier) == nullptr) return;
  ManagedBuffer::Replica replica = std::exchange(buffers_[id].replicas[tier], {});
  LogAllocation(id, tier, -replica.allocation.size());
  if (tier == Tier::kDevice) {
    eviction_order_.erase(GetEvictionKey(id));
    allocator_.RemoveCandidate(id);
  }
  allocator_.DeferFree(tier, std::move(replica.allocation), replica.last_access);
}

void ChunkManager::StartLog() {
  log_.emplace();
  for (const BufferId id : buffers_.ids()) {
    for (const Tier tier : kTiers) {
      const Allocation& allocation = buffers_[id].replicas[tier].allocation;
      if (allocation) LogAllocation(id, tier, allocation.size());
    }
  }
}

void ChunkManager::LogAllocation(BufferId id, Tier tier, Bytes size) {
  if (log_) log_->push_back({backend_.GetTime(), id, tier, size});
}

}  // namespace chunktide
