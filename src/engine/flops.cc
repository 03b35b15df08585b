#include "engine/flops.h"

#include <ATen/core/Tensor.h>

#include <map>
#include <string_view>

#include "base/mutex.h"

namespace chunktide {
namespace {

using Inputs = c10::ArrayRef<const c10::IValue>;

double GetElementCount(const c10::IValue& tensor) {
  return static_cast<double>(tensor.toTensor().numel());
}
double GetSize(const c10::IValue& tensor, int dimension) {
  return static_cast<double>(tensor.toTensor().size(dimension));
}

template <size_t kFirst>
double CountMatmulFlops(Inputs inputs) {
  return 2 * GetElementCount(inputs[kFirst]) * GetSize(inputs[kFirst + 1], -1);
}

// Backward computes the scores again, and then two products for each of forward's.
template <bool kBackward>
double CountAttentionFlops(Inputs inputs) {
  const Inputs qkv = inputs.slice(kBackward ? 1 : 0);
  const double scores = GetElementCount(qkv[0]) / GetSize(qkv[0], -1) * GetSize(qkv[1], -2);
  return 2 * scores *
         (GetSize(qkv[0], -1) * (kBackward ? 3 : 1) + GetSize(qkv[2], -1) * (kBackward ? 2 : 1));
}

// Each weight is multiplied once per output position, or per input position if transposed.
double CountConvolutionFlops(Inputs inputs) {
  const at::Tensor& input = inputs[0].toTensor();
  const at::Tensor& weight = inputs[1].toTensor();
  int64_t position_count = input.size(0);
  for (int64_t d = 2; d < input.dim(); ++d) {
    const auto get_argument = [&](int index) {
      const std::vector<int64_t> values = inputs[index].toIntVector();
      return values[values.size() == 1 ? 0 : d - 2];
    };
    const int64_t span = get_argument(5) * (weight.size(d) - 1) + 1;
    const int64_t output_size = (input.size(d) + 2 * get_argument(4) - span) / get_argument(3) + 1;
    position_count *= inputs[6].toBool() ? input.size(d) : output_size;
  }
  return 2 * static_cast<double>(position_count) * GetElementCount(inputs[1]);
}

double CountConvolutionBackwardFlops(Inputs inputs) {
  const c10::IValue& positions = inputs[inputs[7].toBool() ? 1 : 0];
  const c10::List<bool> output_mask = inputs[10].toBoolList();
  return 2 * GetElementCount(positions) / GetSize(positions, 1) * GetElementCount(inputs[2]) *
         ((output_mask[0] ? 1 : 0) + (output_mask[1] ? 1 : 0));
}

struct CounterRegistry {
  Mutex mutex;
  std::vector<const FlopCounter::Callback*> callbacks ABSL_GUARDED_BY(mutex);
  at::CallbackHandle observer ABSL_GUARDED_BY(mutex) = 0;
};
CounterRegistry& GetCounterRegistry() {
  static auto* registry = new CounterRegistry;
  return *registry;
}

std::unique_ptr<at::ObserverContext> ObserveOperator(const at::RecordFunction& op) {
  static const auto* const kFormulas = new std::map<std::string_view, double (*)(Inputs)>{
      {"aten::mm", CountMatmulFlops<0>},
      {"aten::bmm", CountMatmulFlops<0>},
      {"aten::addmm", CountMatmulFlops<1>},
      {"aten::baddbmm", CountMatmulFlops<1>},
      {"aten::convolution", CountConvolutionFlops},
      {"aten::convolution_backward", CountConvolutionBackwardFlops},
      {"aten::_scaled_dot_product_cudnn_attention", CountAttentionFlops<false>},
      {"aten::_scaled_dot_product_cudnn_attention_backward", CountAttentionFlops<true>},
      {"aten::_scaled_dot_product_efficient_attention", CountAttentionFlops<false>},
      {"aten::_scaled_dot_product_efficient_attention_backward", CountAttentionFlops<true>},
      {"aten::_scaled_dot_product_flash_attention", CountAttentionFlops<false>},
      {"aten::_scaled_dot_product_flash_attention_backward", CountAttentionFlops<true>},
      {"aten::_scaled_dot_product_flash_attention_for_cpu", CountAttentionFlops<false>},
      {"aten::_scaled_dot_product_flash_attention_for_cpu_backward", CountAttentionFlops<true>},
  };
  // Counts only the outermost operator. On the CPU, for example, bmm calls other products.
  thread_local int depth = 0;
  struct Scope : at::ObserverContext {
    ~Scope() override { --depth; }
  };
  const auto formula = kFormulas->find(op.name());
  if (formula == kFormulas->end() || depth > 0) return nullptr;
  CounterRegistry& registry = GetCounterRegistry();
  const MutexLock lock(registry.mutex);
  for (const auto* callback : registry.callbacks) (*callback)(op, formula->second(op.inputs()));
  ++depth;
  return std::make_unique<Scope>();
}

}  // namespace

FlopCounter::FlopCounter(Callback callback) : callback_(std::move(callback)) {
  CounterRegistry& registry = GetCounterRegistry();
  const MutexLock lock(registry.mutex);
  if (registry.callbacks.empty()) {
    registry.observer = at::addGlobalCallback(at::RecordFunctionCallback(&ObserveOperator)
                                                  .needsInputs(true)
                                                  .scopes({at::RecordScope::FUNCTION}));
  }
  registry.callbacks.push_back(&callback_);
}

FlopCounter::~FlopCounter() {
  CounterRegistry& registry = GetCounterRegistry();
  const MutexLock lock(registry.mutex);
  std::erase(registry.callbacks, &callback_);
  if (registry.callbacks.empty()) at::removeCallback(registry.observer);
}

}  // namespace chunktide
