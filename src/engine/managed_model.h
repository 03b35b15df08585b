#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/Synchronized.h>

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "chunktide/engine.h"
#include "engine/device_context.h"
#include "engine/managed_storage.h"
#include "runtime/runtime.h"

namespace chunktide {

// A model's tensors and the Runtime that manages them. An Engine owns it. Storages, hooks and
// autograd graphs can outlive the engine, so they have weak references.
class ManagedModel : public std::enable_shared_from_this<ManagedModel> {
 public:
  struct Weight {
    std::string name;
    at::Tensor tensor;
    std::optional<size_t> group;  // Its parameter group. Without one, gradients are discarded.
    at::TensorOptions original_options;
    at::Tensor managed;  // `tensor` must alias this. Undefined until TakeOwnership.
    bool was_placeholder = false;
    bool has_fp32_source = false;  // A placeholder of another dtype was filled with fp32 masters.

    bool IsTrainable() const { return group && tensor.requires_grad(); }

    // Tensor::is_alias_of would read the storages' addresses.
    bool IsAttached() const {
      return managed.defined() &&
             ManagedStorage::FromTensor(tensor) == ManagedStorage::FromTensor(managed);
    }
  };

  // One recomputed region, for Reports::recomputation.
  struct RegionTiming {
    std::shared_ptr<const Event> begin;
    std::shared_ptr<const Event> end;
    Bytes input_bytes;
  };

  using GroupIndex = std::map<const c10::TensorImpl*, size_t>;

  // Does not modify the tensors.
  ManagedModel(const ModelTensors& tensors, const GroupIndex& groups, Config config,
               const EngineOptions& options);
  ~ManagedModel();

  // Moves the weights into chunks one at a time. Even if it throws, call RestoreParameters later.
  void TakeOwnership();
  void RestoreParameters() noexcept;

  // Takes ownership again of weights whose data the caller replaced. Throws if one is incompatible.
  void ReattachWeights();

  // Returns null if `tensor` is not managed, or its engine has been destroyed.
  static std::shared_ptr<ManagedModel> FromTensor(const at::Tensor& tensor) {
    const ManagedStorage* storage = ManagedStorage::FromTensor(tensor);
    return storage == nullptr ? nullptr : storage->model();
  }

  bool IsCpuEmbedding(TensorId id) const {
    return runtime_->context().tensors[id].is_cpu_embedding;
  }
  // Whether the managed `tensor` is its full weight, and not a different view of it.
  bool IsFullWeight(const at::Tensor& tensor) const;
  // Returns the weight's original dtype, or fp32 if that is the compute precision.
  Precision GetExportPrecision(TensorId id) const;
  TensorId GetTensorId(const at::Tensor& weight) const;
  at::Tensor ReadPart(TensorId id, Part part);
  void WritePart(TensorId id, Part part, const at::Tensor& values);

  IdVector<TensorId, Weight>& weights() { return weights_; }
  DeviceContext& device_context() const { return *device_context_; }
  Backend& backend() const { return device_context_->backend(); }
  Runtime& runtime() const { return *runtime_; }
  const RankInfo& rank_info() const { return runtime_->sharding().rank_info(); }

  // Returns whether any buffer has been written in place since the previous call.
  bool PollBufferChanges();
  c10::Synchronized<std::vector<RegionTiming>>& region_timings() { return region_timings_; }

  // A recomputed region uses the count to detect an update between its forward and its backward.
  void RecordUpdate();
  int64_t update_count() const { return update_count_; }

 private:
  void CheckRanksMatch() const;
  void RestoreWeights();
  void RestoreChunkGroup(ChunkGroupId chunk_group_id);
  void CreateStorage(TensorId id);

  const at::ScalarType dtype_;
  IdVector<TensorId, Weight> weights_;
  std::vector<std::pair<at::Tensor, at::Device>> unmanaged_tensors_;  // With the original device.
  std::unique_ptr<C10dCollectives> collectives_;  // Null if the world size is 1.
  std::shared_ptr<DeviceContext> device_context_;
  std::unique_ptr<Backend> decorated_backend_;
  std::unique_ptr<Runtime> runtime_;
  std::atomic<int64_t> update_count_ = 0;
  std::atomic<int64_t> buffer_version_sum_ = 0;
  c10::Synchronized<std::vector<RegionTiming>> region_timings_;
};

}  // namespace chunktide
