#pragma once

#include <torch/csrc/autograd/edge.h>

#include <vector>

#include "chunktide/recompute.h"
#include "runtime/activation_cache.h"

namespace chunktide {

// One execution of a checkpointed region, with a separate autograd graph that owns its activations.
//
// Forward builds the graph even if it is freed at once, since operators may round differently with
// gradients off. A retained graph is not connected to the model's, since that would change the
// order in which gradients are added. So results are bitwise identical with and without retention.
class RegionGraph final : public ActivationOwner {
 public:
  // `outputs` receives the region's results, detached from the graph.
  RegionGraph(const Region& region, const std::vector<at::Tensor>& inputs,
              std::vector<at::Tensor>& outputs);

  RegionGraph(const RegionGraph&) = delete;
  RegionGraph& operator=(const RegionGraph&) = delete;
  // Frees the activations even if the caller has a reference to one of them, as for logging.
  ~RegionGraph() override;

  // False once an input or an output has been changed in place, since the graph may need it.
  bool IsUnmodified() const;

  // Maps output gradients to input gradients, any of which may be undefined. Call it at most once.
  std::vector<at::Tensor> Backward(const std::vector<at::Tensor>& gradients) const;

 private:
  void RecordVersion(const at::Tensor& tensor);

  // Node sequence numbers are per thread, and on CUDA backward runs on a separate thread.
  uint64_t thread_id_;
  uint64_t first_node_;
  uint64_t end_node_;
  std::vector<at::Tensor> inputs_;
  std::vector<torch::autograd::Edge> outputs_;  // Not tensors, which backward seldom needs.
  std::vector<std::pair<c10::VariableVersion, uint32_t>> versions_;
};

}  // namespace chunktide
