#include "base/interpreter_hooks.h"

#include <c10/util/Exception.h>
#include <pybind11/pybind11.h>

#include "absl/strings/str_replace.h"

namespace chunktide {
namespace {

void ThrowOutOfMemoryError(const std::string& message) {
  throw c10::OutOfMemoryError(message, /*backtrace=*/nullptr);
}

void RunWithoutGil(absl::FunctionRef<void()> call) {
  std::optional<pybind11::gil_scoped_release> release;
  if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) release.emplace();
  call();
}

// A message must spell a C++ name as it is spelled here.
std::string TranslateApiNames(std::string_view message) {
  return absl::StrReplaceAll(std::string(message),
                             {{"Engine::Backward", "engine.backward"},
                              {"Engine::Step", "engine.step"},
                              {"Engine::Read", "engine.read"},
                              {"Engine::Write", "engine.write"},
                              {"Engine::Save", "engine.save_checkpoint"},
                              {"Engine::Load", "engine.load_checkpoint"},
                              {"chunktide::HeldWeights", "chunktide.held"},
                              {"chunktide::Placeholder", "torch.zeros(()).expand(shape)"}});
}

[[maybe_unused]] const bool kInstalled =
    (interpreter_hooks = {&ThrowOutOfMemoryError, &RunWithoutGil, &TranslateApiNames}, true);

}  // namespace
}  // namespace chunktide
