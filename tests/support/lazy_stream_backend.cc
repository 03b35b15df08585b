#include "support/lazy_stream_backend.h"

#include <cstring>
#include <limits>

#include "backend/host_backend.h"
#include "base/throw.h"

namespace chunktide {
namespace {

struct Position : Event {
  int64_t launched = 0;
};

}  // namespace

void LazyStreamBackend::Launch(std::function<void()> kernel) {
  const MutexLock lock(mutex_);
  queue_.push_back(std::move(kernel));
}

Allocation LazyStreamBackend::Allocate(Bytes size) {
  std::vector<std::byte*>& free = free_[size];
  if (free.empty()) {
    free.push_back(
        blocks_.emplace_back(OrThrow(HostBackend::AllocateAligned(RoundUp(size, Bytes(64)))))
            .data());
  }
  std::byte* data = free.back();
  free.pop_back();
  const auto poison = [=] { std::memset(data, 0xff, size.size()); };
  Launch(poison);
  allocated_ += size;
  return {data, size, [=, this](std::byte* /*data*/) {
            Launch(poison);
            allocated_ -= size;
            free_[size].push_back(data);
          }};
}

absl::Status LazyStreamBackend::Launch(Stream stream, const StreamOperation& operation) {
  const auto run = [=, this] { RunOnCpu(thread_pool(), operation); };
  stream == Stream::kCompute ? Launch(run) : run();
  return absl::OkStatus();
}

void LazyStreamBackend::RunUntil(int64_t position) {
  const MutexLock lock(mutex_);
  for (; finished_ < position && !queue_.empty(); ++finished_, queue_.pop_front()) queue_.front()();
}

absl::StatusOr<std::shared_ptr<const Event>> LazyStreamBackend::RecordEvent() {
  const MutexLock lock(mutex_);
  auto event = std::make_shared<Position>();
  event->launched = finished_ + std::ssize(queue_);
  return event;
}

absl::Status LazyStreamBackend::WaitForEvent(Stream /*stream*/, const Event& event) {
  RunUntil(static_cast<const Position&>(event).launched);
  return absl::OkStatus();
}

absl::Status LazyStreamBackend::Synchronize(Stream stream) {
  if (stream == Stream::kCompute) RunUntil(std::numeric_limits<int64_t>::max());
  return absl::OkStatus();
}

}  // namespace chunktide
