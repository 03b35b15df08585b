#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/checksummed_file.h"
#include "chunktide/hyperparameters.h"
#include "chunktide/part.h"
#include "chunktide/precision.h"
#include "chunktide/report.h"
#include "chunktide/update_rule.h"

namespace chunktide {

// A checkpoint has one file of each section from each rank.
enum class Section : uint8_t { kWeights, kMoment1, kMoment2, kState };
inline constexpr std::array kSections = {Section::kWeights, Section::kMoment1, Section::kMoment2,
                                         Section::kState};
std::string GetSectionFileName(Section section, int rank);
// `section` must not be kState.
inline Part GetSectionPart(Section section) {
  return std::array{Part::kMaster, Part::kMoment1, Part::kMoment2}.at(static_cast<size_t>(section));
}

// The prefixes of the entry names in the state section.
inline constexpr std::string_view kBufferPrefix = "buffer/";
inline constexpr std::string_view kCallerPrefix = "caller/";
inline constexpr std::string_view kRandomPrefix = "random/";
// Followed by the name of a weight that the checkpoint omits. The entry contains its shape.
inline constexpr std::string_view kExcludedPrefix = "excluded/";
// Present if the checkpoint was saved with save_latest = false.
inline constexpr const char* kNotLatestMarker = "not_latest";

struct Manifest {
  static constexpr int kVersion = 1;
  static constexpr const char* kFileName = "manifest.json";

  struct Weight {
    std::vector<int64_t> shape;
    std::vector<int64_t> dimension_order;  // Storage order, outermost first. Empty if row-major.
    bool trainable = false;
    int64_t update_count = 0;
    std::optional<Precision> dtype;  // For exports. Defaults to `precision`.

    bool IsTrained() const { return trainable || update_count > 0; }
    int64_t GetElementCount() const { return TensorInfo{.shape = shape}.GetElementCount(); }
  };

  // Fails with kUnimplemented for a later format version. Any other error means corruption.
  static absl::StatusOr<Manifest> Parse(std::string_view text);
  std::string Serialize() const;

  int64_t sequence_number = 0;  // Increases with each save in a directory.
  int world_size = 1;
  Precision precision = Precision::kFp32;
  UpdateRule rule = UpdateRule::kAdam;  // A manifest without "optimizer" has Adam's moments.
  Progress progress;
  // By parameter group. Unset for a group whose hyperparameters equal the configured ones.
  std::vector<std::optional<Hyperparameters>> groups;
  std::map<std::string, Weight> weights;
  std::map<std::string, FileDigest> files;
};

// Returns `text` with the correct "checksum" value, or "" if it has no such key.
std::string UpdateManifestChecksum(std::string text);

}  // namespace chunktide
