#include "checkpoint/checkpoint_transaction.h"

#include <algorithm>
#include <format>
#include <ranges>

#include "absl/strings/escaping.h"
#include "base/log.h"
#include "checkpoint/directory.h"

namespace chunktide {
namespace {

namespace fs = std::filesystem;

// Internal names start with a dot, which checkpoint names may not.
constexpr const char* kLockName = ".lock";
constexpr std::string_view kTemporaryPrefix = ".draft";
constexpr std::string_view kTrashPrefix = ".trash";

fs::path MakeTemporaryPath(const fs::path& directory, std::string_view prefix) {
  return directory / std::format("{}-{}", prefix, MakeUniqueToken());
}

absl::Status DeleteAtomically(const fs::path& path) {
  const fs::path trash = MakeTemporaryPath(path.parent_path(), kTrashPrefix);
  CT_RETURN_IF_ERROR(RenamePath(path, trash));
  return RemoveRecursively(trash);
}

absl::Status RecoverInterruptedSave(const fs::path& directory) {
  CT_ASSIGN_OR_RETURN(const std::vector<fs::path> paths, ListDirectory(directory));
  for (const fs::path& path : paths) {
    const std::string name = path.filename().string();
    const std::string prefix = name.substr(0, name.find('-'));
    if (prefix == kTemporaryPrefix || prefix == kTrashPrefix) {
      CT_RETURN_IF_ERROR(DeleteAtomically(path));
    }
    if (!name.starts_with(kReplacedPrefix)) continue;
    const fs::path original = directory / name.substr(kReplacedPrefix.size());
    CT_ASSIGN_OR_RETURN(const bool was_replaced, IsCheckpoint(original));
    CT_RETURN_IF_ERROR(was_replaced ? DeleteAtomically(path) : RenamePath(path, original));
  }
  return absl::OkStatus();
}

}  // namespace

CheckpointTransaction::CheckpointTransaction(LockFile lock, const fs::path& directory,
                                             std::string name)
    : lock_(std::move(lock)),
      directory_(directory),
      name_(std::move(name)),
      path_(MakeTemporaryPath(directory, kTemporaryPrefix)) {}

CheckpointTransaction::~CheckpointTransaction() {
  LogIfError(RemoveRecursively(path_), "deleting an uncommitted checkpoint");
}

absl::StatusOr<std::unique_ptr<CheckpointTransaction>> CheckpointTransaction::Begin(
    const fs::path& directory, const std::string& name) {
  if (name.starts_with('.') || name.find_first_of({"/\0", 2}) != std::string::npos) {
    return MakeInputError("a checkpoint's name may not have a slash or start with a dot, but is \"",
                          absl::Utf8SafeCEscape(name), "\"");
  }
  CT_RETURN_IF_ERROR(CreateDirectories(directory));
  CT_ASSIGN_OR_RETURN(LockFile lock, LockFile::Acquire(directory / kLockName, /*wait=*/true));
  CT_ASSIGN_OR_RETURN(const bool exists, PathExists(directory / name));
  CT_ASSIGN_OR_RETURN(const bool is_checkpoint, IsCheckpoint(directory / name));
  if (exists && !is_checkpoint) {
    return absl::AlreadyExistsError((directory / name).string() +
                                    " exists, and is not a checkpoint");
  }
  CT_RETURN_IF_ERROR(RecoverInterruptedSave(directory));
  std::unique_ptr<CheckpointTransaction> transaction(
      new CheckpointTransaction(std::move(lock), directory, name));
  CT_RETURN_IF_ERROR(CreateDirectories(transaction->path()));
  return transaction;
}

absl::Status CheckpointTransaction::Commit(Manifest manifest, int keep_count) {
  CT_ASSIGN_OR_RETURN(std::vector<CheckpointEntry> entries, ScanCheckpoints(directory_));
  for (const CheckpointEntry& entry : entries) {
    manifest.sequence_number =
        std::max(manifest.sequence_number, entry.sequence_number.value_or(0));
  }
  ++manifest.sequence_number;
  CT_RETURN_IF_ERROR(WriteFile(path_ / Manifest::kFileName, manifest.Serialize()));
  CT_RETURN_IF_ERROR(SyncDirectory(path_));

  const fs::path replaced = directory_ / (std::string(kReplacedPrefix) + name_);
  const bool replacing = std::ranges::contains(entries, name_, &CheckpointEntry::name);
  if (replacing) CT_RETURN_IF_ERROR(RenamePath(directory_ / name_, replaced));
  CT_RETURN_IF_ERROR(RenamePath(path_, directory_ / name_));
  CT_RETURN_IF_ERROR(SyncDirectory(directory_));
  if (replacing) CT_RETURN_IF_ERROR(DeleteAtomically(replaced));
  if (keep_count == 0) return absl::OkStatus();

  // An unparsable manifest may be from a later version, and a symbolic link is the user's alias for
  // another checkpoint. Neither counts toward `keep_count`, and neither is deleted.
  std::erase_if(entries, [&](const CheckpointEntry& entry) {
    return !entry.sequence_number || entry.is_symbolic_link || entry.name == name_;
  });
  for (const CheckpointEntry& entry : entries | std::views::drop(keep_count - 1)) {
    CT_RETURN_IF_ERROR(DeleteAtomically(entry.path));
  }
  return absl::OkStatus();
}

absl::Status DeleteCheckpoint(const fs::path& directory, const std::string& name) {
  CT_ASSIGN_OR_RETURN(const LockFile lock, LockFile::Acquire(directory / kLockName, /*wait=*/true));
  CT_RETURN_IF_ERROR(RecoverInterruptedSave(directory));
  CT_ASSIGN_OR_RETURN(const bool is_checkpoint, IsCheckpoint(directory / name));
  return is_checkpoint ? DeleteAtomically(directory / name) : absl::OkStatus();
}

}  // namespace chunktide
