#include "engine/managed_storage.h"

#include <pthread.h>

#include <utility>

#include "base/interpreter_hooks.h"

namespace chunktide {
namespace {

// LibTorch 2.11 can set a storage's throw-on-access flag, but has no call that clears it. An
// explicit instantiation may name a private member, and a friend function returns the pointer.
bool c10::StorageImpl::* GetThrowFlag();
template <bool c10::StorageImpl::* kMember>
struct ThrowFlagAccessor {
  friend bool c10::StorageImpl::* GetThrowFlag() { return kMember; }
};
template struct ThrowFlagAccessor<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

}  // namespace

int WeakManagedModel::GetForkCount() {
  static int fork_count = 0;
  [[maybe_unused]] static const int kRegistered =
      pthread_atfork(nullptr, nullptr, [] { ++fork_count; });
  return fork_count;
}

GuardedStorage::GuardedStorage(size_t size, c10::Device device, const std::string& message)
    : c10::StorageImpl(use_byte_size_t(), static_cast<int64_t>(size), c10::DataPtr(nullptr, device),
                       /*allocator=*/nullptr, /*resizable=*/false) {
  release_data_and_set_meta_custom_data_ptr_error_msg_(
      interpreter_hooks.translate_api_names(message));
}

void GuardedStorage::SetDataPointer(void* data) {
  const MutexLock lock(mutex_);
  if (use_count_++ == 0) UpdateDataPointer(data);
}

void GuardedStorage::ClearDataPointer() {
  const MutexLock lock(mutex_);
  if (--use_count_ == 0) UpdateDataPointer(nullptr);
}

void GuardedStorage::SetPermanentDataPointer(void* data) {
  const MutexLock lock(mutex_);
  ++use_count_;
  UpdateDataPointer(data);
}

void GuardedStorage::UpdateDataPointer(void* data) {
  this->*GetThrowFlag() = data == nullptr;
  // This also recomputes the storage's cached access check from the flag.
  set_data_ptr_noswap(c10::DataPtr(data, device()));
}

ManagedStorage::ManagedStorage(size_t size, c10::Device device, const std::string& name,
                               std::weak_ptr<ManagedModel> model, TensorId id)
    : GuardedStorage(size, device,
                     "chunktide manages the weight " + name +
                         ", so it has no fixed data pointer. Read it with an operator, such as "
                         "clone(), or acquire it with chunktide::HeldWeights. It cannot be read in "
                         "a forked process, or through a view that outlives the engine"),
      model_(std::move(model)),
      id_(id) {}

void ManagedStorage::Detach(at::TensorBase values) {
  model_ = WeakManagedModel();
  detached_values_ = std::move(values);
  SetPermanentDataPointer(detached_values_.mutable_data_ptr());
}

}  // namespace chunktide
