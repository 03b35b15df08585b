#pragma once

#include <cstdint>

// Registers the optimizers. For each name X, a file in src/optim defines MakeXOptimizer.
#define CHUNKTIDE_FORALL_UPDATE_RULES(_) _(Adam) _(Lamb) _(OneBitAdam) _(Sgd)

namespace chunktide {

// kAdam, kLamb and so on. kAdam includes AdamW.
enum class UpdateRule : uint8_t {
#define CHUNKTIDE_DEFINE_ENUMERATOR(name) k##name,
  CHUNKTIDE_FORALL_UPDATE_RULES(CHUNKTIDE_DEFINE_ENUMERATOR)
#undef CHUNKTIDE_DEFINE_ENUMERATOR
};

}  // namespace chunktide
