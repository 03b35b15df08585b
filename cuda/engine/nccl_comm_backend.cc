#include "cuda/engine/nccl_comm_backend.h"

// LibTorch's headers declare ProcessGroupNCCL only if this macro is defined.
#define USE_C10D_NCCL

#include <c10/cuda/CUDAGuard.h>

#include <cstdlib>
#include <thread>

#include "chunktide/error.h"

#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using NcclProcessGroup = c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using NcclProcessGroup = c10d::nccl2::ProcessGroupNCCL;
#endif

namespace chunktide {

using namespace std::chrono_literals;

NcclCommBackend::NcclCommBackend(const C10dCollectives& collectives, c10::DeviceIndex device,
                                 bool is_gpu_shared)
    : stream_(c10::cuda::getCurrentCUDAStream(device)) {
  const int rank = collectives.rank_info().rank;
  const int world_size = collectives.rank_info().world_size;
  // NCCL rejects two ranks on one GPU unless their host IDs differ.
  if (is_gpu_shared) {
    setenv("NCCL_HOSTID", c10::str("chunktide-", rank).c_str(), /*replace=*/0);
    if (collectives.rank_info().local_world_size == world_size) {
      setenv("NCCL_SOCKET_IFNAME", "lo", /*replace=*/0);
    }
  }

  const Rendezvous rendezvous = collectives.GetRendezvous("device");
  timeout_ = rendezvous.timeout;
  const auto options = NcclProcessGroup::Options::create(/*is_high_priority_stream=*/true);
  // LibTorch's watchdog aborts the process, so `timeout_` expires first to report the failed rank.
  options->timeout = timeout_ + 60s;
  // The caller's communicators may launch in a different order on each rank. That deadlocks unless
  // their kernels and this group's fit on the GPU together.
  constexpr int kMaxThreadBlockCount = 16;
  options->config.maxCTAs = kMaxThreadBlockCount;
  group_ = c10::make_intrusive<NcclProcessGroup>(rendezvous.store, rank, world_size, options);
  group_->setBoundDeviceId(stream_.device());

  // NCCL connects and allocates its buffers on the first use of each collective type.
  at::Tensor input = at::zeros({world_size}, at::TensorOptions(at::kByte).device(stream_.device()));
  at::Tensor output = at::empty_like(input);
  at::Tensor shard = input.narrow(0, 0, 1);
  std::vector<int64_t> sizes(world_size, 1);
  RunCollective([&](auto& group) { return group._allgather_base(output, shard); }, [] {});
  RunCollective([&](auto& group) { return group.alltoall_base(output, input, sizes, sizes); },
                [] {});
}

void NcclCommBackend::RunCollective(LaunchFunction launch, absl::FunctionRef<void()> on_idle) {
  c10::cuda::set_device(stream_.device_index());
  const c10::cuda::CUDAStreamGuard guard(stream_);
  const c10::intrusive_ptr<c10d::Work> work = launch(*group_);
  const auto start_time = std::chrono::steady_clock::now();
  for (auto idle_time = start_time + 1s; !work->isCompleted(); std::this_thread::sleep_for(20us)) {
    if (std::chrono::steady_clock::now() < idle_time) continue;
    on_idle();
    idle_time = std::chrono::steady_clock::now() + 1s;
    if (idle_time - start_time <= timeout_) continue;
    group_->abort();
    throw Error(c10::str("an NCCL collective timed out after ", timeout_.count(), " ms"));
  }
  if (const std::exception_ptr error = work->exception()) {
    group_->abort();
    std::rethrow_exception(error);
  }
  work->wait();
}

}  // namespace chunktide
