#pragma once

#include <array>
#include <utility>

namespace chunktide {

// In bytes per second. Updates count the bytes that they read and write.
struct MachineBandwidths {
  double h2d = 1;
  double d2h = 1;
  double duplex = 2;  // The limit on h2d + d2h.
  double cpu_update = 1;
  double host_memory = 3;  // Shared by the CPU and the interconnect.
  double device_update = 1;
  double cpu_master_phase = 0;  // Of a two-phase update. Zero forbids two-phase updates.
  double network = 1e11;        // From one rank to all its peers. Plans do not depend on it.
};

// The keys in trace and machine files, which omit a bandwidth of zero.
inline constexpr std::array kBandwidthFields =
    std::to_array<std::pair<const char*, double MachineBandwidths::*>>({
        {"up", &MachineBandwidths::h2d},
        {"down", &MachineBandwidths::d2h},
        {"duplex", &MachineBandwidths::duplex},
        {"cpu_update", &MachineBandwidths::cpu_update},
        {"host_memory", &MachineBandwidths::host_memory},
        {"device_update", &MachineBandwidths::device_update},
        {"cpu_split", &MachineBandwidths::cpu_master_phase},
        {"network", &MachineBandwidths::network},
    });

}  // namespace chunktide
