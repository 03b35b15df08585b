#pragma once

#include <array>
#include <cstdint>

#include "base/bytes.h"

namespace chunktide {

// One call from the model to the engine, with the model's memory and compute until the next call.
// Unlike a TraceEvent it identifies a tensor, so it is valid for any chunk size.
struct RecordedCall {
  enum class Type : uint8_t {
    kAcquire,       // id: a tensor. size: 1 if a backward will follow.
    kRelease,       // id: a tensor.
    kSaveInput,     // id: a checkpoint input's sequence number. size: its bytes.
    kRestoreInput,  // id: that sequence number.
    kFreeInput,     // id: that sequence number.
    kBackward,
    kGradient,  // id: a tensor.
    kEndBackward,
    kStep,        // size: 1 if it was skipped.
    kDiscard,     // Discards the gradients of the current step.
    kRegion,      // The next call saves a region's first input. size: its retainable bytes.
    kRecomputed,  // The restored region is ready for its backward. size: 1 if it was retained.
  };
  // As stored in trace files.
  static constexpr std::array kTypeNames = {"hold",   "release",  "save",     "restore",
                                            "forget", "backward", "gradient", "end_backward",
                                            "step",   "discard",  "region",   "recomputed"};

  bool HasTensorId() const {
    return type == Type::kAcquire || type == Type::kRelease || type == Type::kGradient;
  }

  Type type = Type::kAcquire;
  int64_t id = 0;
  int64_t size = 0;
  Bytes activations;        // At the time of the call.
  Bytes peak_activations;   // Until the next call.
  int64_t nanoseconds = 0;  // Compute time until the next call.
  Bytes retained_bytes;     // The retained part of the activations, after the call.
};

}  // namespace chunktide
