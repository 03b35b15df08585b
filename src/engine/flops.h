#pragma once

#include <ATen/record_function.h>

#include <functional>

namespace chunktide {

// While it exists, calls `callback` for each matrix product, convolution and attention operator on
// any thread, with the FLOP count that torch.utils.flop_counter gives. The calls are serialized.
class FlopCounter {
 public:
  using Callback = std::function<void(const at::RecordFunction& op, double flops)>;

  explicit FlopCounter(Callback callback);
  FlopCounter(const FlopCounter&) = delete;
  FlopCounter& operator=(const FlopCounter&) = delete;
  ~FlopCounter();

 private:
  const Callback callback_;
};

}  // namespace chunktide
