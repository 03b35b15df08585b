#include "base/checksum.h"

#include <isa-l/crc.h>

#include <algorithm>

namespace chunktide {

uint32_t ComputeCrc32c(const void* data, Bytes size) {
  constexpr Bytes kMaxCallSize = GiB(1);  // ISA-L takes the length as an int.
  auto* bytes = static_cast<unsigned char*>(const_cast<void*>(data));
  uint32_t crc = ~0U;
  for (Bytes offset; offset < size; offset += kMaxCallSize) {
    crc = crc32_iscsi(bytes + offset.count(),
                      static_cast<int>(std::min(size - offset, kMaxCallSize).count()), crc);
  }
  return ~crc;
}

}  // namespace chunktide
