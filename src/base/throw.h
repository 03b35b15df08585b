#pragma once

#include <string>
#include <utility>

#include "base/interpreter_hooks.h"
#include "base/status.h"
#include "chunktide/error.h"

namespace chunktide {

// The boundary between the core, which returns a Status, and the public API, which throws.
inline void OrThrow(const absl::Status& status) {
  if (status.ok()) return;
  const std::string message = interpreter_hooks.translate_api_names(std::string(status.message()));
  if (IsOutOfBudget(status)) interpreter_hooks.throw_out_of_budget(message);
  if (GetErrorKind(status) == ErrorKind::kCorrupt) throw DamagedCheckpoint(message);
  throw Error(message);
}

template <typename T>
T OrThrow(absl::StatusOr<T> result) {
  OrThrow(result.status());
  return *std::move(result);
}

}  // namespace chunktide
