#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "chunk/chunk_manager.h"
#include "chunktide/report.h"
#include "trace/memory_tracer.h"
#include "trace/recorded_trace.h"

namespace chunktide {

// The record of a training run's first steps. Times are on the clock of Backend::GetTime.
struct Profile {
  struct BufferOwner {
    ChunkGroupId group;
    StateType state_type = StateType::kWeight;
  };

  // An interval in which the device was idle because the engine waited for its jobs.
  struct Stall {
    double begin = 0;
    double seconds = 0;
    std::string cause;   // Such as "weights".
    std::string tensor;  // Empty if the stalled call has no tensor.

    double end() const { return begin + seconds; }
  };

  // The last complete step, starting when the previous Engine::Step returned.
  struct StepWindow {
    double begin = 0;
    double end = 0;
    int64_t step = 0;
    double compute_seconds = 0;
    double stall_seconds = 0;
    std::array<double, kQueueCount> busy_seconds{};  // Of each work queue, during the stalls.
    std::vector<Stall> stalls;

    double seconds() const { return end - begin; }
  };

  std::vector<Stall> FindStalls() const;
  StepWindow GetLastStep() const;
  // Returns the name of the largest tensor in `group`, and the count of its other tensors.
  std::string GetName(ChunkGroupId group) const;
  // Describes the contents of `buffer`, such as "gradients of lm_head.weight".
  std::string GetName(BufferId buffer) const;

  RecordedTrace recorded_trace;
  std::vector<MemoryTracer::ComputeSpan> compute;
  std::vector<FinishedJob> jobs;
  std::vector<ChunkManager::AllocationEvent> changes;
  PlanReport plan;
  bool simulated = false;

  IdVector<ChunkGroupId, std::vector<TensorId>> group_tensors;
  // Buffers in neither `owners` nor `staging_buffers` are checkpoint inputs.
  std::map<BufferId, BufferOwner> owners;
  std::vector<BufferId> staging_buffers;
};

// Returns a plural noun, such as "gradients".
std::string GetStateLabel(StateType state_type);

// The step's bottleneck as a noun phrase, and the recommended changes as sentences.
struct Diagnosis {
  std::string bottleneck;
  std::vector<std::string> advice;
};
Diagnosis DiagnoseProfile(const Profile& profile);

// Returns the recorded trace, and a timeline in Chrome's trace event format.
std::string FormatTraceJson(const Profile& profile);
std::string RenderReportPage(const Profile& profile);
// Writes those two as trace.json and report.html.
absl::Status WriteProfile(const Profile& profile, const std::filesystem::path& output_directory);

}  // namespace chunktide
