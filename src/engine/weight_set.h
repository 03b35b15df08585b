#pragma once

// Detects changes to the set of a model's weights after an engine has taken ownership of them.

#include "chunktide/engine.h"
#include "engine/managed_model.h"

namespace chunktide {

using WeightGetter = decltype(ModelTensors::get_current_weights);

// The result does not extend the lifetime of `model`.
WeightGetter MakeWeightGetter(const torch::nn::Module& model);

// Throws unless the floating-point weights from `get_weights`, which may be null, are exactly those
// that `model` manages. With `trainable_only`, throws only for an unmanaged trainable weight.
void CheckWeightSet(ManagedModel& model, const WeightGetter& get_weights, bool trainable_only);

}  // namespace chunktide
