#pragma once

#include <fcntl.h>

#include <filesystem>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "base/bytes.h"
#include "base/status.h"

namespace chunktide {

// An open file. Error messages include its path. Read and Write are thread-safe.
class File {
 public:
  static constexpr Bytes kDirectAlignment = KiB(4);

  enum Mode {  // NOLINT(performance-enum-size): the values are flags of open(2).
    kRead = O_RDONLY | O_NONBLOCK,
    kTruncate = O_WRONLY | O_CREAT | O_TRUNC,
    kCreateNew = O_WRONLY | O_CREAT | O_EXCL,  // Fails if the file exists.
    kReadWrite = O_RDWR | O_CREAT,
  };

  static absl::StatusOr<File> Open(const std::filesystem::path& path, Mode mode = kRead);

  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  const std::filesystem::path& path() const { return path_; }
  Bytes size() const { return size_; }

  // Fails on a short read. Up to `padding` bytes after `destination + size` may be overwritten.
  absl::Status Read(Bytes offset, Bytes size, void* destination, Bytes padding = Bytes()) const;
  absl::StatusOr<std::string> ReadString(Bytes offset, Bytes size) const;

  absl::Status Write(Bytes offset, const void* data, Bytes size) const;
  absl::Status Append(std::string_view text);
  absl::Status Resize(Bytes size);
  // Blocks until the contents are durable.
  absl::Status Sync() const;

  // Hints (O_DIRECT and fallocate) that a file system may ignore. After BypassCache, every address,
  // offset and size must be a multiple of kDirectAlignment. If the file system needs a larger
  // alignment, reads and writes use the page cache.
  void BypassCache() const;
  void Reserve(Bytes size) const;

  // Acquires an exclusive flock until the file is closed. Unless `wait` is true, returns false if
  // another descriptor owns the lock. Returns true if the file system has no locks.
  absl::StatusOr<bool> Lock(bool wait) const;

  // Returns an InvalidArgument error with the message "PATH: " followed by `parts`.
  absl::Status MakeInvalidError(const auto&... parts) const {
    return MakeInputError(path_.string(), ": ", parts...);
  }

 private:
  File(std::filesystem::path path, int descriptor)
      : path_(std::move(path)), descriptor_(descriptor) {}

  std::filesystem::path path_;
  int descriptor_;
  Bytes size_;
};

// Converts `error`, if it is set, to a Status with the message "cannot ACTION PATH: reason".
absl::Status MakeFileStatus(const char* action, const std::filesystem::path& path,
                            const std::error_code& error);

// Rejects a file larger than `limit` without reading it.
absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path, Bytes limit);
absl::Status WriteFile(const std::filesystem::path& path, std::string_view contents);

// `write` creates and syncs a file under a unique temporary name, which then replaces `path`
// atomically. Blocks until the new file is durable.
absl::Status ReplaceFile(const std::filesystem::path& path,
                         absl::FunctionRef<absl::Status(const std::filesystem::path&)> write);
absl::Status ReplaceFile(const std::filesystem::path& path, std::string_view contents);

// Returns 16 random hexadecimal digits, for names that must be unique across processes and hosts.
std::string MakeUniqueToken();

absl::Status CreateDirectories(const std::filesystem::path& path);
absl::Status RenamePath(const std::filesystem::path& source,
                        const std::filesystem::path& destination);
// Blocks until the directory's entries are durable.
absl::Status SyncDirectory(const std::filesystem::path& path);

}  // namespace chunktide
