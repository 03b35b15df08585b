#include "base/status.h"

#include <array>

#include "absl/strings/cord.h"

namespace chunktide {

constexpr const char* kPayloadKey = "chunktide/error_kind";

absl::Status MakeError(ErrorKind kind, std::string_view message) {
  using enum absl::StatusCode;
  constexpr std::array kCodes = {kFailedPrecondition, kResourceExhausted, kDataLoss, kAborted};
  absl::Status status(kCodes[std::to_underlying(kind)], {message.data(), message.size()});
  const char payload = std::to_underlying(kind);
  status.SetPayload(kPayloadKey, absl::Cord(absl::string_view(&payload, 1)));
  return status;
}

ErrorKind GetErrorKind(const absl::Status& status) {
  const auto payload = status.GetPayload(kPayloadKey);
  return payload ? static_cast<ErrorKind>((*payload)[0]) : ErrorKind::kRecoverable;
}

}  // namespace chunktide
