#pragma once

#include "distributed/communicator.h"
#include "runtime/runtime_context.h"

namespace chunktide {

// A collective: OneBitAdam's step for one tensor, once its variance is frozen. Each rank updates
// the momentum with its local gradient, times `gradient_scale`. The ranks then average it in two
// collectives of one bit an element, and each adds its compression error to its next step. The
// result replaces the gradient. The tensor's pending update must have been launched.
absl::Status AllReduceCompressedMomentum(RuntimeContext& context, Communicator& communicator,
                                         TensorId tensor, double beta1, double gradient_scale);

}  // namespace chunktide
