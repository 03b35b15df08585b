#pragma once

#include <atomic>
#include <source_location>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace chunktide {

// Receives each message, on any thread. src/engine installs one that writes to c10's log.
inline std::atomic<void (*)(std::string_view message, const std::source_location&)> log_sink;

// Records a decision that the caller cannot otherwise observe, such as a replan or a fallback.
// Without a sink, the message is discarded.
inline void Log(std::string_view message,
                std::source_location location = std::source_location::current()) {
  if (const auto sink = log_sink.load()) sink(message, location);
}

// For an error that is not returned: `operation` was optional, or a later call reports the error.
inline void LogIfError(const absl::Status& status, const char* operation,
                       std::source_location location = std::source_location::current()) {
  if (!status.ok()) Log(absl::StrCat(operation, " failed: ", status.message()), location);
}

}  // namespace chunktide
