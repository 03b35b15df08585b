#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/core/StorageImpl.h>

#include <memory>
#include <string>

#include "base/ids.h"
#include "base/mutex.h"

namespace chunktide {

class ManagedModel;

// A weak_ptr that is also expired in a forked child, which has neither the model's threads nor its
// host memory.
class WeakManagedModel {
 public:
  WeakManagedModel() = default;
  explicit WeakManagedModel(std::weak_ptr<ManagedModel> model) : model_(std::move(model)) {}
  std::shared_ptr<ManagedModel> lock() const {
    return fork_count_ == GetForkCount() ? model_.lock() : nullptr;
  }

 private:
  static int GetForkCount();
  std::weak_ptr<ManagedModel> model_;
  int fork_count_ = GetForkCount();
};

// The dispatch key that managed tensors carry, and that their views inherit. It is above autograd,
// and core PyTorch does not use it.
inline constexpr c10::DispatchKey kManagedKey = c10::DispatchKey::DeferredInit;

// A storage that owns no memory. Unless its data pointer is set, an access that bypasses the
// dispatcher (data_ptr, serialization, numpy) throws `message`, with its API names translated.
class GuardedStorage : public c10::StorageImpl {
 public:
  GuardedStorage(size_t size, c10::Device device, const std::string& message);

  // Pairs of calls may nest. Thread-safe.
  void SetDataPointer(void* data);
  void ClearDataPointer();

 protected:
  // Sets the data pointer until the storage is destroyed.
  void SetPermanentDataPointer(void* data);

 private:
  void UpdateDataPointer(void* data);

  Mutex mutex_;
  int use_count_ ABSL_GUARDED_BY(mutex_) = 0;
};

// The storage of one weight and its views. Its data pointer is set only while it is acquired, even
// if it is resident, so that no program works under one budget and fails under another.
class ManagedStorage final : public GuardedStorage {
 public:
  ManagedStorage(size_t size, c10::Device device, const std::string& name,
                 std::weak_ptr<ManagedModel> model, TensorId id);

  // Returns null for an unmanaged or undefined tensor.
  static ManagedStorage* FromTensor(const at::TensorBase& tensor) {
    if (!tensor.key_set().has(kManagedKey) || !tensor.has_storage()) return nullptr;
    return dynamic_cast<ManagedStorage*>(tensor.storage().unsafeGetStorageImpl());
  }

  // Null after the engine has been destroyed.
  std::shared_ptr<ManagedModel> model() const { return model_.lock(); }
  TensorId id() const { return id_; }

  // Ends the engine's management of this storage. Its views then read and write `values`.
  void Detach(at::TensorBase values);

 private:
  WeakManagedModel model_;
  const TensorId id_;
  at::TensorBase detached_values_;
};

}  // namespace chunktide
