#pragma once

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

namespace chunktide {

namespace py = pybind11;

// Releases the GIL, which autograd's threads need, and translates exceptions as PyTorch does. Every
// call that locks the runtime needs this, since freeing a tensor under that lock can take the GIL.
template <typename Function>
auto WithoutGil(Function function) {
  return torch::wrap_pybind_function_no_gil(std::move(function));
}

void BindCheckpoints(py::module_& module);

}  // namespace chunktide
