#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <string>
#include <string_view>

#include "base/json.h"
#include "base/status.h"
#include "checkpoint/manifest.h"
#include "checkpoint/safetensors.h"
#include "data/npy.h"
#include "simulation/replay.h"

// The invariants of each file reader for arbitrary input. Tests and fuzzers share these.
namespace chunktide {

// Returns the path of an in-memory file, which contains `bytes` until the next call.
inline std::string WriteMemoryFile(std::string_view bytes) {
  static const int kDescriptor = memfd_create("input", 0);
  CT_CHECK(ftruncate(kDescriptor, 0) == 0 &&
           pwrite(kDescriptor, bytes.data(), bytes.size(), 0) == std::ssize(bytes));
  return "/proc/self/fd/" + std::to_string(kDescriptor);
}

// Each returns whether the bytes were accepted.
inline bool CheckAnySafetensors(std::string_view bytes) {
  SafetensorsReader reader;
  if (!reader.AddFile(WriteMemoryFile(bytes)).ok()) return false;
  for (const std::string& name : reader.GetNames()) {
    const Bytes size = reader.FindTensor(name)->GetByteSize();
    CT_CHECK(size >= Bytes() && size.size() <= bytes.size());
    std::string contents(size.size(), '\0');
    CT_CHECK(reader.Read(name, contents.data()).ok());
    CT_CHECK(contents == bytes.substr(reader.GetOffset(name).size(), size.size()));
  }
  return true;
}

inline bool CheckAnyNpy(std::string_view bytes) {
  const absl::StatusOr<File> file = File::Open(WriteMemoryFile(bytes));
  CT_CHECK(file.ok());
  const absl::StatusOr<data::ArrayLayout> layout = data::ReadNpyHeader(*file);
  if (layout.ok()) {
    CT_CHECK(layout->offset + Bytes(layout->width) * layout->element_count() <= file->size());
  }
  return layout.ok();
}

// Updates the checksum first, since a mismatch would skip the rest of the parser.
inline bool CheckAnyManifest(std::string_view bytes) {
  const absl::StatusOr<Manifest> manifest =
      Manifest::Parse(UpdateManifestChecksum(std::string(bytes)));
  if (!manifest.ok()) return false;
  for (const auto& [name, weight] : manifest->weights) CT_CHECK(weight.GetElementCount() >= 0);
  CT_CHECK(Manifest::Parse(manifest->Serialize()).ok());
  return true;
}

inline bool CheckAnyTrace(std::string_view bytes) {
  const absl::StatusOr<RecordedTrace> recording =
      RecordedTrace::Parse(ParseJsonObject(bytes).value_or(Json::Value()));
  if (!recording.ok()) return false;
  const auto is_small = [](const TensorSpec& tensor) { return tensor.element_count < 1 << 20; };
  if (recording->world_size > 16 || !std::ranges::all_of(recording->tensors, is_small)) return true;
  const absl::StatusOr<ReplayResult> replayed =
      ReplayTrace(*recording, {}, /*record_profile=*/true);
  if (replayed.ok() && replayed->profile) CT_CHECK(!RenderReportPage(*replayed->profile).empty());
  return true;
}

}  // namespace chunktide
