#pragma once

#include <cstdint>
#include <string_view>

#include "base/bytes.h"

namespace chunktide {

// CRC-32C, as in iSCSI and TFRecord files.
uint32_t ComputeCrc32c(const void* data, Bytes size);
inline uint32_t ComputeCrc32c(std::string_view text) {
  return ComputeCrc32c(text.data(), Bytes(std::ssize(text)));
}

}  // namespace chunktide
