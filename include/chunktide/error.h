#pragma once

#include <stdexcept>

namespace chunktide {

// The base of the library's exceptions. The engine stays usable unless the message says otherwise.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// An allocation does not fit the device budget or the host budget.
class OutOfBudget : public Error {
 public:
  using Error::Error;
};

// A checkpoint is corrupt: truncated, or modified since it was written.
class DamagedCheckpoint : public Error {
 public:
  using Error::Error;
};

}  // namespace chunktide
