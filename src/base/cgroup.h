#pragma once

#include <filesystem>
#include <limits>
#include <optional>

#include "base/bytes.h"

// The lowest limits of this process's control group (v1 or v2) and of its ancestors. `root` is the
// directory that contains proc and sys.
namespace chunktide {

// Without a limit, both fields have the maximum value.
struct CgroupMemory {
  // memory.high counts, since the kernel throttles the process above it.
  Bytes limit{std::numeric_limits<int64_t>::max()};
  Bytes available = limit;  // Includes the caches that the kernel reclaims before an OOM kill.
};
CgroupMemory ReadCgroupMemory(const std::filesystem::path& root = "/");

// The CPU bandwidth limit (`docker --cpus`, a Kubernetes limit), if any, in cores, rounded up.
std::optional<int> ReadCgroupCpuQuota(const std::filesystem::path& root = "/");

}  // namespace chunktide
