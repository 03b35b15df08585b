#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "chunktide/config.h"
#include "chunktide/report.h"

namespace chunktide {

// One step's FLOPs by module. LibTorch has no module hooks, so a module is a prefix of the weights'
// names. An operator counts for the module of its weight. An operator without one, such as
// attention, counts for the innermost module that contains the weights used before and after it.
class FlopsTable {
 public:
  void AddWeight(const std::string& name, int64_t element_count);
  void AddForward(const std::optional<std::string>& weight, double flops);
  // `flops` includes recomputation.
  void AddBackward(double flops);

  std::string ToString(const Reports::Flops& options, const StepReport& step);

 private:
  using Path = std::vector<std::string>;
  struct Module {
    int64_t parameter_count = 0;
    double flops = 0;
    size_t creation_index = 0;
  };

  void AddToModule(Path path, int64_t parameter_count, double flops);
  void FlushWeightlessFlops(const Path& next_path);
  std::string FormatRow(const Path& path, size_t indent) const;
  std::string FormatTree(const Path& path, size_t depth) const;

  std::map<Path, Module> modules_;
  Path previous_path_;
  double weightless_flops_ = 0;
  double backward_flops_ = 0;
};

}  // namespace chunktide
