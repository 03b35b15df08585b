#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "base/file.h"

namespace chunktide::data {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

// The layout of an integer array in a file.
struct ArrayLayout {
  Bytes offset;
  int width = 1;  // Bytes per element.
  bool is_signed = false;
  bool big_endian = false;
  std::vector<int64_t> shape;  // One or two dimensions, in row-major order.

  int64_t element_count() const { return shape.size() == 1 ? shape[0] : shape[0] * shape[1]; }
};

// Reads a NumPy file's header, and checks it against the file's size.
absl::StatusOr<ArrayLayout> ReadNpyHeader(const File& file);

}  // namespace chunktide::data
