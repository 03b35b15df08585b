#pragma once

#include <map>
#include <string>

namespace chunktide {

// The settings of one parameter group.
struct Hyperparameters {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  bool decoupled_decay = true;  // AdamW. If false, the decay is added to the gradient.
  bool bias_correction = true;

  // The bounds on LAMB's trust ratio.
  double min_coeff = 0.01;
  double max_coeff = 10;

  // Settings of one optimizer only, under PyTorch's names, such as SGD's "momentum". A flag is 0
  // or 1.
  std::map<std::string, double> options;

  bool operator==(const Hyperparameters&) const = default;
};

}  // namespace chunktide
