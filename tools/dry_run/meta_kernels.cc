#include "dry_run/meta_kernels.h"

#include <ATen/ATen.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/rms_norm_compositeimplicitautograd_dispatch.h>
#include <torch/library.h>

namespace chunktide::dry_run {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using TensorPair = std::tuple<Tensor, Tensor>;
using TensorTriple = std::tuple<Tensor, Tensor, Tensor>;

bool emulates_gpu = false;

Tensor EmptyLike(const Tensor& tensor) { return at::empty(tensor.sizes(), tensor.options()); }
Tensor EmptyLikeIf(bool is_required, const OptionalTensor& tensor) {
  return is_required && tensor && tensor->defined() ? EmptyLike(*tensor) : Tensor();
}

// One value for each normalized row.
Tensor MakeRowStatistic(const Tensor& input) {
  std::vector<int64_t> shape = input.sizes().vec();
  shape.back() = 1;
  return at::empty(shape, input.options().dtype(emulates_gpu ? at::kFloat : input.scalar_type()));
}

// Fused attention kernels store the heads of one position contiguously.
Tensor EmptyLikeHeads(const Tensor& heads) {
  return EmptyLike(heads.transpose(1, 2)).transpose(1, 2);
}

// The fused CPU operator models the GPU's, since both save the same tensors for backward. Only the
// CPU's lacks dropout.
Tensor DispatchAttention(const Tensor& q, const Tensor& k, const Tensor& v,
                         const OptionalTensor& attention_mask, double dropout, bool causal,
                         std::optional<double> scale, bool enable_gqa) {
  const OptionalTensor mask = attention_mask && attention_mask->defined()
                                  ? OptionalTensor(attention_mask->to(q.dtype()))
                                  : std::nullopt;
  if (dropout == 0 || emulates_gpu) {
    return std::get<0>(
        at::_scaled_dot_product_flash_attention_for_cpu(q, k, v, 0, causal, mask, scale));
  }
  return std::get<0>(at::_scaled_dot_product_attention_math(q, k, v, mask, dropout, causal, {},
                                                            scale, enable_gqa));
}

Tensor DispatchRmsNorm(const Tensor& input, c10::SymIntArrayRef shape, const OptionalTensor& weight,
                       std::optional<double> eps) {
  return emulates_gpu ? std::get<0>(at::native_layer_norm_symint(input, shape, weight, {}, 0))
                      : at::compositeimplicitautograd::rms_norm_symint(input, shape, weight, eps);
}

// PyTorch's meta kernels for add and mul allocate an fp32 temporary for 16-bit inputs. The real
// kernels do not, and a dry run would charge its time and memory.
Tensor MakeBinaryOutput(const Tensor& left, const Tensor& right) {
  Tensor output;
  return at::TensorIterator::binary_op(output, left, right).output();
}

void RegisterShapeFunctions(torch::Library& library) {
  library.impl("add.Tensor", [](const Tensor& left, const Tensor& right, const at::Scalar&) {
    return MakeBinaryOutput(left, right);
  });
  library.impl("mul.Tensor", &MakeBinaryOutput);
  library.impl("_scaled_dot_product_flash_attention_for_cpu",
               [](const Tensor& q, const Tensor&, const Tensor&, double, bool,
                  const OptionalTensor&, std::optional<double>) {
                 return TensorPair(EmptyLikeHeads(q),
                                   at::empty(q.sizes().slice(0, 3), q.options().dtype(at::kFloat)));
               });
  library.impl("_scaled_dot_product_flash_attention_for_cpu_backward",
               [](const Tensor&, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor&,
                  const Tensor&, double, bool, const OptionalTensor&, std::optional<double>) {
                 return TensorTriple(EmptyLikeHeads(q), EmptyLikeHeads(k), EmptyLikeHeads(v));
               });
  library.impl("native_layer_norm", [](const Tensor& input, at::IntArrayRef, const OptionalTensor&,
                                       const OptionalTensor&, double) {
    return TensorTriple(EmptyLike(input), MakeRowStatistic(input), MakeRowStatistic(input));
  });
  library.impl("native_layer_norm_backward",
               [](const Tensor&, const Tensor& input, at::IntArrayRef, const Tensor&, const Tensor&,
                  const OptionalTensor& weight, const OptionalTensor& bias,
                  std::array<bool, 3> output_mask) {
                 return TensorTriple(EmptyLikeIf(output_mask[0], input),
                                     EmptyLikeIf(output_mask[1], weight),
                                     EmptyLikeIf(output_mask[2], bias));
               });
  library.impl("embedding_dense_backward",
               [](const Tensor& gradient, const Tensor&, int64_t row_count, int64_t, bool) {
                 return at::empty({row_count, gradient.size(-1)}, gradient.options());
               });
  library.impl("index_select", [](const Tensor& input, int64_t dimension, const Tensor& index) {
    std::vector<int64_t> shape = input.sizes().vec();
    shape[dimension] = index.numel();
    return at::empty(shape, input.options());
  });
  library.impl("roll", [](const Tensor& input, at::IntArrayRef, at::IntArrayRef) {
    return EmptyLike(input);
  });
  library.impl("silu_backward",
               [](const Tensor& gradient, const Tensor&) { return EmptyLike(gradient); });
  library.impl(
      "where.self_out",
      [](const Tensor&, const Tensor&, const Tensor&, Tensor& out) -> Tensor& { return out; });
  library.impl(
      "where.self", [](const Tensor& condition, const Tensor& if_true, const Tensor& if_false) {
        return at::empty(
            at::infer_size(condition.sizes(), at::infer_size(if_true.sizes(), if_false.sizes())),
            if_true.options());
      });
  library.impl("relu", [](const Tensor& input) { return EmptyLike(input); });
  library.impl(
      "bernoulli_.float",
      // NOLINTNEXTLINE(performance-unnecessary-value-param): its schema.
      [](Tensor& input, double, std::optional<at::Generator>) -> Tensor& { return input; });
}

}  // namespace

void RegisterMetaKernels(bool gpu) {
  emulates_gpu = gpu;
  [[maybe_unused]] static const auto kLibraries = [] {
    // LibTorch warns when a kernel overrides another.
    struct NullWarningHandler : c10::WarningHandler {
      void process(const c10::Warning& /*warning*/) override {}
    } handler;
    const c10::WarningUtils::WarningHandlerGuard guard(&handler);
    auto* meta_library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::Meta,
                                            __FILE__, __LINE__);
    RegisterShapeFunctions(*meta_library);
    auto* autograd_library = new torch::Library(torch::Library::IMPL, "aten",
                                                c10::DispatchKey::AutogradMeta, __FILE__, __LINE__);
    autograd_library->impl("scaled_dot_product_attention", &DispatchAttention);
    autograd_library->impl("rms_norm", &DispatchRmsNorm);
    // Lets the engine move a weight to the meta device with set_data.
    autograd_library->impl("_has_compatible_shallow_copy_type",
                           [](const Tensor&, const Tensor&) { return true; });
    return std::pair(meta_library, autograd_library);
  }();
}

}  // namespace chunktide::dry_run
