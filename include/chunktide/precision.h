#pragma once

#include <cstdint>

namespace chunktide {

// A floating-point dtype.
enum class Precision : uint8_t { kFp32, kBf16, kFp16 };

}  // namespace chunktide
