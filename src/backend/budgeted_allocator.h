#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "base/bytes.h"
#include "base/mutex.h"

namespace chunktide {

// Owns memory in any tier, and frees it on destruction.
class Allocation {
 public:
  using Deleter = std::move_only_function<void(std::byte*)>;

  Allocation() = default;
  Allocation(std::byte* data, Bytes size, Deleter deleter)
      : data_(data, std::move(deleter)), size_(size) {}

  explicit operator bool() const { return data_ != nullptr; }
  std::byte* data() const { return data_.get(); }
  Bytes size() const { return data_ ? size_ : Bytes(); }

 private:
  std::unique_ptr<std::byte, Deleter> data_;
  Bytes size_;
};

// A kOutOfBudget error means that freeing other buffers may help.
using MemorySource = std::function<absl::StatusOr<Allocation>(Bytes)>;

// Enforces one tier's budget, which covers both the buffers that it allocates and the activations
// that a wrapper of the model's allocator charges to it. Allocations must not outlive it.
// Thread-safe.
class BudgetedAllocator {
 public:
  // Buffer sizes are rounded up to a multiple of `granularity`.
  BudgetedAllocator(Bytes capacity, Bytes granularity, MemorySource source)
      : capacity_(capacity), granularity_(granularity), source_(std::move(source)) {}

  // Returns uninitialized memory, or kOutOfBudget if `size` would exceed the capacity.
  absl::StatusOr<Allocation> Allocate(Bytes size);

  // Each changes the accounting until the result is destroyed. Track counts `memory`, which did not
  // come from Allocate, as a buffer.
  Allocation Track(Allocation memory) { return Account(std::move(memory), 1, 0); }
  Allocation ReclassifyAsBuffer(Allocation memory) { return Account(std::move(memory), 1, -1); }
  Allocation ReclassifyAsActivation(Allocation memory) { return Account(std::move(memory), -1, 1); }

  // Returns false and charges nothing if `size` would exceed the capacity.
  bool TryChargeActivation(Bytes size);
  // For memory that is already allocated. A negative `size` records a free.
  void ChargeActivation(Bytes size);
  // Accounts for what was allocated before the wrapper started reporting.
  void SetActivations(Bytes total) { AdjustUsage(Bytes(), total - usage().activations); }

  struct Usage {
    Bytes buffers;
    Bytes activations;
    Bytes total() const { return buffers + activations; }
  };
  Usage usage() const;
  Bytes capacity() const { return capacity_; }
  Bytes free_bytes() const { return capacity_ - usage().total(); }
  Bytes GetFootprint(Bytes size) const { return RoundUp(size, granularity_); }

  // Each returns the maximum since its previous call.
  Bytes ResetPeak();
  Bytes ResetActivationPeak();

 private:
  void AddActivation(Bytes size) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AdjustUsage(Bytes buffers, Bytes activations);
  // Adds the size of `memory`, times each sign, to that usage until the result is destroyed.
  Allocation Account(Allocation memory, int buffer_sign, int activation_sign);
  Allocation Wrap(Allocation memory, Bytes buffers, Bytes activations);

  const Bytes capacity_;
  const Bytes granularity_;
  const MemorySource source_;
  mutable Mutex mutex_;
  Usage usage_ ABSL_GUARDED_BY(mutex_);
  Bytes peak_ ABSL_GUARDED_BY(mutex_);
  Bytes activation_peak_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace chunktide
