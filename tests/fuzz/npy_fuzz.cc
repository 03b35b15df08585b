#include "support/reader_properties.h"

// NOLINTNEXTLINE(misc-use-internal-linkage): libFuzzer calls it.
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  chunktide::CheckAnyNpy({data, size});
  return 0;
}
