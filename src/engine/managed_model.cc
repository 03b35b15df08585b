#include "engine/managed_model.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/where.h>
#include <malloc.h>

#include "base/checksum.h"
#include "base/json.h"
#include "base/log.h"
#include "base/throw.h"
#include "config/config_analysis.h"
#include "config/validate.h"
#include "distributed/sharded_parameter_store.h"
#include "engine/dispatch_fallback.h"
#include "engine/weight_layout.h"

namespace chunktide {
namespace {

void MoveToDevice(const at::Tensor& tensor, at::Device device) {
  if (tensor.device() != device) tensor.set_data(tensor.detach().to(device));
}

// Describes the first key whose value differs between the objects `peer`, from `rank`, and `root`.
std::string DescribeDifference(const Json::Value& peer, const Json::Value& root, int64_t rank) {
  for (const std::string& key : (peer.size() > root.size() ? peer : root).getMemberNames()) {
    if (peer[key] == root[key]) continue;
    if (peer[key].isObject() && root[key].isObject()) {
      return key + "." + DescribeDifference(peer[key], root[key], rank);
    }
    return std::format("{} is {} on rank {} and {} on rank 0", key, ToJson(peer[key]), rank,
                       ToJson(root[key]));
  }
  return std::format("rank {} has different keys from rank 0", rank);
}

// Compares checksums, so that the values themselves are sent only for the error message.
void CheckEqualOnAllRanks(Runtime& runtime, std::string_view subject, const Json::Value& value) {
  const std::string json = ToJson(value);
  const auto checksums =
      OrThrow(runtime.rank_group().AllGatherStrings(std::to_string(ComputeCrc32c(json))));
  const auto mismatch = std::ranges::adjacent_find(checksums, std::not_equal_to());
  if (mismatch == checksums.end()) return;
  const int64_t rank = mismatch - checksums.begin() + 1;
  const std::vector<std::string> values = OrThrow(runtime.rank_group().AllGatherStrings(json));
  throw Error(std::format("{} differs between ranks: {}", subject,
                          DescribeDifference(OrThrow(ParseJsonObject(values[rank])),
                                             OrThrow(ParseJsonObject(values[0])), rank)));
}

}  // namespace

std::unique_ptr<DeviceContext> MakeDeviceContext(const Config& config, const EngineOptions& options,
                                                 C10dCollectives* collectives) {
  if (config.use_cuda) {
    if (auto context = MakeCudaDeviceContext(config, options, collectives)) return context;
    Log("use_cuda is set but CUDA is unavailable, so the device is emulated in RAM");
  }
  return MakeHostDeviceContext(config, options, collectives);
}

ManagedModel::ManagedModel(const ModelTensors& tensors, const GroupIndex& groups, Config config,
                           const EngineOptions& options)
    : dtype_(ToScalarType(config.precision)) {
  OrThrow(ValidateSettings(config));
  RegisterDispatchFallback();
  if (!options.device_context) collectives_ = C10dCollectives::Create(config.distribution);
  if (collectives_ != nullptr) config.distribution.ranks = collectives_->rank_info().world_size;

  TensorSpecs specs;
  for (const auto& [name, tensor] : GetDistinctWeights(tensors)) {
    const c10::TensorImpl* key = tensor.unsafeGetTensorImpl();
    const bool is_cpu_embedding =
        config.placement.cpu_embeddings && collectives_ == nullptr &&
        std::ranges::contains(tensors.embeddings, key, &at::Tensor::unsafeGetTensorImpl) &&
        tensor.dim() == 2 && tensor.numel() > 0 &&
        (tensor.is_contiguous() || IsPlaceholder(tensor));
    const auto group = groups.contains(key) ? std::optional(groups.at(key)) : std::nullopt;
    specs.Add({name, tensor.numel(), tensor.requires_grad() && group, is_cpu_embedding});
    weights_.Add({name, tensor, group, tensor.options()});
  }
  if (weights_.empty()) throw Error("the model has no floating-point weights");
  for (const auto& [name, tensor] : GetUnmanagedTensors(tensors)) {
    unmanaged_tensors_.emplace_back(tensor, tensor.device());
  }
  device_context_ = options.device_context != nullptr
                        ? options.device_context
                        : MakeDeviceContext(config, options, collectives_.get());
  const RuntimeOptions runtime_options{options.offload_mode, options.machine,
                                       /*uses_physical_memory=*/options.device_context == nullptr};
  if (options.decorate_backend) decorated_backend_ = options.decorate_backend(backend());
  runtime_ = OrThrow(CreateRuntime(decorated_backend_ ? *decorated_backend_ : backend(), specs,
                                   config, runtime_options, collectives_.get()));
}

ManagedModel::~ManagedModel() { device_context_->DetachRuntime(); }

void ManagedModel::CheckRanksMatch() const {
  if (collectives_ == nullptr) return;
  Json::Value settings = ToJsonValue(runtime_->config());
  for (const char* key :
       {"device_budget", "host_budget", "cpu_threads", "placement", "eviction_policy",
        "keep_regions", "micro_batch_size", "train_batch_size"}) {
    settings.removeMember(key);
  }
  settings["distribution"].removeMember("gpu");
  Json::Value layout(Json::objectValue);
  for (const TensorId id : weights_.ids()) {
    const size_t group_index = runtime_->sharding().GetChunkGroup(id).index();
    layout[c10::str("weight ", id.index())] =
        c10::str(weights_[id].name, weights_[id].tensor.sizes(), " in chunk group ", group_index);
  }
  CheckEqualOnAllRanks(*runtime_, "model", layout);
  CheckEqualOnAllRanks(*runtime_, "config", settings);
}

void ManagedModel::CreateStorage(TensorId id) {
  Weight& weight = weights_[id];
  const at::Device device = device_context_->device();
  const c10::DispatchKeySet keys =
      c10::DispatchKeySet(c10::computeDispatchKey(dtype_, at::kStrided, device)).add(kManagedKey);
  auto storage = c10::make_intrusive<ManagedStorage>(
      weight.tensor.numel() * c10::elementSize(dtype_), device, weight.name, weak_from_this(), id);
  weight.managed = MakeTensorFromStorage(c10::Storage(std::move(storage)), keys, dtype_,
                                         weight.managed.defined() ? weight.managed : weight.tensor);
}

void ManagedModel::TakeOwnership() {
  CheckRanksMatch();
  // Rank 0 decides, for each weight, whether it is a placeholder.
  std::string has_values;
  for (const Weight& weight : weights_) has_values += IsPlaceholder(weight.tensor) ? 'n' : 'y';
  has_values = OrThrow(runtime_->rank_group().AllGatherStrings(has_values))[0];
  Bytes untrimmed_bytes;
  for (const TensorId id : weights_.ids()) {
    Weight& weight = weights_[id];
    CreateStorage(id);
    weight.was_placeholder = has_values[id.index()] != 'y';
    if (!weight.was_placeholder) WritePart(id, Part::kMaster, weight.tensor);
    weight.tensor.mutable_grad().reset();
    weight.tensor.set_data(weight.managed);
    // malloc keeps freed blocks of up to 32 MiB, which would add up to a second copy of the model.
    untrimmed_bytes += GetByteSize(weight.managed);
    if (untrimmed_bytes >= MiB(16)) {
      malloc_trim(0);
      untrimmed_bytes = Bytes();
    }
  }
  for (const auto& [tensor, original_device] : unmanaged_tensors_) {
    if (collectives_ != nullptr && tensor.layout() == at::kStrided &&
        tensor.is_non_overlapping_and_dense()) {
      const at::Tensor values = tensor.detach().cpu().contiguous();
      OrThrow(runtime_->rank_group().BroadcastIfDifferent(values.mutable_data_ptr(),
                                                          GetByteSize(values)));
      tensor.detach().copy_(values);
    }
    MoveToDevice(tensor, device_context_->device());
  }
  PollBufferChanges();
  device_context_->AttachRuntime(*runtime_);
}

void ManagedModel::ReattachWeights() {
  for (const TensorId id : weights_.ids()) {
    const at::Tensor& tensor = weights_[id].tensor;
    const at::Tensor& managed = weights_[id].managed;
    if (weights_[id].IsAttached() && tensor.sizes() == managed.sizes() &&
        tensor.strides() == managed.strides()) {
      continue;
    }
    if (tensor.sizes() != managed.sizes() || tensor.dtype() != managed.dtype() ||
        tensor.device() != managed.device() || FromTensor(tensor) != nullptr) {
      throw Error(weights_[id].name +
                  " changed its shape, type, device or ties after the engine was created. Make "
                  "such changes first");
    }
    // Views of the replaced data keep their values, as in PyTorch, so that a swap can be reverted.
    if (managed.storage().use_count() > 1) {
      ManagedStorage::FromTensor(managed)->Detach(
          ReadPart(id, Part::kValue).to(managed.device(), dtype_));
      CreateStorage(id);
    }
    WritePart(id, Part::kValue, tensor);
    tensor.set_data(managed);
  }
}

void ManagedModel::RestoreParameters() noexcept {
  // A failing rank must not wait for its peers, which may be blocked in a different collective.
  if (std::uncaught_exceptions() > 0) runtime_->rank_group().LeaveGroup(/*wait=*/false);
  try {
    device_context_->DetachRuntime();
    if (!runtime_->rank_group().HasLeftGroup() || !runtime_->sharding().is_sharded()) {
      RestoreWeights();
    }
  } catch (const std::exception& error) {
    TORCH_WARN("chunktide could not restore all of the model's weights: ", error.what());
  }
  runtime_->rank_group().LeaveGroup(/*wait=*/true);
}

// Frees the moments first, and then each chunk group once its tensors are restored, so that the
// peak memory does not exceed that of training.
void ManagedModel::RestoreWeights() {
  const auto is_referenced = [](const Weight& weight) { return weight.tensor.use_count() > 1; };
  if (std::ranges::none_of(weights_, is_referenced)) return;
  runtime_->DiscardGradients();
  OrThrow(runtime_->Synchronize());
  for (const ChunkGroupId id : runtime_->sharding().chunk_group_ids()) {
    for (const StateType type : {StateType::kGradient, StateType::kMoment1, StateType::kMoment2}) {
      runtime_->state().FreeState(id, type);
    }
  }
  for (const ChunkGroupId id : runtime_->sharding().chunk_group_ids()) RestoreChunkGroup(id);
  for (const Weight& weight : weights_) {
    if (is_referenced(weight)) MoveToDevice(weight.tensor, weight.original_options.device());
  }
  for (const auto& [tensor, device] : unmanaged_tensors_) MoveToDevice(tensor, device);
}

void ManagedModel::RestoreChunkGroup(ChunkGroupId chunk_group_id) {
  for (const TensorId id : runtime_->sharding().layout().groups()[chunk_group_id].tensors) {
    const Weight& weight = weights_[id];
    if (!weight.managed.defined() || weight.tensor.use_count() == 1) continue;
    // Data that the caller has replaced since the last step is treated as a write.
    const bool is_replaced = !weight.IsAttached();
    if (is_replaced && (weight.tensor.sizes() != weight.managed.sizes() ||
                        weight.tensor.dtype() != dtype_ || FromTensor(weight.tensor) != nullptr)) {
      continue;
    }
    at::Tensor values =
        ReadPart(id, weight.original_options.dtype() == dtype_ ? Part::kValue : Part::kMaster);
    if (is_replaced) {
      const at::Tensor written = weight.tensor.detach().to(at::kCPU, at::kFloat);
      values = at::where(written == ReadPart(id, Part::kValue), values, written);
    }
    weight.tensor.set_data(values.to(weight.original_options.dtype()));
  }
  runtime_->state().FreeState(chunk_group_id, StateType::kWeight);
  runtime_->state().FreeState(chunk_group_id, StateType::kMaster);
}

void ManagedModel::RecordUpdate() {
  ++update_count_;
  // An autocast scope around several steps would otherwise reuse its casts of the old weights.
  at::autocast::clear_cache();
}

Precision ManagedModel::GetExportPrecision(TensorId id) const {
  const Weight& weight = weights_[id];
  if (dtype_ == at::kFloat || weight.original_options.dtype() == at::kFloat ||
      weight.has_fp32_source) {
    return Precision::kFp32;
  }
  return weight.original_options.dtype() == at::kHalf ? Precision::kFp16 : Precision::kBf16;
}

bool ManagedModel::PollBufferChanges() {
  int64_t version_sum = 0;
  for (const auto& [buffer, original_device] : unmanaged_tensors_) {
    if (!buffer.is_inference()) version_sum += buffer._version();
  }
  return buffer_version_sum_.exchange(version_sum) != version_sum;
}

bool ManagedModel::IsFullWeight(const at::Tensor& tensor) const {
  const at::Tensor& weight = weights_[ManagedStorage::FromTensor(tensor)->id()].managed;
  return tensor.sizes() == weight.sizes() && tensor.strides() == weight.strides() &&
         tensor.dtype() == weight.dtype();
}

TensorId ManagedModel::GetTensorId(const at::Tensor& weight) const {
  const ManagedStorage* storage = ManagedStorage::FromTensor(weight);
  if (storage == nullptr || storage->model().get() != this) {
    throw Error("the tensor is not a weight of this engine's model");
  }
  if (!IsFullWeight(weight)) {
    throw Error("the tensor is a view of " + weights_[storage->id()].name +
                ". Pass the weight itself");
  }
  return storage->id();
}

at::Tensor ManagedModel::ReadPart(TensorId id, Part part) {
  device_context_->ResetModelScope();
  const at::Tensor& like = weights_[id].managed;
  at::Tensor values = at::empty_strided(like.sizes(), like.strides(), at::kFloat);
  OrThrow(runtime_->state().ReadTensor(id, part, values.mutable_data_ptr<float>()));
  return values;
}

void ManagedModel::WritePart(TensorId id, Part part, const at::Tensor& values) {
  device_context_->ResetModelScope();
  Weight& weight = weights_[id];
  if (!values.defined() || values.sizes() != weight.managed.sizes() ||
      !values.is_floating_point()) {
    throw Error(c10::str(
        weight.name, " needs floating-point values of shape ", weight.managed.sizes(), ", but got ",
        values.defined() ? c10::str(values.scalar_type(), values.sizes()) : "none"));
  }
  weight.has_fp32_source |=
      weight.was_placeholder && part == Part::kMaster && values.scalar_type() == at::kFloat;
  const bool is_native_dtype = part == Part::kMaster && values.scalar_type() == dtype_;
  // A model that was built on the GPU need not pass through the host's pageable memory.
  const bool is_direct =
      is_native_dtype && collectives_ == nullptr && values.device() == device_context_->device();
  const auto options = at::dtype(is_native_dtype ? dtype_ : at::kFloat)
                           .device(is_direct ? values.device() : at::kCPU);
  const at::Tensor ordered = MatchStrides(weight.managed, values, options);
  const Tier source = is_direct ? Tier::kDevice : Tier::kHost;
  OrThrow(is_native_dtype
              ? runtime_->state().LoadWeight(id, ordered.const_data_ptr(), source)
              : runtime_->state().WriteTensor(id, part, ordered.const_data_ptr<float>()));
}

}  // namespace chunktide
