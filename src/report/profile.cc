#include "report/profile.h"

#include <algorithm>
#include <format>

#include "base/file.h"
#include "base/status.h"

namespace chunktide {
namespace {

using enum RecordedCall::Type;

const char* GetStallCause(RecordedCall::Type call_type) {
  if (call_type == kAcquire) return "weights, or their update";
  if (call_type == kGradient) return "free memory, or a reduction, for a gradient";
  if (call_type == kSaveInput) return "free memory for a checkpoint input";
  if (call_type == kRestoreInput) return "a checkpoint input";
  if (call_type == kEndBackward) return "the last reductions, or a replan";
  return call_type == kStep ? "the gradient norm" : "earlier copies";
}

}  // namespace

std::vector<Profile::Stall> Profile::FindStalls() const {
  std::vector<Stall> stalls;
  for (size_t i = 1; i < compute.size(); ++i) {
    // A GPU may have had work queued for part of the time that the engine waited.
    const double seconds = std::min(compute[i].wait_seconds, compute[i].begin - compute[i - 1].end);
    if (seconds <= 0) continue;
    const RecordedCall& call = recorded_trace.calls[compute[i].call_index];
    const bool in_allocator = compute[i].call_index == compute[i - 1].call_index;
    stalls.push_back({compute[i].begin - seconds, seconds,
                      in_allocator ? "free memory for activations" : GetStallCause(call.type),
                      call.HasTensorId() ? recorded_trace.tensors[TensorId(call.id)].name : ""});
  }
  return stalls;
}

Profile::StepWindow Profile::GetLastStep() const {
  StepWindow window;
  if (compute.empty()) return window;
  window.begin = window.end = compute.front().begin;
  for (size_t i = 1; i < compute.size(); ++i) {
    const size_t index = compute[i].call_index;
    if (recorded_trace.calls[index].type != kStep || index == compute[i - 1].call_index) continue;
    window.begin = std::exchange(window.end, compute[i].begin);
    ++window.step;
  }
  const auto get_overlap = [&](double begin, double end) {
    return std::max(std::min(end, window.end) - std::max(begin, window.begin), 0.0);
  };
  for (const auto& span : compute) window.compute_seconds += get_overlap(span.begin, span.end);
  for (const Stall& stall : FindStalls()) {
    if (get_overlap(stall.begin, stall.end()) < stall.seconds / 2) continue;
    window.stall_seconds += window.stalls.emplace_back(stall).seconds;
  }
  for (const FinishedJob& job : jobs) {
    for (auto stall = std::ranges::lower_bound(window.stalls, job.start_time, {}, &Stall::end);
         stall != window.stalls.end() && stall->begin < job.end_time; ++stall) {
      window.busy_seconds[static_cast<size_t>(job.queue)] +=
          std::min(job.end_time, stall->end()) - std::max(job.start_time, stall->begin);
    }
  }
  return window;
}

std::string Profile::GetName(ChunkGroupId group) const {
  const auto get_size = [&](TensorId id) { return recorded_trace.tensors[id].element_count; };
  const auto& name =
      recorded_trace.tensors[std::ranges::max(group_tensors[group], {}, get_size)].name;
  const size_t other_count = group_tensors[group].size() - 1;
  return other_count > 0 ? std::format("{} and {} more", name, other_count) : name;
}

std::string Profile::GetName(BufferId buffer) const {
  const auto owner = owners.find(buffer);
  if (owner == owners.end()) return "a checkpoint input";
  return GetStateLabel(owner->second.state_type) + " of " + GetName(owner->second.group);
}

std::string GetStateLabel(StateType state_type) {
  constexpr std::array kLabels = {"weights", "gradients", "master weights", "moments", "moments"};
  return kLabels[static_cast<size_t>(state_type)];
}

absl::Status WriteProfile(const Profile& profile, const std::filesystem::path& output_directory) {
  CT_RETURN_IF_ERROR(CreateDirectories(output_directory));
  CT_RETURN_IF_ERROR(ReplaceFile(output_directory / "trace.json", FormatTraceJson(profile)));
  return ReplaceFile(output_directory / "report.html", RenderReportPage(profile));
}

}  // namespace chunktide
