#pragma once

namespace chunktide {

// Returns the version of the loaded library, such as "0.1.0".
const char* Version();

}  // namespace chunktide
