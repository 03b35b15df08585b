#include "engine/model_checkpoint.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <numeric>
#include <set>

#include "base/throw.h"
#include "checkpoint/latest.h"

namespace chunktide {
namespace {

constexpr std::array kDtypes = std::to_array<std::pair<at::ScalarType, const char*>>({
    {at::kBool, "BOOL"},
    {at::kByte, "U8"},
    {at::kChar, "I8"},
    {at::kShort, "I16"},
    {at::kInt, "I32"},
    {at::kLong, "I64"},
    {at::kUInt16, "U16"},
    {at::kUInt32, "U32"},
    {at::kUInt64, "U64"},
    {at::kFloat8_e4m3fn, "F8_E4M3"},
    {at::kFloat8_e5m2, "F8_E5M2"},
    {at::kFloat8_e4m3fnuz, "F8_E4M3FNUZ"},
    {at::kFloat8_e5m2fnuz, "F8_E5M2FNUZ"},
    {at::kFloat8_e8m0fnu, "F8_E8M0"},
    {at::kHalf, "F16"},
    {at::kBFloat16, "BF16"},
    {at::kFloat, "F32"},
    {at::kDouble, "F64"},
    {at::kComplexFloat, "C64"},
});
using Dtype = decltype(kDtypes)::value_type;

Blob MakeBlob(const std::string& name, const at::Tensor& tensor) {
  const TensorInfo info = DescribeTensor(name, tensor);
  const at::Tensor values = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous();
  return {info, {static_cast<const char*>(values.const_data_ptr()), values.nbytes()}};
}

at::Tensor MakeTensor(const Blob& blob) {
  const auto* dtype = std::ranges::find(kDtypes, blob.info.dtype, &Dtype::second);
  at::Tensor values = at::empty(blob.info.shape, dtype->first);
  std::ranges::copy(blob.bytes, static_cast<char*>(values.mutable_data_ptr()));
  return values;
}

NamedWeights GetNamedWeights(ManagedModel& model, const std::set<std::string>& excluded = {}) {
  model.ReattachWeights();
  model.device_context().ResetModelScope();
  NamedWeights weights;
  for (const TensorId id : model.weights().ids()) {
    const ManagedModel::Weight& weight = model.weights()[id];
    if (excluded.contains(weight.name)) continue;
    const at::Tensor& tensor = weight.managed;
    std::vector<int64_t> order(tensor.is_contiguous() ? 0 : tensor.dim());
    std::ranges::iota(order, 0);
    std::ranges::stable_sort(order, std::greater(),
                             [&](int64_t dimension) { return tensor.stride(dimension); });
    weights[id] = {weight.name,
                   {.shape = tensor.sizes().vec(),
                    .dimension_order = order,
                    .trainable = weight.IsTrainable(),
                    .dtype = model.GetExportPrecision(id)}};
  }
  return weights;
}

// Throws unless each of `names` is a weight that training has not changed.
std::vector<Blob> DescribeExcludedWeights(ManagedModel& model, std::set<std::string> names) {
  std::vector<Blob> shapes;
  for (const TensorId id : model.weights().ids()) {
    const ManagedModel::Weight& weight = model.weights()[id];
    if (names.erase(weight.name) == 0) continue;
    if (weight.IsTrainable() || model.runtime().state().GetUpdateCount(id) > 0) {
      throw Error("excluded_weights has " + weight.name + ", which is not frozen or was updated");
    }
    shapes.push_back(MakeBlob(c10::str(kExcludedPrefix, weight.name),
                              at::tensor(weight.managed.sizes(), at::kLong)));
  }
  if (!names.empty()) {
    throw Error("excluded_weights has " + *names.begin() + ", which is not a weight of the model");
  }
  return shapes;
}

// Calls `visit(name, generator)` with each generator that the model may use, with its mutex locked.
void ForEachGenerator(const ManagedModel& model, auto visit) {
  for (const c10::DeviceType type : std::set{c10::kCPU, model.device_context().device().type()}) {
    at::Generator generator = at::globalContext().defaultGenerator(
        type == c10::kCPU ? c10::Device(type) : model.device_context().device());
    const std::scoped_lock lock(generator.mutex());
    visit(c10::str(kRandomPrefix, c10::DeviceTypeName(type, /*lower_case=*/true)), generator);
  }
}

}  // namespace

TensorInfo DescribeTensor(const std::string& name, const at::Tensor& tensor) {
  const auto* dtype = std::ranges::find(kDtypes, tensor.scalar_type(), &Dtype::first);
  if (dtype == kDtypes.end() || tensor.layout() != at::kStrided) {
    throw Error(c10::str("a checkpoint cannot store ", name, ", which is a ", tensor.toString()));
  }
  return {name, dtype->second, tensor.sizes().vec()};
}

std::filesystem::path SaveModel(ManagedModel& model, const NamedTensors& buffers,
                                std::vector<std::optional<Hyperparameters>> groups,
                                const std::filesystem::path& directory,
                                const SaveOptions& options) {
  const auto excluded = std::ranges::to<std::set>(options.excluded_weights);
  const NamedWeights weights = GetNamedWeights(model, excluded);
  Blobs state;
  const auto add_blob = [&](Blob blob) { state[std::string(blob.info.name)] = std::move(blob); };
  for (const auto& [name, buffer] : buffers) {
    if (buffer.defined()) add_blob(MakeBlob(c10::str(kBufferPrefix, name), buffer));
  }
  ForEachGenerator(model, [&](const std::string& name, const at::Generator& generator) {
    add_blob(MakeBlob(name, generator.get_state()));
  });
  for (const auto& [name, bytes] : options.state) {
    add_blob(Blob::FromBytes(c10::str(kCallerPrefix, name), bytes));
  }
  std::ranges::for_each(DescribeExcludedWeights(model, excluded), add_blob);
  if (!options.save_latest) add_blob(Blob::FromBytes(kNotLatestMarker, "1"));

  Runtime& runtime = model.runtime();
  const bool is_rank_zero = model.rank_info().rank == 0;
  OrThrow(runtime.CheckIdle("Engine::Save", /*between_steps=*/true));
  OrThrow(AllReduceStatus(runtime, is_rank_zero
                                       ? RemoveConflictingLatestFile(directory, options.name)
                                       : absl::OkStatus()));
  // Pruning here could delete the latest checkpoint.
  const int keep = options.save_latest ? options.keep : 0;
  const std::filesystem::path path = OrThrow(SaveCheckpoint(
      runtime, weights, std::move(groups), state, directory, {.name = options.name, .keep = keep}));
  OrThrow(AllReduceStatus(
      runtime, is_rank_zero && options.save_latest
                   ? UpdateLatestFile(directory, path.filename(), options.create_latest_file)
                   : absl::OkStatus()));
  return path;
}

LoadedCheckpoint LoadModel(ManagedModel& model, const NamedTensors& buffers,
                           const std::filesystem::path& directory, const LoadOptions& options) {
  std::vector<TensorInfo> infos;
  for (const auto& [name, buffer] : buffers) {
    if (buffer.defined()) infos.push_back(DescribeTensor(c10::str(kBufferPrefix, name), buffer));
  }
  LoadedCheckpoint loaded =
      OrThrow(LoadCheckpoint(model.runtime(), GetNamedWeights(model), infos, directory, options));

  model.RecordUpdate();
  for (ManagedModel::Weight& weight : model.weights()) {
    weight.tensor.unsafeGetTensorImpl()->bump_version();
    const auto stored = loaded.manifest.weights.find(weight.name);
    weight.has_fp32_source |= weight.was_placeholder && stored != loaded.manifest.weights.end() &&
                              stored->second.dtype == Precision::kFp32;
  }
  for (const auto& [name, buffer] : buffers) {
    const auto stored = loaded.state.find(c10::str(kBufferPrefix, name));
    if (!buffer.defined() || stored == loaded.state.end()) continue;
    // An expanded buffer, such as position ids, cannot be written, and normally is already equal.
    const at::Tensor values = MakeTensor(stored->second).to(buffer.options());
    if (buffer.is_non_overlapping_and_dense() || !values.equal(buffer)) {
      buffer.detach().copy_(values);
    }
  }
  ForEachGenerator(model, [&](const std::string& name, at::Generator& generator) {
    if (!options.weights_only && loaded.state.contains(name)) {
      generator.set_state(MakeTensor(loaded.state.at(name)));
    }
  });
  return loaded;
}

}  // namespace chunktide
