#pragma once

#include "data/npy.h"

namespace chunktide::data {

struct FileFormat {
  ArrayLayout layout;
  bool is_text = false;
};

// Determines how `file` stores its tokens, from its extension and its contents. Rejects a file
// whose contents do not match its extension.
absl::StatusOr<FileFormat> DetectFileFormat(const File& file);

}  // namespace chunktide::data
