#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "backend/budgeted_allocator.h"
#include "base/ids.h"

namespace chunktide {

// An index into a backend's tiers, fastest first. Every backend has the first two.
enum class Tier : uint8_t { kDevice, kHost, kStorage };
inline constexpr std::array kTiers = {Tier::kDevice, Tier::kHost, Tier::kStorage};
constexpr Tier GetLowerTier(Tier tier) { return kTiers.at(std::to_underlying(tier) + 1); }
constexpr Tier GetUpperTier(Tier tier) { return kTiers.at(std::to_underlying(tier) - 1); }
// For the two tiers that kernels access.
constexpr Tier GetOtherTier(Tier tier) {
  return tier == Tier::kDevice ? Tier::kHost : Tier::kDevice;
}
template <typename T>
using PerTier = EnumArray<Tier, T, kTiers.size()>;

// Each has one worker thread. All but kCpu drive the backend's stream of the same name.
enum class QueueId : uint8_t { kH2d, kD2h, kUpdate, kCollective, kCpu };
inline constexpr std::array kQueueNames = {"copy to device", "copy to host", "staged update",
                                           "collectives", "CPU update"};
inline constexpr size_t kQueueCount = kQueueNames.size();

struct CopyArgs {
  void* destination = nullptr;
  const void* source = nullptr;
  Bytes size;
};

enum class CopyDirection : uint8_t { kToUpper, kFromUpper };

// One level of the memory hierarchy, and its link to the next faster one. Kernels access only the
// device and the host, so a lower tier's addresses need to be meaningful only to its own Copy.
class MemoryTier {
 public:
  explicit MemoryTier(std::shared_ptr<BudgetedAllocator> budget) : budget_(std::move(budget)) {}
  virtual ~MemoryTier() = default;

  // Activations outlive an engine, so their allocator shares ownership of the device's budget.
  const std::shared_ptr<BudgetedAllocator>& budget() const { return budget_; }
  // A kOutOfBudget error means that evicting other buffers may help.
  virtual absl::StatusOr<Allocation> Allocate(Bytes size) { return budget_->Allocate(size); }

  // The queue whose worker calls Copy for `direction`.
  virtual QueueId GetQueue(CopyDirection direction) const = 0;
  virtual absl::Status Copy(CopyDirection direction, const CopyArgs& args) = 0;

 private:
  const std::shared_ptr<BudgetedAllocator> budget_;
};

}  // namespace chunktide
