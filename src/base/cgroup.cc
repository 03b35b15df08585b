#include "base/cgroup.h"

#include <algorithm>
#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"

namespace chunktide {
namespace {

namespace fs = std::filesystem;

// Returns the directories of the process's cgroups and their ancestors, in every hierarchy that may
// have `controller`. Some may not exist, since a container's own cgroup is at the mount point.
std::vector<fs::path> GetGroupDirectories(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> directories;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const std::vector<std::string> controllers = absl::StrSplit(fields[1], ',');
    // v2 lists no controllers. A v1 mount is named after its list, with a link for each member.
    std::vector<std::string> mounts = {fields[1]};
    if (!fields[1].empty()) {
      if (!std::ranges::contains(controllers, controller)) continue;
      mounts.push_back(controller);
    }
    for (const std::string& mount : mounts) {
      for (fs::path group = fs::path(fields[2]).relative_path();; group = group.parent_path()) {
        directories.push_back(root / "sys/fs/cgroup" / mount / group);
        if (group.empty()) break;
      }
    }
  }
  return directories;
}

// Returns nullopt if the file is missing or contains "max".
std::optional<int64_t> ReadInteger(const fs::path& path) {
  int64_t value = 0;
  return std::ifstream(path) >> value ? std::optional(value) : std::nullopt;
}

int64_t SumStatistics(const fs::path& directory, const std::vector<std::string>& keys) {
  std::ifstream file(directory / "memory.stat");
  int64_t sum = 0;
  std::string key;
  for (int64_t value = 0; file >> key >> value;) {
    sum += std::ranges::contains(keys, key) ? value : 0;
  }
  return sum;
}

int64_t ReadUnreclaimableBytes(const fs::path& directory) {
  if (const auto usage = ReadInteger(directory / "memory.current")) {
    return *usage - SumStatistics(directory, {"inactive_file", "active_file", "slab_reclaimable"});
  }
  return ReadInteger(directory / "memory.usage_in_bytes").value_or(0) -
         SumStatistics(directory, {"total_inactive_file", "total_active_file"});
}

}  // namespace

CgroupMemory ReadCgroupMemory(const fs::path& root) {
  CgroupMemory memory;
  for (const fs::path& directory : GetGroupDirectories(root, "memory")) {
    for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
      const std::optional<int64_t> limit = ReadInteger(directory / name);
      if (!limit) continue;
      const int64_t used = std::clamp<int64_t>(ReadUnreclaimableBytes(directory), 0, *limit);
      memory.limit = std::min(memory.limit, Bytes(*limit));
      memory.available = std::min(memory.available, Bytes(*limit - used));
    }
  }
  return memory;
}

std::optional<int> ReadCgroupCpuQuota(const fs::path& root) {
  std::optional<int> core_count;
  for (const fs::path& directory : GetGroupDirectories(root, "cpu")) {
    int64_t quota = 0;
    int64_t period = 0;
    if (!(std::ifstream(directory / "cpu.max") >> quota >> period)) {
      quota = ReadInteger(directory / "cpu.cfs_quota_us").value_or(0);
      period = ReadInteger(directory / "cpu.cfs_period_us").value_or(0);
    }
    if (quota <= 0 || period <= 0) continue;
    const auto group_count = static_cast<int>(CeilDiv(quota, period));
    core_count = std::min(core_count.value_or(group_count), group_count);
  }
  return core_count;
}

}  // namespace chunktide
