#include "data/token_file.h"

// #embed is standard in C23, and an extension in C++23.
#ifdef __clang__
#pragma clang diagnostic ignored "-Wc23-extensions"
#endif

namespace chunktide::data {

// The text is training data, not documentation: a run that trains on it resumes only while every
// byte stays the same.
std::string_view GetBuiltInText() {
  // NOLINTNEXTLINE(modernize-avoid-c-arrays)
  static constexpr unsigned char kBytes[] = {
#embed "built_in_text.txt"
  };
  return {reinterpret_cast<const char*>(kBytes), sizeof kBytes};
}

}  // namespace chunktide::data
