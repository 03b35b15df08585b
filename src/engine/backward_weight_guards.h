#pragma once

#include <cstdint>

namespace chunktide {

class ManagedModel;

// While it exists, a backward node that was created in a HeldWeights scope acquires that scope's
// weights when it runs.
class BackwardWeightGuards {
 public:
  BackwardWeightGuards();
  BackwardWeightGuards(const BackwardWeightGuards&) = delete;
  BackwardWeightGuards& operator=(const BackwardWeightGuards&) = delete;
  ~BackwardWeightGuards();

  // Removes the nodes of `model` that have not run, since they cannot run after an update.
  static void UnregisterNodes(const ManagedModel& model);

 private:
  uint64_t callback_handle_ = 0;
};

}  // namespace chunktide
