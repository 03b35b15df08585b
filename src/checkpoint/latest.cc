#include "checkpoint/latest.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "base/directory.h"
#include "checkpoint/checkpoint_reader.h"
#include "checkpoint/directory.h"

namespace chunktide {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLatestFile = "latest";

absl::StatusOr<fs::file_type> GetFileType(const fs::path& path) {
  std::error_code error;
  const fs::file_type type = fs::status(path, error).type();
  if (type != fs::file_type::not_found) CT_RETURN_IF_ERROR(MakeFileStatus("inspect", path, error));
  return type;
}

}  // namespace

absl::StatusOr<std::optional<std::string>> FindLatestName(const fs::path& directory) {
  CT_ASSIGN_OR_RETURN(const bool is_checkpoint, IsCheckpoint(directory));
  if (is_checkpoint) return "";
  CT_ASSIGN_OR_RETURN(const std::vector<CheckpointEntry> entries, ScanCheckpoints(directory));
  const fs::path path = directory / kLatestFile;
  CT_ASSIGN_OR_RETURN(const fs::file_type type, GetFileType(path));
  if (type == fs::file_type::regular) {
    CT_ASSIGN_OR_RETURN(std::string name, ReadFile(path, KiB(4)));
    absl::StripAsciiWhitespace(&name);
    if (std::ranges::contains(entries, name, &CheckpointEntry::name)) return name;
    CT_ASSIGN_OR_RETURN(const fs::file_type target_type, GetFileType(directory / name));
    if (!name.empty() && target_type != fs::file_type::not_found) {
      return MakeInputError(path.string(), " names ", absl::Utf8SafeCEscape(name),
                            ", which is not a chunktide checkpoint");
    }
  }
  for (const CheckpointEntry& entry : entries) {
    CT_ASSIGN_OR_RETURN(const CheckpointReader reader, CheckpointReader::Open(entry.path, ""));
    if (!reader.HasTensor(Section::kState, kNotLatestMarker)) return entry.name;
  }
  return std::nullopt;
}

absl::Status UpdateLatestFile(const fs::path& directory, const std::string& name, bool create) {
  CT_ASSIGN_OR_RETURN(const fs::file_type type, GetFileType(directory / kLatestFile));
  if (type == fs::file_type::regular || (create && type == fs::file_type::not_found)) {
    return ReplaceFile(directory / kLatestFile, name);
  }
  return absl::OkStatus();
}

absl::Status RemoveConflictingLatestFile(const fs::path& directory, const std::string& name) {
  if (name != kLatestFile) return absl::OkStatus();
  CT_ASSIGN_OR_RETURN(const fs::file_type type, GetFileType(directory / name));
  return type == fs::file_type::regular ? RemoveFile(directory / name) : absl::OkStatus();
}

}  // namespace chunktide
