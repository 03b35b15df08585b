#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>

#include "backend/backend.h"

namespace chunktide {

// A minimal third tier: a temporary file whose space is never reused. Its addresses are offsets
// into a reserved range that faults on access, so only Copy can use them.
class FileTier final : public MemoryTier {
 public:
  explicit FileTier(Bytes capacity)
      : MemoryTier(std::make_shared<BudgetedAllocator>(capacity, Bytes(1), [this](Bytes size) {
          return Allocation(base_ + std::exchange(end_, end_ + size), size, +[](std::byte*) {});
        })) {}
  ~FileTier() override { munmap(base_, kMaxFileSize); }

  QueueId GetQueue(CopyDirection /*direction*/) const override { return QueueId::kCpu; }
  absl::Status Copy(CopyDirection direction, const CopyArgs& args) override {
    const int file = fileno(file_.get());
    const ssize_t byte_count =
        direction == CopyDirection::kToUpper
            ? pread(file, args.destination, args.size.size(), GetOffset(args.source))
            : pwrite(file, args.source, args.size.size(), GetOffset(args.destination));
    return byte_count == args.size.count() ? absl::OkStatus() : absl::InternalError("short I/O");
  }

 private:
  static constexpr size_t kMaxFileSize = size_t{1} << 30;
  off_t GetOffset(const void* address) const {
    return static_cast<const std::byte*>(address) - base_;
  }

  const std::unique_ptr<FILE, int (*)(FILE*)> file_{std::tmpfile(), std::fclose};
  std::byte* const base_ = static_cast<std::byte*>(
      mmap(nullptr, kMaxFileSize, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  Bytes end_;
};

// Appends a FileTier to the tiers of `Base`, unless `storage_capacity` is zero.
template <typename Base>
class FileTierBackend final : public Base {
 public:
  FileTierBackend(const Backend::Options& options, Bytes storage_capacity) : Base(options) {
    if (storage_capacity == Bytes()) return;
    this->tiers_.push_back(std::make_shared<FileTier>(storage_capacity));
  }
};

}  // namespace chunktide
