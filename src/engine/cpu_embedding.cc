#include "engine/cpu_embedding.h"

#include <ATen/core/stack.h>
#include <ATen/ops/_unique2.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/custom_function.h>

#include "base/throw.h"

namespace chunktide {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

RowSelection MakeRows(const at::Tensor& indices, const at::Tensor& weight) {
  return {{indices.const_data_ptr<int64_t>(), static_cast<size_t>(indices.numel())},
          weight.size(1)};
}

// Copies the rows `indices` of `weight` to the device. A lookup in the result is bitwise identical
// to one in `weight`, in forward and backward.
struct GatherRows : torch::autograd::Function<GatherRows> {
  // NOLINTNEXTLINE(readability-identifier-naming): LibTorch's name.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& weight,
                            const at::Tensor& indices, const ManagedModel* model, bool training) {
    const at::Tensor rows = at::empty({indices.numel(), weight.size(1)}, weight.scalar_type());
    OrThrow(model->runtime().ReadRows(model->GetTensorId(weight), MakeRows(indices, weight),
                                      static_cast<std::byte*>(rows.mutable_data_ptr()), training));
    context->saved_data["indices"] = indices;
    context->saved_data["weight"] = weight;
    return rows.to(weight.device());
  }

  // NOLINTNEXTLINE(readability-identifier-naming): LibTorch's name.
  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    // Bypasses autograd, which cannot add sparse gradients in every dtype.
    const at::Tensor& weight = context->saved_data["weight"].toTensor();
    const std::shared_ptr<ManagedModel> model = ManagedModel::FromTensor(weight);
    if (model == nullptr) {
      throw Error("an embedding was detached from its engine between forward and backward");
    }
    const TensorId id = ManagedStorage::FromTensor(weight)->id();
    if (model->weights()[id].group) {
      const at::Tensor values = gradients[0].cpu().contiguous();
      OrThrow(model->runtime().AddGradientRows(
          id, MakeRows(context->saved_data["indices"].toTensor(), weight),
          static_cast<const std::byte*>(values.const_data_ptr())));
    }
    return variable_list(4);
  }
};

}  // namespace

bool TryCpuEmbeddingLookup(const c10::OperatorHandle& op, const ManagedStorage& storage,
                           bool training, torch::jit::Stack& stack) {
  static const c10::OperatorHandle kEmbedding =
      c10::Dispatcher::singleton().findSchemaOrThrow("aten::embedding", "");
  if (op != kEmbedding) return false;
  const std::shared_ptr<ManagedModel> model = storage.model();
  const auto arguments = torch::jit::last(stack, 5);
  const at::Tensor& weight = arguments[0].toTensor();
  if (model == nullptr || !model->IsCpuEmbedding(storage.id()) ||
      !weight.is_same(model->weights()[storage.id()].tensor)) {
    return false;
  }

  const ModelScopeGuard scope = model->device_context().EnterModelScope();
  const at::Tensor& tokens = arguments[1].toTensor();
  if (tokens.scalar_type() != at::kLong && tokens.scalar_type() != at::kInt) {
    throw Error(c10::str("embedding indices are ", tokens.scalar_type(), ", expected Long or Int"));
  }
  const auto [indices, inverse_indices, counts] =
      at::_unique2(tokens.to(at::kCPU, at::kLong), /*sorted=*/true, /*return_inverse=*/true);
  const absl::Span<const int64_t> rows = MakeRows(indices, weight).indices;
  if (!rows.empty() && (rows.front() < 0 || rows.back() >= weight.size(0))) {
    throw Error(c10::str("the index ", rows.front() < 0 ? rows.front() : rows.back(),
                         " is outside ", model->weights()[storage.id()].name, ", which has ",
                         weight.size(0), " rows"));
  }
  const int64_t* padding = std::ranges::find(rows, arguments[2].toInt());
  at::Tensor result = at::embedding(GatherRows::apply(weight, indices, model.get(), training),
                                    inverse_indices.to(tokens.device()),
                                    padding == rows.end() ? -1 : padding - rows.begin(),
                                    /*scale_grad_by_freq=*/arguments[3].toBool());
  torch::jit::drop(stack, 5);
  torch::jit::push(stack, std::move(result));
  return true;
}

}  // namespace chunktide
