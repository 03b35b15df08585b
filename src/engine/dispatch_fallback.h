#pragma once

#include <memory>
#include <vector>

#include "chunk/chunk_manager.h"
#include "engine/managed_storage.h"

namespace chunktide {

// Registers the dispatcher fallback that acquires an operator's managed weights while it runs.
void RegisterDispatchFallback();

// Acquires one weight on the device and sets its data pointer. A no-op if its engine is destroyed.
class WeightGuard {
 public:
  WeightGuard(ManagedStorage& storage, Access access, bool training);
  WeightGuard(WeightGuard&&) noexcept = default;
  WeightGuard& operator=(WeightGuard&&) = delete;
  ~WeightGuard();

  const std::shared_ptr<ManagedModel>& model() const { return model_; }

 private:
  c10::intrusive_ptr<ManagedStorage> storage_;
  std::shared_ptr<ManagedModel> model_;
  Access access_;
};

// An acquire or a release of a weight in a checkpointed region.
struct WeightAccess {
  c10::intrusive_ptr<ManagedStorage> storage;
  bool release = false;
  bool training = false;
};

// Repeats the acquires and releases, without running any operator.
void ReplayWeightAccesses(const std::vector<WeightAccess>& access_log);

// Records this thread's weight accesses while it exists.
struct RegionScope {
  RegionScope();
  RegionScope(const RegionScope&) = delete;
  RegionScope& operator=(const RegionScope&) = delete;
  ~RegionScope();

  RegionScope* const outer;
  std::shared_ptr<ManagedModel> model;  // The owner of the last weight that was acquired.
  std::vector<WeightAccess> access_log;
  bool is_retainable = outer == nullptr;  // False if scopes are nested, or a weight is written.
};

}  // namespace chunktide
