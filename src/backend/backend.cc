#include "backend/backend.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/status.h"
#include "base/system.h"
#include "kernel/cpu.h"

namespace chunktide {
namespace {

// PyTorch's CUDA allocator rounds sizes up to this.
constexpr Bytes kDeviceGranularity(512);

struct Timestamp : Event {
  explicit Timestamp(double now) : seconds(now) {}
  double seconds;
};

// The device or the host, between which the backend's streams copy.
class StreamTier final : public MemoryTier {
 public:
  StreamTier(Backend& backend, Bytes capacity, Bytes granularity, MemorySource source)
      : MemoryTier(std::make_shared<BudgetedAllocator>(capacity, granularity, std::move(source))),
        backend_(backend) {}

  QueueId GetQueue(CopyDirection direction) const override {
    return direction == CopyDirection::kToUpper ? QueueId::kH2d : QueueId::kD2h;
  }
  absl::Status Copy(CopyDirection direction, const CopyArgs& args) override {
    return backend_.Launch(static_cast<Stream>(GetQueue(direction)), args);
  }

 private:
  Backend& backend_;
};

// The update reads five arrays at the same index. If their addresses are equal in the low bits,
// they conflict in the L1 cache, which costs two thirds of the speed on a Zen 3. So large
// allocations start at different offsets in their first page, at the cost of one more page.
Bytes GetStaggerOffset(Bytes size) {
  static std::atomic<int64_t> allocation_count = 0;
  return Bytes(size < MiB(8) ? 0 : allocation_count++ * 768 % 4096);
}

void RunOnCpu(ParallelExecutor& /*executor*/, const CopyArgs& args) {
  std::copy_n(static_cast<const std::byte*>(args.source), args.size.count(),
              static_cast<std::byte*>(args.destination));
}

void RunOnCpu(ParallelExecutor& executor, const ZeroArgs& args) {
  executor.ParallelFor(args.size.count(), MiB(1).count(), [&](int64_t begin, int64_t end) {
    std::fill_n(static_cast<std::byte*>(args.destination) + begin, end - begin, std::byte{0});
  });
}

}  // namespace

void RunOnCpu(ParallelExecutor& executor, const StreamOperation& operation) {
  std::visit([&](const auto& args) { RunOnCpu(executor, args); }, operation);
}

Backend::Backend(const Options& options, MemorySource device_source, MemorySource host_source)
    : device_heap_(options.device_heap),
      thread_pool_(std::make_shared<ThreadPool>(options.thread_count)) {
  if (!host_source) host_source = [this](Bytes size) { return MapHostMemory(size); };
  tiers_ = {std::make_shared<StreamTier>(*this, options.device_capacity, kDeviceGranularity,
                                         std::move(device_source)),
            std::make_shared<StreamTier>(*this, options.host_capacity, GetPageSize(),
                                         std::move(host_source))};
}

double Backend::GetTime() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

absl::Status Backend::RunJob(QueueId queue, const Event* event,
                             absl::FunctionRef<absl::Status()> job) {
  const std::unique_ptr<ProfilerRange> range = Annotate(kQueueNames[std::to_underlying(queue)]);
  if (queue == QueueId::kCpu) return job();
  CT_RETURN_IF_ERROR(WaitForEvent(static_cast<Stream>(queue), *event));
  // A failed job may have launched work too, and its buffers are freed once this returns.
  absl::Status status = job();
  status.Update(Synchronize(static_cast<Stream>(queue)));
  return status;
}

absl::StatusOr<std::shared_ptr<const Event>> Backend::RecordEvent() {
  return std::make_shared<Timestamp>(GetTime());
}

absl::StatusOr<double> Backend::GetElapsedSeconds(const Event& start, const Event& end) {
  return static_cast<const Timestamp&>(end).seconds - static_cast<const Timestamp&>(start).seconds;
}

// Faulting in huge pages in parallel and then registering them is several times as fast as
// cudaHostAlloc, and rounds the size up only to a page.
absl::StatusOr<Allocation> Backend::MapHostMemory(Bytes size) {
  const Bytes offset = GetStaggerOffset(size);
  const Bytes mapped_size = size + offset;
  void* address =
      mmap(nullptr, mapped_size.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) {
    return absl::UnavailableError(
        absl::StrCat("cannot allocate ", ToString(size),
                     " of host memory: ", std::generic_category().message(errno)));
  }
  auto* base = static_cast<std::byte*>(address);
  Allocation mapping(base + offset, size, [=](std::byte*) { munmap(base, mapped_size.size()); });
  madvise(base, mapped_size.size(), MADV_HUGEPAGE);
  madvise(base, mapped_size.size(), MADV_DONTFORK);
  thread_pool_->ParallelFor(mapped_size.count(), MiB(4).count(),
                            [&, page_size = GetPageSize().count()](int64_t index, int64_t end) {
                              for (; index < end; index += page_size) base[index] = std::byte{0};
                            });

  absl::StatusOr<Allocation> pinned = Pin(mapping);
  if (pinned.ok()) return pinned;
  LogIfError(pinned.status(), "pinning host memory");
  pinning_failed_ = true;
  return mapping;
}

}  // namespace chunktide
