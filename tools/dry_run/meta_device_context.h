#pragma once

#include <memory>

#include "dry_run/machine_description.h"
#include "engine/device_context.h"

namespace chunktide::dry_run {

// A DeviceContext on LibTorch's meta device, where operators compute only shapes. Its capacity is
// unlimited. Each operator advances the simulated time by the cost of its FLOPs and its memory
// traffic on `machine`. Only one instance may exist at a time.
std::shared_ptr<DeviceContext> MakeMetaDeviceContext(const MachineDescription& machine);

}  // namespace chunktide::dry_run
