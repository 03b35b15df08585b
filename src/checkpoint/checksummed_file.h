#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <vector>

#include "base/status.h"
#include "checkpoint/safetensors.h"

// safetensors files with a CRC-32C for each block. Several threads each transfer one block at a
// time with direct I/O, which saturates the disk and needs no page cache on a host that is full of
// chunks. These threads call the sources and sinks concurrently, in any order.
namespace chunktide {

struct FileDigest {
  static constexpr Bytes kBlockSize = MiB(4);

  Bytes size;
  std::vector<uint32_t> checksums;
};

// Elements [begin, end) of a tensor, in storage order.
struct ElementRange {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t count() const { return end - begin; }
};

struct TensorSource {
  TensorInfo info;
  std::function<absl::Status(ElementRange, void* destination)> read;
};

struct TensorSink {
  std::string name;
  ElementRange range;
  // Receives only data whose checksum is valid. If it is empty, the range is only verified.
  std::function<absl::Status(ElementRange, const void* source)> consume;
};

// Converts an InvalidArgument or NotFound error to ErrorKind::kCorrupt. Returns others unchanged.
absl::Status ToCorruptError(const absl::Status& status);
// Returns an ErrorKind::kCorrupt error, with a message of `path` followed by `parts`.
absl::Status MakeCorruptError(const std::filesystem::path& path, const auto&... parts) {
  return ToCorruptError(MakeInputError(path.string(), ": ", parts...));
}

// Blocks until the file is durable.
absl::StatusOr<FileDigest> WriteChecksummedFile(const std::filesystem::path& path,
                                                const std::vector<TensorSource>& tensors);

class ChecksummedFile {
 public:
  // Verifies the file's size and header against `digest`.
  static absl::StatusOr<ChecksummedFile> Open(const std::filesystem::path& path, FileDigest digest);

  const SafetensorsReader& tensors() const { return tensors_; }

  // Reads the blocks that overlap `sinks`. Each sink's tensor and range must exist in the file.
  absl::Status Read(const std::vector<TensorSink>& sinks) const;

 private:
  std::filesystem::path path_;
  FileDigest digest_;
  SafetensorsReader tensors_;
};

}  // namespace chunktide
