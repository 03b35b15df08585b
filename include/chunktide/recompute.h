#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

namespace chunktide {

using Region = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>;

// Activation checkpointing. Runs `region`, frees its activations, and recomputes them in backward
// with the same RNG state. An engine may offload the inputs to the host meanwhile. If its plan has
// free memory, it retains the activations and skips the recomputation. Neither changes a result.
//
// `region` may be called after Recompute has returned, so it must capture by value. Every tensor
// that it needs a gradient for, other than a weight, must be an input, and it must not change an
// input.
std::vector<at::Tensor> Recompute(Region region, const std::vector<at::Tensor>& inputs);
at::Tensor Recompute(std::function<at::Tensor(const at::Tensor&)> region, const at::Tensor& input);

}  // namespace chunktide
