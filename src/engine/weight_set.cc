#include "engine/weight_set.h"

#include <torch/nn/module.h>

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "chunktide/error.h"

namespace chunktide {
namespace {

using TensorSet = absl::flat_hash_set<const c10::TensorImpl*>;

[[noreturn]] void ThrowWeightSetChanged(const std::string& name, const char* change) {
  throw Error(c10::str("the weight ", name, " was ", change,
                       " after the engine was created. Destroy the engine, change the model, and "
                       "then create a new engine"));
}

// For a model that no shared_ptr owns. Its lifetime is unknown, so only its children are observed.
WeightGetter MakeChildWeightGetter(const torch::nn::Module& model) {
  const NamedTensors direct_weights = model.named_parameters(/*recurse=*/false).pairs();
  std::vector<std::pair<std::string, std::weak_ptr<torch::nn::Module>>> children;
  for (const auto& child : model.named_children()) children.emplace_back(child.key(), *child);
  return [direct_weights, children]() -> std::optional<NamedTensors> {
    const auto is_expired = [](const auto& child) { return child.second.expired(); };
    if (std::ranges::all_of(children, is_expired)) return std::nullopt;
    NamedTensors weights = direct_weights;
    for (const auto& [prefix, weak_child] : children) {
      const std::shared_ptr<torch::nn::Module> child = weak_child.lock();
      if (child == nullptr) ThrowWeightSetChanged(prefix + ".*", "replaced or removed");
      for (const auto& weight : child->named_parameters()) {
        weights.emplace_back(prefix + "." + weight.key(), weight.value());
      }
    }
    return weights;
  };
}

}  // namespace

WeightGetter MakeWeightGetter(const torch::nn::Module& model) {
  if (model.weak_from_this().expired()) return MakeChildWeightGetter(model);
  return [weak_model = model.weak_from_this()]() -> std::optional<NamedTensors> {
    const std::shared_ptr<const torch::nn::Module> owner = weak_model.lock();
    if (owner == nullptr) return std::nullopt;
    return owner->named_parameters().pairs();
  };
}

void CheckWeightSet(ManagedModel& model, const WeightGetter& get_weights, bool trainable_only) {
  const std::optional<NamedTensors> current = get_weights ? get_weights() : std::nullopt;
  if (!current) return;
  TensorSet managed;
  for (const auto& weight : model.weights()) managed.insert(weight.tensor.unsafeGetTensorImpl());
  TensorSet present;
  for (const auto& [name, tensor] : *current) {
    present.insert(tensor.unsafeGetTensorImpl());
    if (!tensor.defined() || managed.contains(tensor.unsafeGetTensorImpl())) continue;
    if (trainable_only ? tensor.requires_grad() : tensor.is_floating_point()) {
      ThrowWeightSetChanged(name, "added or replaced");
    }
  }
  if (trainable_only) return;
  for (const auto& weight : model.weights()) {
    if (!present.contains(weight.tensor.unsafeGetTensorImpl())) {
      ThrowWeightSetChanged(weight.name, "removed from the model");
    }
  }
}

}  // namespace chunktide
