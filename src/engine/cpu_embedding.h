#pragma once

// CPU embeddings stay on the host. Only the rows that a batch uses, and their gradients, are
// copied. Any other operator, such as a tied output layer, fetches the full weight.

#include <ATen/core/dispatch/Dispatcher.h>

#include "engine/managed_model.h"

namespace chunktide {

// If `op` is aten::embedding and `storage` is a CPU embedding, runs `op` and returns true.
bool TryCpuEmbeddingLookup(const c10::OperatorHandle& op, const ManagedStorage& storage,
                           bool training, torch::jit::Stack& stack);

}  // namespace chunktide
