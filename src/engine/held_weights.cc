#include "chunktide/held_weights.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <torch/nn/module.h>

#include <atomic>
#include <map>

#include "absl/strings/ascii.h"
#include "engine/backward_weight_guards.h"
#include "engine/dispatch_fallback.h"
#include "engine/managed_model.h"

namespace chunktide {
namespace {

using Storages = std::vector<c10::intrusive_ptr<ManagedStorage>>;

// Maps autograd nodes to the HeldWeights scopes in which they were created.
struct NodeRegistry {
  using Node = std::pair<uint64_t, int64_t>;  // Forward thread id and sequence number.
  std::atomic<bool> is_used = false;
  Mutex mutex;
  std::multimap<Node, std::shared_ptr<const Storages>> scopes ABSL_GUARDED_BY(mutex);
};
NodeRegistry& GetNodeRegistry() {
  static auto* registry = new NodeRegistry;
  return *registry;
}

// LibTorch destroys it when the node returns.
struct NodeGuards : at::ObserverContext {
  std::vector<WeightGuard> guards;
};

// LibTorch logs and swallows an exception from here. The node's data_ptr() then throws one.
std::unique_ptr<at::ObserverContext> AcquireNodeWeights(const at::RecordFunction& node) {
  NodeRegistry& registry = GetNodeRegistry();
  std::vector<std::shared_ptr<const Storages>> scopes;
  {
    const MutexLock lock(registry.mutex);
    while (auto entry = registry.scopes.extract({node.forwardThreadId(), node.seqNr()})) {
      scopes.push_back(std::move(entry.mapped()));
    }
  }
  // LibTorch's built-in nodes, whose names end in a digit, read weights through the dispatcher.
  if (scopes.empty() || absl::ascii_isdigit(std::string_view(node.name()).back())) return nullptr;
  auto context = std::make_unique<NodeGuards>();
  for (const auto& scope : scopes) {
    for (const auto& storage : *scope) {
      context->guards.emplace_back(*storage, Access::kRead, /*training=*/true);
    }
  }
  return context;
}

}  // namespace

struct HeldWeights::Impl {
  std::shared_ptr<Storages> storages = std::make_shared<Storages>();
  std::vector<WeightGuard> guards;
  uint64_t first_node = at::sequence_number::peek();
};

HeldWeights::HeldWeights(const torch::nn::Module& module, Mode mode)
    : HeldWeights(module.parameters(), mode) {}

HeldWeights::HeldWeights(const std::vector<at::Tensor>& weights, Mode mode)
    : impl_(std::make_unique<Impl>()) {
  const Access access = mode == Mode::kRead ? Access::kRead : Access::kWrite;
  const bool training = mode == Mode::kRead && c10::GradMode::is_enabled();
  for (const at::Tensor& weight : weights) {
    ManagedStorage* storage = ManagedStorage::FromTensor(weight);
    if (storage == nullptr) continue;
    impl_->guards.emplace_back(*storage, access, training);
    impl_->storages->push_back(c10::intrusive_ptr<ManagedStorage>::reclaim_copy(storage));
  }
}

HeldWeights::~HeldWeights() {
  if (impl_->storages->empty()) return;
  NodeRegistry& registry = GetNodeRegistry();
  // Even with gradients off, since PyTorch's checkpoint may enter the scope again during backward.
  registry.is_used = true;
  if (!c10::GradMode::is_enabled()) return;
  const MutexLock lock(registry.mutex);
  for (uint64_t node = impl_->first_node; node < at::sequence_number::peek(); ++node) {
    registry.scopes.emplace(NodeRegistry::Node(at::RecordFunction::currentThreadId(), node),
                            impl_->storages);
  }
}

// Autograd's threads inherit the callback with the rest of this thread's state.
BackwardWeightGuards::BackwardWeightGuards() {
  if (!GetNodeRegistry().is_used) return;
  callback_handle_ = at::addThreadLocalCallback(
      at::RecordFunctionCallback(&AcquireNodeWeights).scopes({at::RecordScope::BACKWARD_FUNCTION}));
}

BackwardWeightGuards::~BackwardWeightGuards() {
  if (callback_handle_ != 0) at::removeCallback(callback_handle_);
}

void BackwardWeightGuards::UnregisterNodes(const ManagedModel& model) {
  NodeRegistry& registry = GetNodeRegistry();
  const MutexLock lock(registry.mutex);
  std::erase_if(registry.scopes,
                [&](const auto& entry) { return entry.second->front()->model().get() == &model; });
}

}  // namespace chunktide
