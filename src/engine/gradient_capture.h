#pragma once

#include <torch/csrc/autograd/edge.h>

#include <memory>

#include "engine/managed_model.h"

namespace chunktide {

// Takes a weight's gradient from autograd as soon as it exists, and leaves a marker as its grad().
// The accumulator's hooks can fire several times a step, or with no gradient.
//
// The marker throws when it is read, so that clip_grad_norm_ or a second optimizer cannot silently
// do nothing. If the caller resets it, as zero_grad does, the gradient is discarded. If the caller
// replaces it with a tensor, that tensor becomes the gradient.
class GradientCapture : public std::enable_shared_from_this<GradientCapture> {
 public:
  GradientCapture(ManagedModel& model, TensorId id) : model_(model), id_(id) {}
  GradientCapture(const GradientCapture&) = delete;
  GradientCapture& operator=(const GradientCapture&) = delete;
  ~GradientCapture() { ClearMarker(/*updated=*/false); }

  // Adds the hooks to the weight's gradient accumulator. A shared_ptr must own this object.
  void RegisterHooks();
  // Applies the caller's reset or replacement of the marker.
  void ReconcileMarker();
  // Sets the marker as the weight's grad(), to show that it has a gradient.
  void SetMarker();
  // Removes the marker. With `updated`, graphs that saved a marked weight can no longer be used.
  void ClearMarker(bool updated);

 private:
  struct ResetGradPreHook;
  void ConsumeGradient();

  ManagedModel& model_;
  const TensorId id_;
  const ManagedModel::Weight& weight_ = model_.weights()[id_];
  decltype(torch::autograd::Edge::function) accumulator_;  // The weight has only a weak reference.
  at::Tensor marker_;
  bool has_marker_ = false;
};

}  // namespace chunktide
