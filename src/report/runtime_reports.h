#pragma once

#include "report/profile.h"
#include "runtime/runtime.h"

// Observers of a Runtime. Thread-safe.
namespace chunktide {

PlanReport GetPlanReport(Runtime& runtime);

// Recording begins with the next micro-batch, and IsProfiling is true from then until TakeProfile.
void StartProfile(Runtime& runtime);
bool IsProfiling(Runtime& runtime);
absl::StatusOr<Profile> TakeProfile(Runtime& runtime);

}  // namespace chunktide
