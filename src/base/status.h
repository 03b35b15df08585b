#pragma once

#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define CT_RETURN_IF_ERROR(expression)                                            \
  do {                                                                            \
    if (absl::Status ct_status = (expression); !ct_status.ok()) return ct_status; \
  } while (false)

#define CT_JOIN_INNER(a, b) a##b
#define CT_JOIN(a, b) CT_JOIN_INNER(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define CT_ASSIGN_OR_RETURN(target, expression)                                         \
  auto CT_JOIN(ct_result, __LINE__) = (expression);                                     \
  if (!CT_JOIN(ct_result, __LINE__).ok()) return CT_JOIN(ct_result, __LINE__).status(); \
  target = *std::move(CT_JOIN(ct_result, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

// Aborts if an internal invariant is violated, in release builds too. Invalid input is a Status.
#define CT_CHECK(condition) \
  ((condition) ? void() : ::chunktide::AbortOnFailedCheck(#condition, __FILE__, __LINE__))

namespace chunktide {

// What an error means for the caller. Control flow depends on this, and not on a Status's code,
// which only describes the cause.
enum class ErrorKind : char {
  kRecoverable,  // The call had no effect, and the engine stays usable.
  kOutOfBudget,  // Recoverable by evicting or by raising a budget. Thrown as OutOfBudget.
  kCorrupt,      // A checkpoint differs from what was written. Thrown as DamagedCheckpoint.
  kFatal,        // State may be lost, so every later call on the engine fails.
};

absl::Status MakeError(ErrorKind kind, std::string_view message);

// A Status that does not come from MakeError is kRecoverable.
ErrorKind GetErrorKind(const absl::Status& status);

inline bool IsOutOfBudget(const absl::Status& status) {
  return GetErrorKind(status) == ErrorKind::kOutOfBudget;
}

// Returns an InvalidArgument error whose message is the concatenation of `parts`.
absl::Status MakeInputError(const auto&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

[[noreturn]] inline void AbortOnFailedCheck(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "%s:%d: chunktide internal check failed: %s\n", file, line, condition);
  std::abort();
}

}  // namespace chunktide
