#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <vector>

namespace torch::nn {
class Module;
}

namespace chunktide {

// Acquires weights on the device, for code that calls their data_ptr(), such as a custom kernel.
// Autograd nodes that are created in the scope acquire them again when they run. Outside a scope
// data_ptr() throws. Tensors that no engine manages are ignored.
class HeldWeights {
 public:
  // A write through data_ptr() persists only with kWrite.
  enum class Mode : uint8_t { kRead, kWrite };

  explicit HeldWeights(const std::vector<at::Tensor>& weights, Mode mode = Mode::kRead);
  explicit HeldWeights(const torch::nn::Module& module, Mode mode = Mode::kRead);
  HeldWeights(const HeldWeights&) = delete;
  HeldWeights& operator=(const HeldWeights&) = delete;
  ~HeldWeights();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace chunktide
