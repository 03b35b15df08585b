#pragma once

#include <string>

#include "report/profile.h"

// The report's SVG charts of one step.
namespace chunktide {

// The memory usage of `tier`, stacked by category, with its budget.
std::string RenderMemoryChart(const Profile& profile, const Profile::StepWindow& step, Tier tier);
// The intervals in which the model computes, the model stalls, and each work queue is busy.
std::string RenderTimelineChart(const Profile& profile, const Profile::StepWindow& step);
// The memory tiers in which each chunk group's `state_type` is allocated.
std::string RenderResidencyChart(const Profile& profile, const Profile::StepWindow& step,
                                 StateType state_type);

}  // namespace chunktide
