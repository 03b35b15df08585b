#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "backend/backend.h"
#include "chunktide/engine.h"
#include "plan/planner_input.h"

namespace chunktide {

class DeviceContext;

// Settings for MakeEngine that a Config cannot express.
struct EngineOptions {
  // As in RuntimeOptions.
  std::optional<StatePlacement> offload_mode;
  std::optional<MachineBandwidths> machine;
  // A simulated device, whose host memory is simulated too.
  std::shared_ptr<DeviceContext> device_context;
  // The bytes that plans may use. On a GPU it can be far below the smallest budget that the
  // allocator's pages allow.
  std::optional<Bytes> device_capacity;
  // If set, the runtime uses the result instead of the device's own backend.
  std::function<std::unique_ptr<Backend>(Backend&)> decorate_backend;
};

// Engine's constructor with internal `options`, for tests, benchmarks and dry runs.
Engine MakeEngine(const ModelTensors& model, const Config& config, const EngineOptions& options,
                  const std::vector<ParameterGroup>& groups = {});

}  // namespace chunktide
