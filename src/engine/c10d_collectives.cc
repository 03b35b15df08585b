#include "engine/c10d_collectives.h"

// LibTorch's headers declare Gloo's process group only if this macro is defined.
#define USE_C10D_GLOO

#include <ATen/ops/from_blob.h>
#include <unistd.h>

#include <algorithm>
#include <print>
#include <ranges>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/cgroup.h"
#include "base/checksum.h"
#include "base/launcher_environment.h"
#include "base/system.h"
#include "base/throw.h"
#include "engine/comm_backend.h"

namespace chunktide {
namespace {

using namespace std::chrono_literals;

std::string GetFirstLine(const std::exception& error) {
  const std::string text = error.what();
  return text.substr(0, text.find('\n'));
}

class GlooCommBackend final : public CommBackend {
 public:
  GlooCommBackend(const Rendezvous& rendezvous, const RankInfo& rank_info)
      : group_(c10::make_intrusive<c10d::ProcessGroupGloo>(
            rendezvous.store, rank_info.rank, rank_info.world_size,
            c10d::ProcessGroupGloo::Options::create_default(rendezvous.timeout))) {}

  c10::Device device() const override { return c10::kCPU; }

  // Gloo enforces the timeout.
  void RunCollective(LaunchFunction launch, absl::FunctionRef<void()> on_wait) override {
    const c10::intrusive_ptr<c10d::Work> work = launch(*group_);
    while (!work->isCompleted()) {
      try {
        work->wait(1s);
      } catch (const std::exception&) {
        if (!work->isCompleted()) on_wait();
      }
    }
    work->wait();
  }

 private:
  const c10::intrusive_ptr<c10d::Backend> group_;
};

// The store is never destroyed, so that rank 0 keeps serving it between two engines.
c10::intrusive_ptr<c10d::Store> GetLauncherStore(const LauncherEnvironment& launcher,
                                                 std::chrono::milliseconds timeout) try {
  const c10d::TCPStoreOptions options{
      .port = static_cast<uint16_t>(launcher.port),
      .isServer = launcher.rank == 0 && !launcher.launcher_hosts_store,
      .waitWorkers = false,
      .timeout = timeout,
      .multiTenant = true};
  static const auto* const kStore =
      new c10::intrusive_ptr(c10::make_intrusive<c10d::TCPStore>(launcher.host, options));
  return *kStore;
} catch (const c10::Error& error) {
  throw Error(std::format(
      "rank {} cannot connect to the store at {}:{}. Check MASTER_ADDR and MASTER_PORT ({})",
      launcher.rank, launcher.host, launcher.port, GetFirstLine(error)));
}

using HostName = std::array<char, 256>;

HostName GetHostName() {
  HostName name{};
  gethostname(name.data(), name.size() - 1);
  return name;
}

template <typename T>
std::vector<T> AllGatherValue(Collectives& collectives, const T& value) {
  std::vector<T> values(collectives.rank_info().world_size);
  OrThrow(collectives.AllGather(CommDevice::kHost, values.data(), &value, Bytes(sizeof value)));
  return values;
}

}  // namespace

std::unique_ptr<C10dCollectives> C10dCollectives::Create(const Distribution& distribution) {
  c10d::ProcessGroup* group = distribution.process_group;
  if (group == nullptr && distribution.ranks == 1) return nullptr;
  const auto launcher = group != nullptr ? LauncherEnvironment{group->getRank(), group->getSize()}
                                         : OrThrow(LauncherEnvironment::Read());
  if (distribution.ranks && distribution.ranks != launcher.world_size) {
    throw Error(std::format(
        "the world size is {}, but the config was read for {} ranks. Start them with a launcher "
        "such as torchrun, or set chunktide.ranks",
        launcher.world_size, *distribution.ranks));
  }
  if (launcher.world_size == 1) return nullptr;

  const std::chrono::milliseconds timeout(static_cast<int64_t>(distribution.timeout_seconds * 1e3));
  const auto store = group != nullptr ? group->getStore() : GetLauncherStore(launcher, timeout);
  if (store == nullptr) throw Error("the process group has no store");
  const RankInfo rank_info{launcher.rank, launcher.world_size};
  const Rendezvous job = Rendezvous{store, timeout}.AddPrefix("chunktide/" + launcher.job_id);
  return std::unique_ptr<C10dCollectives>(
      new C10dCollectives(job.AddPrefix(AgreeOnKeyPrefix(job, rank_info)), rank_info));
}

C10dCollectives::C10dCollectives(Rendezvous rendezvous, const RankInfo& rank_info)
    : rendezvous_(std::move(rendezvous)), rank_info_(rank_info) {
  host_backend_ = MakeGlooBackend("host");
  const HostName local_host = GetHostName();
  const std::vector<HostName> hosts = AllGatherValue(*this, local_host);
  rank_info_.local_world_size = static_cast<int>(std::ranges::count(hosts, local_host));
  rank_info_.local_rank =
      static_cast<int>(std::ranges::count(hosts | std::views::take(rank_info.rank), local_host));
}

C10dCollectives::~C10dCollectives() = default;

void C10dCollectives::UseGlooForDevice() { SetDeviceBackend(MakeGlooBackend("device")); }

void C10dCollectives::SetDeviceBackend(std::unique_ptr<CommBackend> backend) {
  device_backend_ = std::move(backend);
}

std::unique_ptr<CommBackend> C10dCollectives::MakeGlooBackend(const std::string& name) try {
  return std::make_unique<GlooCommBackend>(GetRendezvous(name), rank_info_);
} catch (const std::exception& error) {
  throw Error(DescribeFailure(error));
}

// A launcher may have bound each rank to its own cores. Only ranks with equal masks share them.
int C10dCollectives::ComputeLocalCoreCount() {
  const uint32_t mask_hash = ComputeCrc32c(GetHostName().data() + GetAffinityString());
  const auto sharing_count = std::ranges::count(AllGatherValue(*this, mask_hash), mask_hash);
  const auto bound_count = std::ranges::count(GetAffinityString(), '1');
  auto core_count = static_cast<int>(bound_count / sharing_count);
  // A container's CPU quota is for all of its ranks, whatever their affinity.
  if (const std::optional<int> quota = ReadCgroupCpuQuota()) {
    core_count = std::min(core_count, *quota / rank_info_.local_world_size);
  }
  // One core may have two hardware threads.
  const int64_t cpu_count = sysconf(_SC_NPROCESSORS_ONLN);
  if (rank_info_.rank == 0 && bound_count <= 2 && cpu_count / 8 >= rank_info_.local_world_size) {
    std::println(stderr,
                 "chunktide: warning: rank 0 may run on only {} of this machine's {} CPUs, which "
                 "slows the CPU update. Give mpirun --bind-to none, or srun --cpus-per-task",
                 bound_count, cpu_count);
  }
  return std::max(core_count, 1);
}

at::Tensor C10dCollectives::WrapBytes(CommDevice comm_device, const void* data, Bytes size) const {
  const c10::Device device = GetBackend(comm_device).device();
  return at::from_blob(
      const_cast<void*>(data), {size.count()}, [](void* /*data*/) {},
      at::TensorOptions(at::kByte).device(device), device);
}

absl::Status C10dCollectives::RunCollective(CommDevice comm_device, auto launch) try {
  GetBackend(comm_device).RunCollective(launch, [this] { failure_detector_.RespondToProbe(); });
  return absl::OkStatus();
} catch (const std::exception& error) {
  return absl::UnavailableError(DescribeFailure(error));
}

std::string C10dCollectives::DescribeFailure(const std::exception& error) {
  return std::format(
      "rank {} lost the other ranks: {}. A rank has exited, or has not called the engine within "
      "chunktide.timeout ({})",
      rank_info_.rank, failure_detector_.GetDiagnosis(), GetFirstLine(error));
}

absl::Status C10dCollectives::AllGather(CommDevice comm_device, void* destination,
                                        const void* source, Bytes size) {
  return RunCollective(comm_device, [&](c10d::Backend& group) {
    at::Tensor output = WrapBytes(comm_device, destination, size * rank_info_.world_size);
    at::Tensor input = WrapBytes(comm_device, source, size);
    return group._allgather_base(output, input);
  });
}

absl::Status C10dCollectives::AllToAll(CommDevice comm_device, void* destination,
                                       const void* source, std::span<const Bytes> sizes) {
  auto input_splits = std::ranges::to<std::vector>(sizes | std::views::transform(&Bytes::count));
  std::vector<int64_t> output_splits(sizes.size(), input_splits[rank_info_.rank]);
  return RunCollective(comm_device, [&](c10d::Backend& group) {
    // `destination` is null if this rank's shard is empty.
    at::Tensor output = WrapBytes(comm_device, destination != nullptr ? destination : source,
                                  sizes[rank_info_.rank] * rank_info_.world_size);
    at::Tensor input =
        WrapBytes(comm_device, source, std::ranges::fold_left(sizes, Bytes(), std::plus()));
    return group.alltoall_base(output, input, output_splits, input_splits);
  });
}

absl::Status C10dCollectives::Broadcast(void* data, Bytes size) {
  return RunCollective(CommDevice::kHost, [&](c10d::Backend& group) {
    std::vector<at::Tensor> tensors = {WrapBytes(CommDevice::kHost, data, size)};
    return group.broadcast(tensors);
  });
}

}  // namespace chunktide
