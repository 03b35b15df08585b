#pragma once

#include <filesystem>
#include <string>

#include "base/bytes.h"

namespace chunktide {

// The RAM that this process can still allocate within its cgroup limit. In every function, `root`
// is the directory that contains proc and sys.
Bytes GetAvailableMemory(const std::filesystem::path& root = "/");
// The machine's RAM, or the cgroup limit if that is lower.
Bytes GetTotalMemory(const std::filesystem::path& root = "/");

Bytes GetResidentMemory();
Bytes GetPageSize();

// The number of cores in this process's affinity mask, or its cgroup CPU quota if lower.
int GetAvailableCoreCount(const std::filesystem::path& root = "/");
// The affinity mask, with a '0' or '1' for each core.
std::string GetAffinityString();
// Restricts this thread and its future children to the allowed cores, if any, on the NUMA node of
// `pci_address` (such as "0000:3b:00.0"). First-touch allocation then uses that node's memory.
void BindToNumaNode(const std::string& pci_address, const std::filesystem::path& root = "/");

}  // namespace chunktide
