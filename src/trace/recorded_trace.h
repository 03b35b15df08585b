#pragma once

#include <json/value.h>

#include <filesystem>
#include <vector>

#include "absl/status/statusor.h"
#include "backend/machine_bandwidths.h"
#include "chunk/layout.h"
#include "chunktide/config.h"
#include "trace/recorded_call.h"

namespace chunktide {

// The contents of a trace file: every input to the engine's decisions, for the first steps of a
// training run. docs/profiling.md specifies the format.
struct RecordedTrace {
  static constexpr int kVersion = 2;
  static constexpr const char* kJsonKey = "chunktide";  // The top-level key beside traceEvents.

  static absl::StatusOr<RecordedTrace> Parse(const Json::Value& file);
  static absl::StatusOr<RecordedTrace> Read(const std::filesystem::path& path);
  std::string ToJson() const;

  Config config;  // Only the settings that affect placement are stored.
  int world_size = 1;
  Bytes device_capacity;
  Bytes host_capacity;
  MachineBandwidths machine;
  TensorSpecs tensors;
  std::vector<RecordedCall> calls;
};

}  // namespace chunktide
