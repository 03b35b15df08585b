#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/checksummed_file.h"
#include "checkpoint/manifest.h"
#include "chunktide/checkpoint.h"

namespace chunktide {

// A small tensor whose data is in host memory.
struct Blob {
  static Blob FromBytes(const std::string& name, std::string bytes) {
    return {{name, "U8", {std::ssize(bytes)}}, std::move(bytes)};
  }

  TensorInfo info;
  std::string bytes;
};
using Blobs = std::map<std::string, Blob>;

// Reads one checkpoint as unsharded tensors, regardless of the world size that wrote it.
class CheckpointReader {
 public:
  struct Request {
    std::string name;
    ElementRange range;
    // As TensorSink::consume, but the values are converted to fp32.
    std::function<absl::Status(ElementRange, const float* values)> consume;
  };

  // Verifies the manifest and every file's header. An empty `name` selects the latest checkpoint.
  static absl::StatusOr<CheckpointReader> Open(const std::filesystem::path& directory,
                                               const std::string& name);

  const std::filesystem::path& path() const { return path_; }
  const Manifest& manifest() const { return manifest_; }

  // Every weight is in kWeights. Moments that are zero may be absent.
  bool HasTensor(Section section, const std::string& name) const;
  absl::Status Read(Section section, const std::vector<Request>& requests) const;

  // Returns the state entries of `rank` whose names start with `prefix`. Missing entries are taken
  // from rank 0, except for RNG state.
  absl::StatusOr<Blobs> ReadState(int rank, std::string_view prefix = "") const;
  Checkpoint BuildSummary(const Blobs& state) const;

 private:
  absl::Status CheckShards(Section section) const;

  std::filesystem::path path_;
  Manifest manifest_;
  std::map<Section, std::vector<ChecksummedFile>> files_;  // By rank.
};

}  // namespace chunktide
