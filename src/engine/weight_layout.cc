#include "engine/weight_layout.h"

#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <array>
#include <set>

#include "base/interpreter_hooks.h"
#include "engine/managed_storage.h"

namespace chunktide {
namespace {

// Each weight gets separate memory, which would silently untie two that overlap.
void CheckNoOverlap(NamedTensors weights) {
  std::erase_if(weights, [](const auto& weight) {
    return weight.second.numel() == 0 || !weight.second.is_non_overlapping_and_dense();
  });
  const auto get_address = [](const auto& weight) {
    return reinterpret_cast<uintptr_t>(weight.second.const_data_ptr());
  };
  std::ranges::sort(weights, {}, get_address);
  const auto pair = std::ranges::adjacent_find(weights, [&](const auto& lower, const auto& upper) {
    return get_address(upper) < get_address(lower) + lower.second.nbytes();
  });
  if (pair == weights.end()) return;
  throw Error(pair[0].first + " and " + pair[1].first +
              " are separate parameters over the same memory. To tie them, register one tensor "
              "under both names");
}

}  // namespace

at::ScalarType ToScalarType(Precision precision) {
  return std::array{at::kFloat, at::kBFloat16, at::kHalf}[static_cast<size_t>(precision)];
}

NamedTensors GetDistinctWeights(const ModelTensors& model) {
  NamedTensors weights;
  std::set<const c10::TensorImpl*> seen;
  for (const auto& [name, weight] : model.weights) {
    if (!weight.defined() || !(weight.is_floating_point() || weight.is_complex()) ||
        !seen.insert(weight.unsafeGetTensorImpl()).second) {
      continue;
    }
    if (ManagedStorage::FromTensor(weight) != nullptr) {
      throw Error(name + " already belongs to an engine");
    }
    const at::ScalarType dtype = weight.scalar_type();
    if ((dtype != at::kFloat && dtype != at::kBFloat16 && dtype != at::kHalf) ||
        weight.layout() != at::kStrided) {
      throw Error(c10::str(name, " is a ", weight.toString(),
                           ", but weights must be dense, and fp32, bf16 or fp16"));
    }
    if (weight.is_meta()) {
      throw Error(interpreter_hooks.translate_api_names(
          name + " is on the meta device. To defer its allocation, use chunktide::Placeholder"));
    }
    if (!weight.is_leaf()) {
      throw Error(name +
                  " is computed from another tensor, so it cannot be trained. Detach it before "
                  "registering it");
    }
    weights.emplace_back(name, weight);
  }
  CheckNoOverlap(weights);
  return weights;
}

NamedTensors GetUnmanagedTensors(const ModelTensors& model) {
  NamedTensors tensors;
  for (const auto& [name, weight] : model.weights) {
    if (weight.defined() && !weight.is_floating_point()) tensors.emplace_back(name, weight);
  }
  for (const auto& [name, buffer] : model.buffers) {
    if (buffer.defined()) tensors.emplace_back(name, buffer);
  }
  return tensors;
}

at::Tensor Placeholder(at::IntArrayRef shape, at::ScalarType type) {
  return at::zeros({}, type).as_strided_(shape, std::vector<int64_t>(shape.size(), 0));
}

bool IsPlaceholder(const at::Tensor& weight) {
  return weight.numel() > 1 && weight.storage().nbytes() == weight.itemsize() &&
         weight.detach().as_strided({}, {}).item<float>() == 0;
}

at::Tensor MakeTensorFromStorage(c10::Storage storage, c10::DispatchKeySet keys,
                                 at::ScalarType dtype, const at::Tensor& like) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                               c10::scalarTypeToTypeMeta(dtype));
  if (like.is_non_overlapping_and_dense()) {
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides());
  } else {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(like.sizes());
  }
  return tensor;
}

at::Tensor MatchStrides(const at::Tensor& like, const at::Tensor& values,
                        const at::TensorOptions& options) {
  const bool has_same_order =
      values.strides() == like.strides() || (values.is_contiguous() && like.is_contiguous());
  const bool is_usable = has_same_order && values.dtype() == options.dtype() &&
                         values.device() == options.device() && !values.is_neg() &&
                         !values.key_set().has(kManagedKey) &&
                         reinterpret_cast<uintptr_t>(values.const_data_ptr()) % 16 == 0;
  return is_usable
             ? values
             : at::empty_strided(like.sizes(), like.strides(), options).copy_(values.detach());
}

}  // namespace chunktide
