#include "chunktide/version.h"

const char* chunktide::Version() { return CHUNKTIDE_VERSION; }
