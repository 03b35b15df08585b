#pragma once

#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "chunktide/error.h"

namespace chunktide {

// Behavior that differs inside a Python process. The extension replaces each hook on import.
struct InterpreterHooks {
  // Errors reach Python through PyTorch's bindings, which translate only PyTorch's own types.
  void (*throw_out_of_budget)(const std::string& message) = [](const std::string& message) {
    throw OutOfBudget(message);
  };
  // Wraps a call that locks a runtime from a thread that may own the GIL. The runtime frees
  // tensors under its lock, which can acquire the GIL.
  void (*run_without_gil)(absl::FunctionRef<void()> call) = [](absl::FunctionRef<void()> call) {
    call();
  };
  // Replaces the C++ API's names in a message, such as Engine::Backward, with the interpreter's.
  std::string (*translate_api_names)(std::string_view message) = [](std::string_view message) {
    return std::string(message);
  };
};

inline constinit InterpreterHooks interpreter_hooks;

}  // namespace chunktide
