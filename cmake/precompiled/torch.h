// The headers that take most of the time to compile a file that uses LibTorch.
#include <ATen/ATen.h>
#include <ATen/core/ivalue.h>
#include <torch/nn/module.h>

#include "core.h"
