#pragma once

#include <cstdlib>

#include "backend/backend.h"

namespace chunktide {

// A backend that emulates the device in RAM. Each stream runs on the calling thread, so copies are
// as asynchronous as the workers that launch them.
class HostBackend : public Backend {
 public:
  explicit HostBackend(const Options& options, MemorySource device_source = AllocateAligned)
      : Backend(options, std::move(device_source)) {}

  static absl::StatusOr<Allocation> AllocateAligned(Bytes size) {
    auto* data = static_cast<std::byte*>(std::aligned_alloc(64, size.size()));
    if (data == nullptr) return absl::UnavailableError("cannot allocate " + ToString(size));
    return Allocation(data, size, std::free);
  }

  std::string name() const override { return "an emulated device"; }
  bool shares_cores() const override { return true; }
  absl::Status Launch(Stream stream, const StreamOperation& operation) override {
    RunOnCpu(GetExecutor(stream), operation);
    return absl::OkStatus();
  }

 protected:
  virtual ParallelExecutor& GetExecutor(Stream /*stream*/) { return thread_pool(); }
};

}  // namespace chunktide
