#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <memory>
#include <string>

#include "backend/backend.h"

namespace chunktide {

// OK, or an error that names `action`.
absl::Status ToStatus(cudaError_t error, const char* action);

class CudaBackend final : public Backend {
 public:
  // `device_source` must order its memory by `compute`, which the caller owns.
  static absl::StatusOr<std::unique_ptr<CudaBackend>> Create(int device, cudaStream_t compute,
                                                             const Options& options,
                                                             MemorySource device_source);
  ~CudaBackend() override;

  std::string name() const override { return name_; }
  absl::Status Launch(Stream stream, const StreamOperation& operation) override;
  std::unique_ptr<ProfilerRange> Annotate(const char* name) override;
  cudaStream_t handle(Stream stream) const { return streams_[static_cast<size_t>(stream)]; }
  absl::StatusOr<std::shared_ptr<const Event>> RecordEvent() override;
  absl::Status WaitForEvent(Stream stream, const Event& event) override;
  absl::Status Synchronize(Stream stream) override;
  absl::StatusOr<double> GetElapsedSeconds(const Event& start, const Event& end) override;

 private:
  static constexpr auto kWorkerStreamCount = static_cast<size_t>(Stream::kCompute);

  CudaBackend(int device, const Options& options, MemorySource device_source)
      : Backend(options, std::move(device_source)), device_(device) {}
  absl::Status CreateStreams(cudaStream_t compute);
  absl::StatusOr<Allocation> Pin(Allocation& mapping) override;

  // Runs `call(stream)` with our device current on this thread.
  template <typename Call>
  absl::Status RunOnDevice(Stream stream, const char* action, Call call);

  const int device_;
  std::string name_;
  std::array<cudaStream_t, kWorkerStreamCount + 1> streams_{};
  std::array<cudaEvent_t, kWorkerStreamCount> idle_events_{};  // The workers block on these.
};

}  // namespace chunktide
