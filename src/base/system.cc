#include "base/system.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <span>
#include <vector>

#include "absl/strings/ascii.h"
#include "base/cgroup.h"

namespace chunktide {
namespace {

namespace fs = std::filesystem;

Bytes ReadMemoryInfo(const fs::path& root, std::string_view key) {
  std::ifstream file(root / "proc/meminfo");
  for (std::string token; file >> token && token != key;) {
  }
  int64_t kibibytes = 0;
  file >> kibibytes;
  return KiB(kibibytes);
}

// The kernel rejects a mask that is smaller than its own, which can exceed one cpu_set_t.
std::vector<cpu_set_t> GetAffinityMask() {
  std::vector<cpu_set_t> mask(1);
  while (sched_getaffinity(0, std::span(mask).size_bytes(), mask.data()) != 0 && errno == EINVAL) {
    mask.resize(2 * mask.size());
  }
  return mask;
}

}  // namespace

Bytes GetAvailableMemory(const fs::path& root) {
  return std::min(ReadMemoryInfo(root, "MemAvailable:"), ReadCgroupMemory(root).available);
}

Bytes GetTotalMemory(const fs::path& root) {
  return std::min(ReadMemoryInfo(root, "MemTotal:"), ReadCgroupMemory(root).limit);
}

Bytes GetResidentMemory() {
  int64_t total = 0;
  int64_t resident = 0;
  std::ifstream("/proc/self/statm") >> total >> resident;
  return GetPageSize() * resident;
}

Bytes GetPageSize() { return Bytes(sysconf(_SC_PAGESIZE)); }

int GetAvailableCoreCount(const fs::path& root) {
  const int core_count =
      std::max(static_cast<int>(std::ranges::count(GetAffinityString(), '1')), 1);
  return std::min(core_count, ReadCgroupCpuQuota(root).value_or(core_count));
}

std::string GetAffinityString() {
  std::string set;
  for (const cpu_set_t& cores : GetAffinityMask()) {
    for (int core = 0; core < CPU_SETSIZE; ++core) set += CPU_ISSET(core, &cores) ? '1' : '0';
  }
  return set;
}

void BindToNumaNode(const std::string& pci_address, const fs::path& root) {
  const std::string allowed = GetAffinityString();
  std::vector<cpu_set_t> mask(allowed.size() / CPU_SETSIZE);
  const size_t mask_size = std::span(mask).size_bytes();
  // The file has the format "0-15,32-47".
  std::ifstream list(root / "sys/bus/pci/devices" / absl::AsciiStrToLower(pci_address) /
                     "local_cpulist");
  for (size_t first = 0; list >> first;) {
    size_t last = first;
    if (list.get() == '-') (list >> last).get();
    for (; first <= last && first < allowed.size(); ++first) {
      if (allowed[first] == '1') CPU_SET_S(first, mask_size, mask.data());
    }
  }
  if (CPU_COUNT_S(mask_size, mask.data()) > 0) sched_setaffinity(0, mask_size, mask.data());
}

}  // namespace chunktide
