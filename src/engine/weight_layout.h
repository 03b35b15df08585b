#pragma once

// Selects the tensors that the engine manages, and maps their elements to its flat storage.

#include <ATen/core/Tensor.h>

#include "base/bytes.h"
#include "chunktide/engine.h"

namespace chunktide {

at::ScalarType ToScalarType(Precision precision);

inline Bytes GetByteSize(const at::Tensor& tensor) {
  return Bytes(tensor.numel() * tensor.element_size());
}

// Returns the floating-point weights without duplicates. Throws if one cannot be managed.
NamedTensors GetDistinctWeights(const ModelTensors& model);
// Returns the defined integer weights and buffers.
NamedTensors GetUnmanagedTensors(const ModelTensors& model);

bool IsPlaceholder(const at::Tensor& weight);

// Returns a tensor with the shape of `like`, and its strides if it is non-overlapping and dense.
at::Tensor MakeTensorFromStorage(c10::Storage storage, c10::DispatchKeySet keys,
                                 at::ScalarType dtype, const at::Tensor& like);

// Returns `values` with the strides of `like`, aligned for the kernels. Copies only if needed.
at::Tensor MatchStrides(const at::Tensor& like, const at::Tensor& values,
                        const at::TensorOptions& options);

}  // namespace chunktide
