#pragma once

#include <c10/core/Device.h>
#include <c10/util/Exception.h>

#include <memory>

#include "backend/backend.h"
#include "chunktide/config.h"
#include "engine/c10d_collectives.h"
#include "engine/engine_factory.h"
#include "runtime/runtime.h"

namespace chunktide {

// The result of DeviceContext::EnterModelScope. Its destructor exits the scope.
struct ModelScope {
  virtual ~ModelScope() = default;
};
using ModelScopeGuard = std::unique_ptr<ModelScope>;

// A Backend, and its connection to LibTorch's allocator for the same device.
class DeviceContext {
 public:
  virtual ~DeviceContext() = default;

  virtual c10::Device device() const = 0;
  virtual Backend& backend() = 0;

  // While attached, activations count against the device budget, and `runtime` evicts for them.
  virtual void AttachRuntime(Runtime& runtime) = 0;
  virtual void DetachRuntime() = 0;

  // Counts this thread's allocations as activations, at least until the result is destroyed.
  virtual ModelScopeGuard EnterModelScope() = 0;
  // Ends that accounting: this thread's next allocations belong to the caller.
  virtual void ResetModelScope() = 0;
};

// `collectives` is null if the world size is 1. Otherwise the context uses this rank's fraction of
// the machine's memory and cores, and sets the device's CommBackend in `collectives`.
std::unique_ptr<DeviceContext> MakeDeviceContext(const Config& config, const EngineOptions& options,
                                                 C10dCollectives* collectives);
// Null if there is no GPU, or the build has no CUDA.
std::unique_ptr<DeviceContext> MakeCudaDeviceContext(const Config& config,
                                                     const EngineOptions& options,
                                                     C10dCollectives* collectives);
std::unique_ptr<DeviceContext> MakeHostDeviceContext(const Config& config,
                                                     const EngineOptions& options,
                                                     C10dCollectives* collectives);

// Libraries load their kernels on first use, outside a GPU's allocator.
inline constexpr Bytes kCudaContextReserve = MiB(768);
// The part of a GPU's `budget` that plans may use. The rest is reserved for fragmentation.
inline Bytes GetUsableGpuBytes(Bytes budget) {
  return budget - std::min(budget / 4, std::max(budget / 25, MiB(64)));
}

// A memory tier's configured budget: `bytes` if set, or else `fraction` of `total`.
inline std::optional<Bytes> GetRequestedBudget(std::optional<int64_t> bytes,
                                               std::optional<double> fraction, Bytes total) {
  if (bytes) return Bytes(*bytes);
  return fraction ? std::optional(total.ScaleBy(*fraction)) : std::nullopt;
}

// A budget is an upper limit, so training continues with less memory than requested.
inline void WarnIfBudgetLowered(const char* key, std::optional<int64_t> requested_bytes,
                                Bytes available) {
  if (requested_bytes && available < Bytes(*requested_bytes)) {
    TORCH_WARN("chunktide lowered ", key, " from ", ToString(Bytes(*requested_bytes)), " to ",
               ToString(available), ", which is all that is available");
  }
}

// The default fraction of free RAM for budgets. The rest is for the caller and the page cache.
inline constexpr double kUsableRamFraction = 0.9;
// The host budget with a GPU, for all local ranks. An explicit one may exceed kUsableRamFraction.
inline Bytes ComputeHostBudget(const Config& config, Bytes free, Bytes total) {
  return std::min(free.ScaleBy(0.97),
                  GetRequestedBudget(config.host_budget, config.placement.host_share, total)
                      .value_or(free.ScaleBy(kUsableRamFraction)));
}

}  // namespace chunktide
