#include <ATen/SequenceNumber.h>
#include <gtest/gtest.h>
#include <torch/types.h>

#include <thread>

#include "engine/region_graph.h"

namespace chunktide {
namespace {

// On CUDA a region is recomputed on autograd's device thread, whose nodes repeat the sequence
// numbers of the forward thread's.
TEST(RegionGraph, PreservesCapturedNodeFromAnotherThreadWithSameSequenceNumber) {
  const at::Tensor weight = at::full({2}, 3.0).requires_grad_();
  at::Tensor captured;
  std::jthread([&] { captured = weight * weight; }).join();
  std::jthread([&] {
    ASSERT_EQ(at::sequence_number::peek(), 0);
    std::vector<at::Tensor> outputs;
    const RegionGraph graph(
        [&](const std::vector<at::Tensor>& inputs) { return std::vector{inputs[0] * captured}; },
        {at::ones({2})}, outputs);
  }).join();
  captured.sum().backward();
  EXPECT_TRUE(weight.grad().equal(at::full({2}, 6.0)));
}

}  // namespace
}  // namespace chunktide
