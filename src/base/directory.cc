#include "base/directory.h"

#include <unistd.h>

#include <algorithm>
#include <format>

#include "base/status.h"

namespace chunktide {

namespace fs = std::filesystem;

absl::StatusOr<bool> PathExists(const fs::path& path) {
  std::error_code error;
  const bool exists = fs::exists(path, error);
  CT_RETURN_IF_ERROR(MakeFileStatus("access", path, error));
  return exists;
}

absl::StatusOr<std::vector<fs::path>> ListDirectory(const fs::path& directory) {
  std::vector<fs::path> paths;
  std::error_code error;
  fs::directory_iterator entry(directory, error);
  if (error == std::errc::no_such_file_or_directory) {
    for (fs::path path = directory; path.has_relative_path(); path = path.parent_path()) {
      if (!fs::is_symlink(path, error) || fs::exists(path, error)) continue;
      return absl::UnavailableError(
          std::format("cannot list {}: the target of the symbolic link {} does not exist",
                      directory.string(), path.string()));
    }
    return paths;
  }
  for (; !error && entry != fs::directory_iterator(); entry.increment(error)) {
    paths.push_back(entry->path());
  }
  CT_RETURN_IF_ERROR(MakeFileStatus("list", directory, error));
  std::ranges::sort(paths);
  return paths;
}

absl::Status RemoveFile(const fs::path& path) {
  std::error_code error;
  fs::remove(path, error);
  return MakeFileStatus("delete", path, error);
}

absl::Status RemoveRecursively(const fs::path& path) {
  std::error_code error;
  fs::remove_all(path, error);
  return MakeFileStatus("delete", path, error);
}

absl::StatusOr<LockFile> LockFile::Acquire(const fs::path& path, bool wait) {
  for (;;) {
    CT_ASSIGN_OR_RETURN(File file, File::Open(path, File::kReadWrite));
    const absl::StatusOr<bool> locked = file.Lock(wait);
    // The previous owner deleted the file that this process had opened.
    if (absl::IsNotFound(locked.status())) continue;
    CT_RETURN_IF_ERROR(locked.status());
    if (*locked) return LockFile(std::move(file));
    return absl::AlreadyExistsError(path.string() + " is locked by another process");
  }
}

LockFile::~LockFile() {
  if (file_ != nullptr) unlink(file_->path().c_str());
}

}  // namespace chunktide
