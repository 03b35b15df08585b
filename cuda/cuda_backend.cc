#include "cuda/cuda_backend.h"

#include <nvtx3/nvToolsExt.h>

#include <cstdio>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "cuda/kernels.h"

namespace chunktide {
namespace {

// For destructors, which cannot return an error.
void PrintIfError(cudaError_t error, const char* action) {
  if (error == cudaSuccess || error == cudaErrorCudartUnloading) return;
  std::fprintf(stderr, "chunktide: %s\n", ToStatus(error, action).ToString().c_str());
}

struct CudaEvent : Event {
  cudaEvent_t handle = nullptr;
  ~CudaEvent() override {
    if (handle != nullptr) PrintIfError(cudaEventDestroy(handle), "destroying an event");
  }
};

// Uses start and end, not push and pop, because another thread may end the range.
struct NvtxRange : ProfilerRange {
  explicit NvtxRange(const char* name) : id(nvtxRangeStartA(name)) {}
  ~NvtxRange() override { nvtxRangeEnd(id); }
  nvtxRangeId_t id;
};

cudaError_t LaunchOnGpu(cudaStream_t stream, const CopyArgs& args) {
  return cudaMemcpyAsync(args.destination, args.source, args.size.size(), cudaMemcpyDefault,
                         stream);
}

cudaError_t LaunchOnGpu(cudaStream_t stream, const ZeroArgs& args) {
  return cudaMemsetAsync(args.destination, 0, args.size.size(), stream);
}

cudaEvent_t GetHandle(const Event& event) { return static_cast<const CudaEvent&>(event).handle; }

}  // namespace

absl::Status ToStatus(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();  // Otherwise the model's next launch would report it as its own.
  return absl::InternalError(
      absl::StrCat("CUDA failed while ", action, ": ", cudaGetErrorString(error)));
}

template <typename Call>
absl::Status CudaBackend::RunOnDevice(Stream stream, const char* action, Call call) {
  int current = 0;
  CT_RETURN_IF_ERROR(ToStatus(cudaGetDevice(&current), action));
  if (current != device_) CT_RETURN_IF_ERROR(ToStatus(cudaSetDevice(device_), action));
  absl::Status status = ToStatus(call(streams_[static_cast<size_t>(stream)]), action);
  // Workers keep our device. Restoring the previous one would create a context on device 0.
  if (current != device_ && stream == Stream::kCompute) {
    status.Update(ToStatus(cudaSetDevice(current), action));
  }
  return status;
}

absl::StatusOr<std::unique_ptr<CudaBackend>> CudaBackend::Create(int device, cudaStream_t compute,
                                                                 const Options& options,
                                                                 MemorySource device_source) {
  std::unique_ptr<CudaBackend> backend(new CudaBackend(device, options, std::move(device_source)));
  CT_RETURN_IF_ERROR(backend->CreateStreams(compute));
  return backend;
}

absl::Status CudaBackend::CreateStreams(cudaStream_t compute) {
  cudaDeviceProp properties{};
  CT_RETURN_IF_ERROR(
      ToStatus(cudaGetDeviceProperties(&properties, device_), "reading the device's name"));
  name_ = properties.name;
  streams_.back() = compute;
  for (size_t i = 0; i < kWorkerStreamCount; ++i) {
    CT_RETURN_IF_ERROR(RunOnDevice(Stream::kCompute, "creating a stream", [&](cudaStream_t) {
      // The compute stream waits for updates, so they have priority over its queued blocks.
      const cudaError_t error =
          cudaStreamCreateWithPriority(&streams_[i], cudaStreamNonBlocking, /*priority=*/-1);
      constexpr unsigned kFlags = cudaEventBlockingSync | cudaEventDisableTiming;
      return error != cudaSuccess ? error : cudaEventCreateWithFlags(&idle_events_[i], kFlags);
    }));
  }
  return absl::OkStatus();
}

CudaBackend::~CudaBackend() {
  for (size_t i = 0; i < kWorkerStreamCount; ++i) {
    if (idle_events_[i] != nullptr) {
      PrintIfError(cudaEventDestroy(idle_events_[i]), "destroying an event");
    }
    if (streams_[i] != nullptr) PrintIfError(cudaStreamDestroy(streams_[i]), "destroying a stream");
  }
}

absl::Status CudaBackend::Launch(Stream stream, const StreamOperation& operation) {
  constexpr std::array kActions = {"copying", "zeroing", "launching an update", "adding a gradient",
                                   "summing gradients"};
  return RunOnDevice(stream, kActions[operation.index()], [&](cudaStream_t handle) {
    return std::visit([&](const auto& args) { return LaunchOnGpu(handle, args); }, operation);
  });
}

std::unique_ptr<ProfilerRange> CudaBackend::Annotate(const char* name) {
  return std::make_unique<NvtxRange>(name);
}

absl::StatusOr<std::shared_ptr<const Event>> CudaBackend::RecordEvent() {
  auto event = std::make_shared<CudaEvent>();
  CT_RETURN_IF_ERROR(RunOnDevice(Stream::kCompute, "recording an event", [&](cudaStream_t handle) {
    const cudaError_t error = cudaEventCreate(&event->handle);
    return error != cudaSuccess ? error : cudaEventRecord(event->handle, handle);
  }));
  return event;
}

absl::Status CudaBackend::WaitForEvent(Stream stream, const Event& event) {
  return RunOnDevice(stream, "waiting for an event", [&](cudaStream_t handle) {
    return cudaStreamWaitEvent(handle, GetHandle(event));
  });
}

// The caller's thread spins, as PyTorch's would. Workers sleep, to leave cores for updates.
absl::Status CudaBackend::Synchronize(Stream stream) {
  return RunOnDevice(stream, "waiting for a stream", [&](cudaStream_t handle) {
    if (stream == Stream::kCompute) return cudaStreamSynchronize(handle);
    cudaEvent_t idle = idle_events_[static_cast<size_t>(stream)];
    const cudaError_t error = cudaEventRecord(idle, handle);
    return error != cudaSuccess ? error : cudaEventSynchronize(idle);
  });
}

absl::StatusOr<double> CudaBackend::GetElapsedSeconds(const Event& start, const Event& end) {
  float milliseconds = 0;
  CT_RETURN_IF_ERROR(ToStatus(cudaEventSynchronize(GetHandle(end)), "waiting for an event"));
  CT_RETURN_IF_ERROR(ToStatus(cudaEventElapsedTime(&milliseconds, GetHandle(start), GetHandle(end)),
                              "timing events"));
  return milliseconds / 1e3;
}

absl::StatusOr<Allocation> CudaBackend::Pin(Allocation& mapping) {
  CT_RETURN_IF_ERROR(RunOnDevice(Stream::kCompute, "pinning", [&](cudaStream_t) {
    return cudaHostRegister(mapping.data(), mapping.size().size(), cudaHostRegisterPortable);
  }));
  return Allocation{mapping.data(), mapping.size(),
                    [mapping = std::move(mapping)](std::byte* data) {
                      PrintIfError(cudaHostUnregister(data), "unpinning");
                    }};
}

}  // namespace chunktide
