#include "engine/dispatch_fallback.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>
#include <c10/core/GradMode.h>
#include <c10/util/SmallVector.h>
#include <torch/library.h>

#include <algorithm>
#include <map>
#include <span>

#include "absl/container/flat_hash_set.h"
#include "base/throw.h"
#include "engine/cpu_embedding.h"
#include "engine/managed_model.h"

namespace chunktide {
namespace {

thread_local RegionScope* region_scope = nullptr;

struct Operands {
  c10::SmallVector<std::pair<ManagedStorage*, Access>, 4> weights;
  bool has_unmanaged_tensor = false;
  bool writes_weights = false;

  void Add(const c10::IValue& value, Access access) {
    if (value.isList()) {
      for (const c10::IValue& item : value.toListRef()) Add(item, access);
    } else if (value.isTensor() && value.toTensor().defined()) {
      ManagedStorage* storage = ManagedStorage::FromTensor(value.toTensor());
      if (storage != nullptr) weights.emplace_back(storage, access);
      has_unmanaged_tensor |= storage == nullptr;
      writes_weights |= storage != nullptr && access == Access::kWrite;
    }
  }
};

using SchemaSet = absl::flat_hash_set<const c10::FunctionSchema*>;

const SchemaSet* FindSchemas(std::initializer_list<const char*> names) {
  auto* schemas = new SchemaSet;
  for (const char* name : names) {
    schemas->insert(&c10::Dispatcher::singleton()
                         .findSchemaOrThrow(c10::str("aten::", name).c_str(), "")
                         .schema());
  }
  return schemas;
}

// These operators use only a tensor's shape and dtype, which their schemas do not show.
bool TakesOnlyShapes(const c10::OperatorHandle& op) {
  static const SchemaSet* const kSchemas =
      FindSchemas({"_has_compatible_shallow_copy_type", "empty_like", "full_like", "is_same_size",
                   "new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros",
                   "ones_like", "rand_like", "randn_like", "zeros_like"});
  return kSchemas->contains(&op.schema());
}

// Inputs and running statistics keep their dtype when the engine casts the weights. Normalization
// kernels reject fp32 ones beside 16-bit weights, and autocast does not convert these arguments.
void PromoteNormalizationWeights(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  static const SchemaSet* const kSchemas =
      FindSchemas({"batch_norm", "group_norm", "instance_norm", "layer_norm"});
  if (!kSchemas->contains(&op.schema())) return;
  const std::span arguments = std::span(stack).last(op.schema().arguments().size());
  const auto is_fp32 = [](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().defined() && value.toTensor().dtype() == at::kFloat;
  };
  if (std::ranges::none_of(arguments, is_fp32)) return;
  for (c10::IValue& value : arguments) {
    if (value.isTensor() && ManagedStorage::FromTensor(value.toTensor()) != nullptr) {
      value = value.toTensor().to(at::kFloat);
    }
  }
}

// `to`, `reshape` and the like have view schemas. If they copy, the copy is dispatched here again.
bool TouchesOnlyMetadata(const c10::OperatorHandle& op) {
  const std::vector<c10::Argument>& returns = op.schema().returns();
  const c10::AliasInfo* alias = returns.empty() ? nullptr : returns[0].alias_info();
  return alias == nullptr ? TakesOnlyShapes(op)
                          : !alias->isWrite() || op.hasTag(at::Tag::inplace_view);
}

void RunWithWeights(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) {
  Operands operands;
  if (!TouchesOnlyMetadata(op)) {
    const std::vector<c10::Argument>& arguments = op.schema().arguments();
    const auto values = torch::jit::last(*stack, arguments.size());
    for (size_t i = 0; i < arguments.size(); ++i) {
      const c10::AliasInfo* alias = arguments[i].alias_info();
      operands.Add(values[i],
                   alias != nullptr && alias->isWrite() ? Access::kWrite : Access::kRead);
    }
  }

  // The model's operators combine weights with other tensors. The rest are the caller's accesses.
  const bool is_model_op = operands.has_unmanaged_tensor && !operands.writes_weights;
  const bool training = is_model_op && c10::GradMode::is_enabled();
  if (operands.weights.size() == 1 &&
      TryCpuEmbeddingLookup(op, *operands.weights[0].first, training, *stack)) {
    return;
  }
  c10::SmallVector<WeightGuard, 4> guards;
  for (const auto& [storage, access] : operands.weights) {
    guards.emplace_back(*storage, access, training);
  }
  ModelScopeGuard scope;
  if (is_model_op && !guards.empty() && guards[0].model() != nullptr) {
    scope = guards[0].model()->device_context().EnterModelScope();
  }
  PromoteNormalizationWeights(op, *stack);

  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kManagedKey),
                     stack);
}

}  // namespace

void RegisterDispatchFallback() {
  [[maybe_unused]] static const torch::Library* const kLibrary =
      &(new torch::Library(torch::Library::IMPL, "_", kManagedKey, __FILE__, __LINE__))
           ->fallback(torch::CppFunction::makeFromBoxedFunction<&RunWithWeights>());
}

WeightGuard::WeightGuard(ManagedStorage& storage, Access access, bool training)
    : storage_(c10::intrusive_ptr<ManagedStorage>::reclaim_copy(&storage)),
      model_(storage.model()),
      access_(access) {
  if (model_ == nullptr) return;
  storage.SetDataPointer(OrThrow(model_->runtime().AcquireWeight(storage.id(), access, training)));
  if (region_scope == nullptr) return;
  region_scope->model = model_;
  region_scope->is_retainable &= access == Access::kRead;
  region_scope->access_log.push_back({.storage = storage_, .training = training});
}

WeightGuard::~WeightGuard() {
  if (model_ == nullptr) return;
  storage_->ClearDataPointer();
  model_->runtime().ReleaseWeight(storage_->id(), access_);
  if (region_scope == nullptr) return;
  region_scope->access_log.push_back({.storage = storage_, .release = true});
}

void ReplayWeightAccesses(const std::vector<WeightAccess>& access_log) {
  std::multimap<const ManagedStorage*, WeightGuard> guards;
  for (const auto& [storage, release, training] : access_log) {
    if (release) {
      guards.extract(storage.get());
    } else {
      guards.emplace(storage.get(), WeightGuard(*storage, Access::kRead, training));
    }
  }
}

RegionScope::RegionScope() : outer(std::exchange(region_scope, this)) {}

RegionScope::~RegionScope() {
  region_scope = outer;
  if (outer == nullptr) return;
  outer->is_retainable = false;
  if (model != nullptr) outer->model = model;
}

}  // namespace chunktide
