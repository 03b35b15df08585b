#pragma once

#include <c10/cuda/CUDAStream.h>

#include "engine/comm_backend.h"

namespace chunktide {

class NcclCommBackend final : public CommBackend {
 public:
  // All ranks must construct it together. `is_gpu_shared`: several ranks use `device`.
  NcclCommBackend(const C10dCollectives& collectives, c10::DeviceIndex device, bool is_gpu_shared);
  // A shutdown would wait for ranks that may have exited. No collective is in flight by now.
  ~NcclCommBackend() override { group_->abort(); }

  c10::Device device() const override { return stream_.device(); }
  void RunCollective(LaunchFunction launch, absl::FunctionRef<void()> on_idle) override;
  // Orders each later collective after the work that is already enqueued on `stream`.
  void SetStream(c10::cuda::CUDAStream stream) { stream_ = stream; }

 private:
  std::chrono::milliseconds timeout_;
  c10::cuda::CUDAStream stream_;
  c10::intrusive_ptr<c10d::Backend> group_;
};

}  // namespace chunktide
