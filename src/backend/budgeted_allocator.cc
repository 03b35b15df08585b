#include "backend/budgeted_allocator.h"

#include <algorithm>
#include <utility>

#include "base/status.h"

namespace chunktide {

absl::StatusOr<Allocation> BudgetedAllocator::Allocate(Bytes size) {
  const Bytes footprint = GetFootprint(size);
  {
    const MutexLock lock(mutex_);
    if (usage_.total() + footprint > capacity_) {
      return MakeError(ErrorKind::kOutOfBudget, "the allocation exceeds the budget");
    }
    usage_.buffers += footprint;
    peak_ = std::max(peak_, usage_.total());
  }
  absl::StatusOr<Allocation> memory = source_(footprint);
  if (memory.ok()) return Wrap(*std::move(memory), footprint, Bytes());
  AdjustUsage(-footprint, Bytes());
  return memory;
}

Allocation BudgetedAllocator::Account(Allocation memory, int buffer_sign, int activation_sign) {
  const Bytes size = memory.size();
  AdjustUsage(size * buffer_sign, size * activation_sign);
  return Wrap(std::move(memory), size * buffer_sign, size * activation_sign);
}

// The result frees `memory`, and then reverses AdjustUsage(buffers, activations).
Allocation BudgetedAllocator::Wrap(Allocation memory, Bytes buffers, Bytes activations) {
  return {memory.data(), memory.size(), [=, this, memory = std::move(memory)](std::byte*) mutable {
            memory = Allocation();
            AdjustUsage(-buffers, -activations);
          }};
}

void BudgetedAllocator::AdjustUsage(Bytes buffers, Bytes activations) {
  const MutexLock lock(mutex_);
  usage_.buffers += buffers;
  usage_.activations += activations;
}

bool BudgetedAllocator::TryChargeActivation(Bytes size) {
  const MutexLock lock(mutex_);
  if (usage_.total() + size > capacity_) return false;
  AddActivation(size);
  return true;
}

void BudgetedAllocator::ChargeActivation(Bytes size) {
  const MutexLock lock(mutex_);
  AddActivation(size);
}

void BudgetedAllocator::AddActivation(Bytes size) {
  usage_.activations += size;
  activation_peak_ = std::max(activation_peak_, usage_.activations);
  peak_ = std::max(peak_, usage_.total());
}

BudgetedAllocator::Usage BudgetedAllocator::usage() const {
  const MutexLock lock(mutex_);
  return usage_;
}

Bytes BudgetedAllocator::ResetPeak() {
  const MutexLock lock(mutex_);
  return std::exchange(peak_, usage_.total());
}

Bytes BudgetedAllocator::ResetActivationPeak() {
  const MutexLock lock(mutex_);
  return std::max(std::exchange(activation_peak_, usage_.activations), usage_.activations);
}

}  // namespace chunktide
