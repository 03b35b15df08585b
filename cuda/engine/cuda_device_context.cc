// Chunks and activations both come from PyTorch's caching allocator, so that they can reuse each
// other's memory. device_budget limits the allocator's reserved bytes.

#include <c10/cuda/CUDAStream.h>

#include <algorithm>
#include <array>

#include "base/launcher_environment.h"
#include "base/system.h"
#include "base/throw.h"
#include "cuda/cuda_backend.h"
#include "cuda/engine/allocator_registry.h"
#include "cuda/engine/evicting_allocator.h"
#include "cuda/engine/nccl_comm_backend.h"
#include "engine/device_context.h"

namespace chunktide {
namespace {

// Sets this rank's current device. The caller may have set it already, and a launcher may limit
// each rank to one visible GPU.
void SelectGpu(const Distribution& distribution, const C10dCollectives* collectives) {
  if (collectives == nullptr && !distribution.gpu) return;
  const int gpu_count = static_cast<unsigned char>(c10::cuda::device_count());
  int gpu = static_cast<unsigned char>(c10::cuda::current_device());
  if (gpu == 0 && gpu_count > 1 && collectives != nullptr) {
    gpu = OrThrow(LauncherEnvironment::Read())
              .local_rank.value_or(collectives->rank_info().local_rank);
  }
  gpu = distribution.share_gpu ? 0 : distribution.gpu.value_or(gpu);
  if (gpu >= gpu_count) {
    throw Error(c10::str("this rank needs GPU ", gpu, ", but the CUDA device count is ", gpu_count,
                         ". Start fewer ranks, or set use_fake_dist"));
  }
  c10::cuda::set_device(static_cast<c10::DeviceIndex>(gpu));
  if (collectives == nullptr) return;
  std::array<char, 32> bus_id{};
  OrThrow(ToStatus(cudaDeviceGetPCIBusId(bus_id.data(), bus_id.size(), gpu), "reading the bus ID"));
  BindToNumaNode(bus_id.data());
}

// `process_count` ranks share the GPU.
Bytes ComputeDeviceBudget(const Config& config, c10::DeviceIndex device, int process_count) {
  const auto [free_bytes, total_bytes] = GetNativeAllocator().getMemoryInfo(device);
  const Bytes available = std::max(ToBytes(free_bytes) + GetReservedBytes(device) -
                                       AllocatorRegistry::GetInstance(device).GetTotalBudget() -
                                       kCudaContextReserve * process_count,
                                   Bytes());
  const std::optional<Bytes> requested =
      GetRequestedBudget(config.device_budget, config.placement.device_share, ToBytes(total_bytes));
  WarnIfBudgetLowered("device_budget", config.device_budget, available);
  return std::min(available, requested.value_or(available)) / process_count;
}

class CudaDeviceContext final : public DeviceContext {
 public:
  CudaDeviceContext(const Config& config, const EngineOptions& options,
                    C10dCollectives* collectives) {
    const int local_world_size = collectives ? collectives->rank_info().local_world_size : 1;
    const int process_count = config.distribution.share_gpu ? local_world_size : 1;
    const int core_count =
        collectives ? collectives->ComputeLocalCoreCount() : GetAvailableCoreCount();
    // NCCL's buffers are outside the budget, so they are allocated before it is computed.
    std::unique_ptr<NcclCommBackend> nccl;
    if (collectives) {
      nccl = std::make_unique<NcclCommBackend>(*collectives, gpu_, process_count > 1);
    }
    const Bytes budget = ComputeDeviceBudget(config, gpu_, process_count);

    // Reserves one core for launching the forward's kernels, and one for data loading.
    const int thread_count = config.cpu_threads.value_or(std::max(core_count - 2, 1));
    const Bytes host_budget = ComputeHostBudget(config, GetAvailableMemory(), GetTotalMemory());
    WarnIfBudgetLowered("host_budget", config.host_budget, host_budget);
    const Bytes capacity = options.device_capacity.value_or(GetUsableGpuBytes(budget));
    const Backend::Options backend_options{capacity, host_budget / local_world_size, thread_count,
                                           heap_};
    const auto try_allocate = [heap = heap_](Bytes size) { return heap->TryAllocate(size); };
    backend_ = OrThrow(CudaBackend::Create(gpu_, stream_, backend_options, try_allocate));
    registration_ = std::make_unique<AllocatorRegistry::Registration>(
        gpu_,
        std::make_shared<AllocatorClient>(budget, backend_->tiers().front()->budget(), heap_));
    if (nccl == nullptr) return;
    nccl->SetStream(c10::cuda::getStreamFromExternal(backend_->handle(Stream::kCollective), gpu_));
    collectives->SetDeviceBackend(std::move(nccl));
  }

  c10::Device device() const override { return stream_.device(); }
  Backend& backend() override { return *backend_; }

  void AttachRuntime(Runtime& runtime) override { registration_->Attach(runtime); }
  void DetachRuntime() override { registration_.reset(); }

  ModelScopeGuard EnterModelScope() override {
    if (c10::cuda::getCurrentCUDAStream(gpu_) != stream_) {
      throw Error("the current CUDA stream must be the one on which the engine was constructed");
    }
    if (registration_) registration_->Activate();
    if (!is_model_running_.exchange(true)) heap_->HideFreeBlocks();
    return nullptr;
  }
  void ResetModelScope() override { is_model_running_ = false; }

 private:
  const c10::cuda::CUDAStream stream_ = c10::cuda::getCurrentCUDAStream();
  const c10::DeviceIndex gpu_ = stream_.device_index();
  const std::shared_ptr<CachingHeap> heap_ = AllocatorRegistry::GetInstance(gpu_).GetHeap(stream_);
  std::atomic<bool> is_model_running_ = false;
  std::unique_ptr<CudaBackend> backend_;
  std::unique_ptr<AllocatorRegistry::Registration> registration_;
};

}  // namespace

std::unique_ptr<DeviceContext> MakeCudaDeviceContext(const Config& config,
                                                     const EngineOptions& options,
                                                     C10dCollectives* collectives) {
  if (c10::cuda::device_count() == 0) return nullptr;
  SelectGpu(config.distribution, collectives);
  InstallEvictingAllocator();
  return std::make_unique<CudaDeviceContext>(config, options, collectives);
}

}  // namespace chunktide
