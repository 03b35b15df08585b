#include "engine/device_context.h"

namespace chunktide {

std::unique_ptr<DeviceContext> MakeCudaDeviceContext(const Config& /*config*/,
                                                     const EngineOptions& /*options*/,
                                                     C10dCollectives* /*collectives*/) {
  return nullptr;
}

}  // namespace chunktide
