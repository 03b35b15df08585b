#pragma once

#include <array>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "chunktide/precision.h"

// The safetensors format: an 8-byte header length, a JSON header, and then the tensor data.
namespace chunktide {

struct TensorInfo {
  std::string name;
  std::string dtype;  // The safetensors name, such as "F32" or "BF16".
  std::vector<int64_t> shape;

  Bytes GetElementSize() const;  // Zero if `dtype` is unknown.
  int64_t GetElementCount() const;
  Bytes GetByteSize() const { return GetElementSize() * GetElementCount(); }
  // False if `dtype` is unknown, or if the byte size would overflow.
  bool HasByteSize(int64_t byte_count) const;
};

inline constexpr std::array kPrecisionDtypes = {"F32", "BF16", "F16"};  // Indexed by Precision.
std::string ToDtype(Precision precision);
std::optional<Precision> ParseDtype(const std::string& dtype);

// Reads the tensors of one or more files. AddFile validates the header against the file's size.
class SafetensorsReader {
 public:
  absl::Status AddFile(const std::filesystem::path& path);

  // Returns null if no tensor has this name.
  const TensorInfo* FindTensor(const std::string& name) const;
  std::vector<std::string> GetNames() const;

  // Both require that the tensor exists.
  Bytes GetOffset(const std::string& name) const { return entries_.at(name).offset; }
  absl::Status Read(const std::string& name, void* destination) const;

 private:
  struct Entry {
    TensorInfo info;
    std::shared_ptr<const File> file;
    Bytes offset;
  };

  std::map<std::string, Entry> entries_;
};

// The header and offsets of a new file. Wider dtypes come first, so that every element is aligned.
struct SafetensorsLayout {
  explicit SafetensorsLayout(const std::vector<TensorInfo>& tensors);

  std::string header;
  std::vector<Bytes> offsets;  // In the order of `tensors`.
  Bytes size;
};

// Writes byte ranges in any order, so that no tensor has to be entirely in memory.
class SafetensorsWriter {
 public:
  static absl::StatusOr<SafetensorsWriter> Create(const std::filesystem::path& path,
                                                  const std::vector<TensorInfo>& tensors);

  // `offset` is relative to the tensor's first byte. Thread-safe.
  absl::Status Write(size_t tensor_index, Bytes offset, const void* data, Bytes size) const {
    return file_.Write(offsets_.at(tensor_index) + offset, data, size);
  }
  absl::Status Finish() const { return file_.Sync(); }

 private:
  SafetensorsWriter(File file, std::vector<Bytes> offsets)
      : file_(std::move(file)), offsets_(std::move(offsets)) {}

  File file_;
  std::vector<Bytes> offsets_;
};

}  // namespace chunktide
