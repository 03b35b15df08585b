#pragma once

#include "backend/backend.h"
#include "backend/job_simulator.h"
#include "kernel/sizes.h"

namespace chunktide {

// A machine that consists only of a clock and two budgets. Its allocations have no memory, and its
// jobs are timed instead of run. An engine on it makes the same decisions as on the real machine,
// at any size, but its state cannot be read or written. Single-threaded.
class SimulatedBackend final : public Backend {
 public:
  SimulatedBackend(const Options& options, const MachineBandwidths& bandwidths)
      : Backend(options, AllocateDummy, AllocateDummy), simulator_(bandwidths) {}

  // A non-null address that must not be dereferenced.
  static std::byte* GetDummyAddress() {
    alignas(64) static std::byte dummy;
    return &dummy;
  }

  std::string name() const override { return "a simulated device"; }
  JobSimulator* simulator() override { return &simulator_; }
  double GetTime() const override { return simulator_.now(); }
  absl::Status Launch(Stream /*stream*/, const StreamOperation& operation) override {
    const Bytes traffic = std::visit([](const auto& args) { return CountBytes(args); }, operation);
    simulator_.Advance(traffic.ToDouble() / simulator_.bandwidths().device_update);
    return absl::OkStatus();
  }

 private:
  static absl::StatusOr<Allocation> AllocateDummy(Bytes size) {
    return Allocation(GetDummyAddress(), size, +[](std::byte* /*data*/) {});
  }
  static Bytes CountBytes(const CopyArgs& args) { return args.size * 2; }
  static Bytes CountBytes(const ZeroArgs& args) { return args.size; }
  static Bytes CountBytes(const auto& args) { return GetTraffic(args); }

  JobSimulator simulator_;
};

}  // namespace chunktide
