#include "checkpoint/directory.h"

#include <algorithm>
#include <ranges>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "base/directory.h"
#include "base/throw.h"
#include "chunktide/checkpoint.h"

namespace chunktide {
namespace {

namespace fs = std::filesystem;

// Returns nullopt if `path` is not a checkpoint.
absl::StatusOr<std::optional<CheckpointEntry>> ReadEntry(const fs::path& path) {
  std::string name = path.filename().string();
  if (name.starts_with(kReplacedPrefix)) {
    name.erase(0, kReplacedPrefix.size());
    CT_ASSIGN_OR_RETURN(const bool was_replaced, IsCheckpoint(path.parent_path() / name));
    if (was_replaced) return std::nullopt;
  }
  // Only root may enter the lost+found directory of a mount point.
  if (name.starts_with('.') || name == "lost+found") return std::nullopt;
  CT_ASSIGN_OR_RETURN(const bool is_checkpoint, IsCheckpoint(path));
  if (!is_checkpoint) return std::nullopt;

  const absl::StatusOr<Manifest> manifest = ReadManifest(path);
  if (absl::IsUnavailable(manifest.status())) return manifest.status();
  std::error_code error;
  const fs::file_time_type time = fs::last_write_time(path, error);
  // Another process may have deleted the checkpoint since the previous call.
  if (error == std::errc::no_such_file_or_directory) return std::nullopt;
  CT_RETURN_IF_ERROR(MakeFileStatus("access", path, error));
  return CheckpointEntry{
      .name = name,
      .path = path,
      .modification_time = time,
      .sequence_number = manifest.ok() ? std::optional(manifest->sequence_number) : std::nullopt,
      .is_symbolic_link = fs::is_symlink(path, error)};
}

// An entry without a sequence number is ordered after the entries that were modified before it.
int64_t EstimateSequenceNumber(const CheckpointEntry& entry,
                               const std::vector<CheckpointEntry>& entries) {
  if (entry.sequence_number) return *entry.sequence_number;
  int64_t estimate = 0;
  for (const CheckpointEntry& other : entries) {
    if (other.modification_time > entry.modification_time) continue;
    estimate = std::max(estimate, other.sequence_number.value_or(0));
  }
  return estimate;
}

}  // namespace

absl::StatusOr<bool> IsCheckpoint(const fs::path& path) {
  for (const Section section : kSections) {
    CT_ASSIGN_OR_RETURN(const bool exists, PathExists(path / GetSectionFileName(section, 0)));
    if (exists) return true;
  }
  // Other programs use the name manifest.json too.
  return ReadManifest(path).ok();
}

absl::StatusOr<std::vector<CheckpointEntry>> ScanCheckpoints(const fs::path& directory) {
  CT_ASSIGN_OR_RETURN(const std::vector<fs::path> paths, ListDirectory(directory));
  std::vector<CheckpointEntry> entries;
  for (const fs::path& path : paths) {
    CT_ASSIGN_OR_RETURN(std::optional<CheckpointEntry> entry, ReadEntry(path));
    if (entry) entries.push_back(*std::move(entry));
  }
  std::vector<CheckpointEntry> sorted = entries;
  std::ranges::sort(sorted, std::greater(), [&](const CheckpointEntry& entry) {
    return std::tuple(EstimateSequenceNumber(entry, entries), !entry.sequence_number,
                      entry.modification_time, !entry.is_symbolic_link);
  });
  return sorted;
}

std::vector<std::string> ListCheckpoints(const fs::path& directory) {
  const std::vector<CheckpointEntry> entries = OrThrow(ScanCheckpoints(directory));
  return std::ranges::to<std::vector>(entries | std::views::transform(&CheckpointEntry::name));
}

absl::StatusOr<Manifest> ReadManifest(const fs::path& checkpoint) {
  const fs::path path = checkpoint / Manifest::kFileName;
  CT_ASSIGN_OR_RETURN(const bool exists, PathExists(path));
  if (!exists) return MakeCorruptError(path, "the file is missing");
  CT_ASSIGN_OR_RETURN(const std::string text, ReadFile(path, MiB(256)));
  absl::StatusOr<Manifest> manifest = Manifest::Parse(text);
  if (manifest.ok()) return manifest;
  const std::string message(manifest.status().message());
  return absl::IsUnimplemented(manifest.status())
             ? absl::UnimplementedError(checkpoint.string() + ": " + message)
             : MakeCorruptError(path, message);
}

absl::StatusOr<fs::path> FindCheckpoint(const fs::path& directory, const std::string& name) {
  CT_ASSIGN_OR_RETURN(const bool is_checkpoint, IsCheckpoint(directory));
  if (name.empty() && is_checkpoint) return directory;
  CT_ASSIGN_OR_RETURN(const std::vector<CheckpointEntry> entries, ScanCheckpoints(directory));
  if (entries.empty()) {
    CT_ASSIGN_OR_RETURN(const bool exists, PathExists(directory));
    return absl::NotFoundError(absl::StrCat(directory.string(), " contains no checkpoint",
                                            exists ? "" : ": the directory does not exist"));
  }
  const auto found =
      name.empty() ? entries.begin() : std::ranges::find(entries, name, &CheckpointEntry::name);
  if (found != entries.end()) return found->path;
  return absl::NotFoundError(absl::StrCat(directory.string(), " has no checkpoint named ", name,
                                          ". Its newest is ", entries.front().name));
}

}  // namespace chunktide
