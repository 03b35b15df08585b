#pragma once

#include <map>
#include <memory>

#include "runtime/runtime_context.h"

namespace chunktide {

// Owns a checkpointed region's activations. It may be destroyed with the runtime's mutex locked, so
// its destructor must not call the engine.
struct ActivationOwner {
  virtual ~ActivationOwner() = default;
};

struct RegionActivations {
  Bytes size;                              // Zero if they may not be retained.
  std::shared_ptr<ActivationOwner> owner;  // Null if they have been freed.
};

struct CheckpointInput : CheckpointInputStore::Handle {
  int64_t micro_batch = 0;
  int64_t sequence_number = 0;  // Among all inputs that were ever saved.
  Bytes retainable_bytes;       // Positive for the first input of a region that may be retained.
};

// Stores the inputs of checkpointed regions, and the activations that regions retain. Retained
// activations only save time, so they are freed before any chunk is evicted. Thread-safe.
//
// A region that may be retained passes RegionActivations with its first input: the owner if
// ShouldRetainActivations, and otherwise the size. It restores that input last, which returns the
// owner unless memory ran short. It then acquires the weights of its forward again, even if its
// activations were retained, so that every micro-batch and every rank has the same trace events,
// and calls EndRecompute.
class ActivationCache {
 public:
  explicit ActivationCache(RuntimeContext& context);

  // SaveInput copies device memory, and RestoreInput copies it back. Call DiscardInput either way.
  absl::StatusOr<CheckpointInput> SaveInput(const void* data, Bytes size, RegionActivations region);
  absl::StatusOr<std::shared_ptr<ActivationOwner>> RestoreInput(const CheckpointInput& input,
                                                                void* data);
  void DiscardInput(const CheckpointInput& input);

  bool ShouldRetainActivations() const;
  void EndRecompute();
  // EndRecompute for a caller that has locked the mutex.
  void ResetRecompute();

 private:
  RegionActivations ExtractRetained(int64_t sequence_number);
  std::shared_ptr<ActivationOwner> RemoveRetained(int64_t sequence_number);
  void AddRetainedBytes(Bytes change);

  RuntimeContext& context_;
  ChunkManager& chunks_;
  std::map<int64_t, RegionActivations> retained_;  // By the first input's sequence number.
  Bytes retained_bytes_;
  Bytes restored_bytes_;  // The part of those that the model owns until EndRecompute.
  int64_t next_sequence_number_ = 0;
};

}  // namespace chunktide
