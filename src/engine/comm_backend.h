#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "absl/functional/function_ref.h"
#include "engine/c10d_collectives.h"

namespace chunktide {

// Runs blocking collectives on a c10d process group. Errors are thrown.
class CommBackend {
 public:
  using LaunchFunction = absl::FunctionRef<c10::intrusive_ptr<c10d::Work>(c10d::Backend&)>;

  virtual ~CommBackend() = default;

  virtual c10::Device device() const = 0;
  // Returns or throws only after the collective has stopped using its buffers. While it waits, it
  // calls `on_wait` about once a second.
  virtual void RunCollective(LaunchFunction launch, absl::FunctionRef<void()> on_wait) = 0;
};

}  // namespace chunktide
