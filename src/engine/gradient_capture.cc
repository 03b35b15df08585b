#include "engine/gradient_capture.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>
#include <torch/csrc/autograd/variable.h>

#include "base/throw.h"
#include "engine/weight_layout.h"

namespace chunktide {

using torch::autograd::variable_list;

struct GradientCapture::ResetGradPreHook : torch::autograd::FunctionPreHook {
  explicit ResetGradPreHook(std::weak_ptr<GradientCapture> capture) : owner(std::move(capture)) {}
  variable_list operator()(const variable_list& gradients) override {
    if (const auto self = owner.lock()) self->weight_.tensor.mutable_grad().reset();
    return gradients;
  }
  std::weak_ptr<GradientCapture> owner;
};

// A frozen weight also gets an accumulator, which autograd reuses if the weight is unfrozen.
void GradientCapture::RegisterHooks() {
  const at::Tensor& tensor = weight_.tensor;
  const bool requires_grad = tensor.requires_grad();
  accumulator_ = torch::autograd::impl::grad_accumulator(tensor.set_requires_grad(true));
  tensor.set_requires_grad(requires_grad);
  accumulator_->add_pre_hook(std::make_unique<ResetGradPreHook>(weak_from_this()));
  accumulator_->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
      [weak = weak_from_this()](const variable_list& outputs, const auto& /*inputs*/) {
        if (const auto self = weak.lock()) self->ConsumeGradient();
        return outputs;
      }));
}

void GradientCapture::ReconcileMarker() {
  at::Tensor& grad = weight_.tensor.mutable_grad();
  const bool is_marker =
      has_marker_ && grad.defined() && grad.has_storage() &&
      grad.storage().unsafeGetStorageImpl() == marker_.storage().unsafeGetStorageImpl();
  if (has_marker_ ? is_marker : !grad.defined()) return;
  const at::Tensor replacement = std::exchange(grad, {});
  has_marker_ = false;
  model_.runtime().state().DropGradient(id_);
  if (!replacement.defined() || !weight_.group) return;
  model_.WritePart(id_, Part::kGradient, replacement);
  SetMarker();
}

void GradientCapture::SetMarker() {
  if (!marker_.defined()) {
    const at::Tensor& like = weight_.managed;
    auto storage = c10::make_intrusive<GuardedStorage>(
        like.nbytes(), like.device(),
        "chunktide has taken the gradient of " + weight_.name +
            ", which Engine::Step clips, applies and clears. Set gradient_clipping instead of "
            "calling clip_grad_norm_, step no other optimizer, and access it with Engine::Read "
            "and Engine::Write");
    marker_ = MakeTensorFromStorage(c10::Storage(std::move(storage)),
                                    like.key_set().remove(kManagedKey), like.scalar_type(), like);
  }
  has_marker_ = true;
  weight_.tensor.mutable_grad() = marker_;
}

void GradientCapture::ClearMarker(bool updated) {
  if (std::exchange(has_marker_, false) && updated) {
    weight_.tensor.unsafeGetTensorImpl()->bump_version();
  }
  weight_.tensor.mutable_grad().reset();
}

void GradientCapture::ConsumeGradient() {
  at::Tensor gradient = std::exchange(weight_.tensor.mutable_grad(), {});
  // A CPU embedding's backward has already added its gradient rows.
  if (has_marker_ || (model_.IsCpuEmbedding(id_) && weight_.group)) SetMarker();
  if (!gradient.defined() || !weight_.group) return;
  if (gradient.layout() != at::kStrided) gradient = gradient.to_dense();
  gradient = MatchStrides(weight_.managed, gradient.detach(), weight_.managed.options());
  auto* data = static_cast<std::byte*>(gradient.mutable_data_ptr());
  const Bytes size = GetByteSize(gradient);
  OrThrow(model_.runtime().AddGradient(
      id_, Allocation(data, size, [owner = std::move(gradient)](std::byte*) {})));
  SetMarker();
}

}  // namespace chunktide
