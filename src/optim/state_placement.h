#pragma once

#include <algorithm>
#include <optional>

#include "backend/memory_tier.h"
#include "kernel/sizes.h"

namespace chunktide {

// Where a chunk group's state is when it is updated. The update runs in the weights' tier, and an
// update on the device streams the host's operands through the staging ring.
struct StatePlacement {
  constexpr std::optional<Tier> gradient_tier() const { return tiers[StateType::kGradient]; }
  constexpr std::optional<Tier> optimizer_tier() const { return tiers[StateType::kMoment1]; }
  constexpr bool updates_on_cpu() const { return tiers[StateType::kWeight] == Tier::kHost; }
  constexpr bool IsStaged(StateType type) const {
    return !updates_on_cpu() && tiers[type] == Tier::kHost;
  }
  constexpr bool NeedsStaging() const {
    return std::ranges::any_of(kStateTypes, [&](StateType type) { return IsStaged(type); });
  }
  bool operator==(const StatePlacement&) const = default;

  PerState<std::optional<Tier>> tiers;  // All empty for a frozen group.
  // The CPU stores the weights and masters first, and the moments before the next gradient arrives.
  bool is_two_phase = false;
};

// The placements among which the planner chooses.
namespace offload_mode {

constexpr StatePlacement MakePlacement(Tier update, Tier gradient, Tier optimizer) {
  return {{{update, gradient, optimizer, optimizer, optimizer}}};
}

inline constexpr StatePlacement kFrozen;
inline constexpr auto kResident = MakePlacement(Tier::kDevice, Tier::kDevice, Tier::kDevice);
inline constexpr auto kGradientOffload = MakePlacement(Tier::kDevice, Tier::kHost, Tier::kDevice);
inline constexpr auto kOptimizerOffload = MakePlacement(Tier::kDevice, Tier::kHost, Tier::kHost);
inline constexpr auto kCpuUpdate = MakePlacement(Tier::kHost, Tier::kHost, Tier::kHost);
inline constexpr StatePlacement kTwoPhaseCpuUpdate{kCpuUpdate.tiers, /*is_two_phase=*/true};

}  // namespace offload_mode
}  // namespace chunktide
