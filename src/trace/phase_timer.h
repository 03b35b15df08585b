#pragma once

#include <array>
#include <memory>
#include <vector>

#include "backend/backend.h"
#include "base/log.h"

namespace chunktide {

// Annotates the phases of a step for the device's profiler and, if `timed`, measures them with
// device events. Thread-compatible.
class PhaseTimer {
 public:
  enum Phase : uint8_t { kForward, kBackward, kStep, kIdle };

  PhaseTimer(Backend& backend, bool timed) : backend_(backend), timed_(timed) {}

  void EnterPhase(Phase phase) {
    range_ = nullptr;
    if (phase != kIdle) range_ = backend_.Annotate(kPhaseNames[phase]);
    if (!timed_) return;
    auto event = backend_.RecordEvent();
    LogIfError(event.status(), "timing a step phase");
    if (event.ok()) starts_.emplace_back(phase, *std::move(event));
  }

  // Returns the seconds spent in each phase since the previous call.
  std::array<double, kIdle + 1> TakeSeconds() {
    EnterPhase(kIdle);
    std::array<double, kIdle + 1> seconds{};
    for (size_t i = 1; i < starts_.size(); ++i) {
      seconds[starts_[i - 1].first] +=
          backend_.GetElapsedSeconds(*starts_[i - 1].second, *starts_[i].second).value_or(0);
    }
    starts_.clear();
    return seconds;
  }

 private:
  static constexpr std::array kPhaseNames = {"forward", "backward", "step"};

  Backend& backend_;
  const bool timed_;
  std::unique_ptr<ProfilerRange> range_;
  std::vector<std::pair<Phase, std::shared_ptr<const Event>>> starts_;
};

}  // namespace chunktide
