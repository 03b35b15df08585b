#include "command/output_lock.h"

#include <unistd.h>

#include <format>

#include "base/throw.h"

namespace chunktide::command {
namespace {

namespace fs = std::filesystem;

constexpr const char* kDefaultParent = "out";

// Returns an empty path if neither --output_dir nor --job_name is set.
fs::path GetNamedDirectory(const TrainOptions& options) {
  if (options.job_name.empty()) {
    if (options.output_dir.empty() && options.checkpoints.resume) {
      throw Error("--resume needs --output_dir or --job_name");
    }
    return options.output_dir;
  }
  if (fs::path(options.job_name).filename() != options.job_name ||
      options.job_name.starts_with('.')) {
    throw Error("--job_name is " + options.job_name +
                ", expected a directory name without a slash or a leading dot");
  }
  return fs::path(options.output_dir.empty() ? kDefaultParent : options.output_dir) /
         options.job_name;
}

}  // namespace

OutputLock::OutputLock(const TrainOptions& options) : path_(GetNamedDirectory(options)) {
  if (path_.empty()) path_ = CreateNumberedDirectory();
  if (fs::exists(path_) && !fs::is_directory(path_)) {
    throw Error(path_.string() + " is not a directory");
  }
  CreateMissingDirectories(path_);
  absl::StatusOr<LockFile> lock = LockFile::Acquire(path_ / ".run.lock", /*wait=*/false);
  if (absl::IsAlreadyExists(lock.status())) {
    throw Error("another run is writing to " + path_.string());
  }
  lock_.emplace(OrThrow(std::move(lock)));
}

OutputLock::~OutputLock() {
  lock_.reset();
  for (const fs::path& directory : created_directories_) rmdir(directory.c_str());
}

void OutputLock::CreateMissingDirectories(const fs::path& path) {
  for (fs::path ancestor = path; !ancestor.empty() && !OrThrow(PathExists(ancestor));
       ancestor = ancestor.parent_path()) {
    created_directories_.push_back(ancestor);
  }
  OrThrow(CreateDirectories(path));
}

// mkdir is atomic, so concurrent runs get distinct directories.
fs::path OutputLock::CreateNumberedDirectory() {
  CreateMissingDirectories(kDefaultParent);
  for (int number = 1;; ++number) {
    fs::path path = fs::path(kDefaultParent) / std::format("run-{}", number);
    std::error_code error;
    if (fs::create_directory(path, error)) {
      created_directories_.insert(created_directories_.begin(), path);
      OrThrow(SyncDirectory(kDefaultParent));
      return path;
    }
    if (error != std::errc::file_exists) OrThrow(MakeFileStatus("create", path, error));
  }
}

}  // namespace chunktide::command
