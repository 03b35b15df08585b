#include "base/file.h"

#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <format>
#include <optional>
#include <random>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"

namespace chunktide {
namespace {

namespace fs = std::filesystem;

absl::Status MakeErrnoStatus(const char* action, const fs::path& path) {
  return MakeFileStatus(action, path, {errno, std::generic_category()});
}

fs::path GetParentDirectory(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

// Calls `transfer(completed_bytes)`, which wraps pread or pwrite, until `size` bytes are complete
// or the file ends. Returns the completed byte count, or nullopt with errno set.
std::optional<Bytes> TransferAll(int descriptor, Bytes size, auto transfer) {
  Bytes completed;
  while (completed < size) {
    ssize_t count = TEMP_FAILURE_RETRY(transfer(completed));
    // The file system needs a larger alignment than kDirectAlignment, so retry without O_DIRECT.
    if (count < 0 && errno == EINVAL) {
      fcntl(descriptor, F_SETFL, 0);
      count = TEMP_FAILURE_RETRY(transfer(completed));
    }
    if (count < 0) return std::nullopt;
    if (count == 0) break;
    completed += Bytes(count);
  }
  return completed;
}

}  // namespace

absl::StatusOr<File> File::Open(const fs::path& path, Mode mode) {
  const int descriptor = open(path.c_str(), mode | O_CLOEXEC, 0666);
  if (descriptor < 0) return MakeErrnoStatus("open", path);
  File file(path, descriptor);
  struct stat info{};
  if (fstat(descriptor, &info) != 0) return MakeErrnoStatus("open", path);
  if (!S_ISREG(info.st_mode)) return file.MakeInvalidError("this is not a regular file");
  file.size_ = Bytes(info.st_size);
  return file;
}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)),
      descriptor_(std::exchange(other.descriptor_, -1)),
      size_(other.size_) {}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

absl::Status File::Read(Bytes offset, Bytes size, void* destination, Bytes padding) const {
  const std::optional<Bytes> read_bytes = TransferAll(descriptor_, size, [&](Bytes completed) {
    return pread(descriptor_, static_cast<std::byte*>(destination) + completed,
                 (size + padding - completed).size(), (offset + completed).count());
  });
  if (!read_bytes) return MakeErrnoStatus("read", path_);
  if (*read_bytes >= size) return absl::OkStatus();
  return MakeInvalidError("the file is truncated: it has ", size_.count(),
                          " bytes, expected at least ", (offset + size).count());
}

absl::StatusOr<std::string> File::ReadString(Bytes offset, Bytes size) const {
  std::string text(size.size(), '\0');
  CT_RETURN_IF_ERROR(Read(offset, size, text.data()));
  return text;
}

absl::Status File::Write(Bytes offset, const void* data, Bytes size) const {
  const std::optional<Bytes> written_bytes = TransferAll(descriptor_, size, [&](Bytes completed) {
    return pwrite(descriptor_, static_cast<const std::byte*>(data) + completed,
                  (size - completed).size(), (offset + completed).count());
  });
  return written_bytes == size ? absl::OkStatus() : MakeErrnoStatus("write", path_);
}

absl::Status File::Append(std::string_view text) {
  CT_RETURN_IF_ERROR(Write(size_, text.data(), Bytes(std::ssize(text))));
  size_ += Bytes(std::ssize(text));
  return absl::OkStatus();
}

absl::Status File::Resize(Bytes size) {
  if (ftruncate(descriptor_, size.count()) != 0) return MakeErrnoStatus("write", path_);
  size_ = size;
  return absl::OkStatus();
}

absl::Status File::Sync() const {
  return fsync(descriptor_) == 0 ? absl::OkStatus() : MakeErrnoStatus("write", path_);
}

void File::BypassCache() const { fcntl(descriptor_, F_SETFL, O_DIRECT); }

void File::Reserve(Bytes size) const { fallocate(descriptor_, 0, 0, size.count()); }

absl::StatusOr<bool> File::Lock(bool wait) const {
  if (TEMP_FAILURE_RETRY(flock(descriptor_, LOCK_EX | (wait ? 0 : LOCK_NB))) == 0) {
    // A lock on a file that was deleted after it was opened has no effect, so return kNotFound.
    struct stat opened{};
    struct stat named{};
    if (stat(path_.c_str(), &named) != 0) return MakeErrnoStatus("lock", path_);
    if (fstat(descriptor_, &opened) == 0 && opened.st_ino == named.st_ino) return true;
    return absl::NotFoundError(path_.string() + " was replaced");
  }
  if (errno == ESTALE) return absl::NotFoundError(path_.string() + " was deleted");
  if (errno == EWOULDBLOCK) return false;
  if (errno == ENOSYS || errno == EOPNOTSUPP || errno == ENOLCK) return true;
  return MakeErrnoStatus("lock", path_);
}

absl::Status MakeFileStatus(const char* action, const fs::path& path,
                            const std::error_code& error) {
  if (!error) return absl::OkStatus();
  return {error == std::errc::no_such_file_or_directory ? absl::StatusCode::kNotFound
                                                        : absl::StatusCode::kUnavailable,
          absl::StrCat("cannot ", action, " ", path.string(), ": ", error.message())};
}

absl::StatusOr<std::string> ReadFile(const fs::path& path, Bytes limit) {
  CT_ASSIGN_OR_RETURN(const File file, File::Open(path));
  if (file.size() > limit) {
    return file.MakeInvalidError("the file has ", ToString(file.size()), ", and the limit is ",
                                 ToString(limit));
  }
  return file.ReadString(Bytes(), file.size());
}

absl::Status WriteFile(const fs::path& path, std::string_view contents) {
  CT_ASSIGN_OR_RETURN(File file, File::Open(path, File::kTruncate));
  CT_RETURN_IF_ERROR(file.Append(contents));
  return file.Sync();
}

absl::Status ReplaceFile(const fs::path& path,
                         absl::FunctionRef<absl::Status(const fs::path&)> write) {
  const fs::path temporary_path = std::format("{}.{}.partial", path.string(), MakeUniqueToken());
  const absl::Cleanup cleanup = [&] { unlink(temporary_path.c_str()); };
  CT_RETURN_IF_ERROR(write(temporary_path));
  CT_RETURN_IF_ERROR(RenamePath(temporary_path, path));
  return SyncDirectory(GetParentDirectory(path));
}

absl::Status ReplaceFile(const fs::path& path, std::string_view contents) {
  return ReplaceFile(
      path, [&](const fs::path& temporary_path) { return WriteFile(temporary_path, contents); });
}

std::string MakeUniqueToken() {
  std::random_device random;
  return std::format("{:08x}{:08x}", random(), random());
}

absl::Status CreateDirectories(const fs::path& path) {
  std::error_code error;
  if (fs::is_directory(path, error)) return absl::OkStatus();
  const fs::path parent = GetParentDirectory(path);
  if (parent != path) CT_RETURN_IF_ERROR(CreateDirectories(parent));
  fs::create_directory(path, error);
  CT_RETURN_IF_ERROR(MakeFileStatus("create", path, error));
  // The files in `path` are durable only if its entry in `parent` is.
  return SyncDirectory(parent);
}

absl::Status RenamePath(const fs::path& source, const fs::path& destination) {
  return rename(source.c_str(), destination.c_str()) == 0 ? absl::OkStatus()
                                                          : MakeErrnoStatus("write", destination);
}

absl::Status SyncDirectory(const fs::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  // A directory that may be written but not read cannot be opened, and so cannot be synced.
  if (descriptor < 0) return errno == EACCES ? absl::OkStatus() : MakeErrnoStatus("open", path);
  const absl::Cleanup cleanup = [=] { close(descriptor); };
  // EINVAL: the file system has nothing to flush for a directory.
  return fsync(descriptor) == 0 || errno == EINVAL ? absl::OkStatus()
                                                   : MakeErrnoStatus("write", path);
}

}  // namespace chunktide
