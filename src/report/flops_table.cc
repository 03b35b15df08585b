#include "report/flops_table.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace chunktide {
namespace {

std::vector<std::string> GetModulePath(const std::string& weight) {
  std::vector<std::string> path = absl::StrSplit(weight, '.');
  path.pop_back();
  return path;
}

}  // namespace

void FlopsTable::AddToModule(Path path, int64_t parameter_count, double flops) {
  for (;; path.pop_back()) {
    Module& module = modules_.try_emplace(path, 0, 0.0, modules_.size()).first->second;
    module.parameter_count += parameter_count;
    module.flops += flops;
    if (path.empty()) return;
  }
}

void FlopsTable::AddWeight(const std::string& name, int64_t element_count) {
  AddToModule(GetModulePath(name), element_count, 0);
}

void FlopsTable::FlushWeightlessFlops(const Path& next_path) {
  AddToModule({previous_path_.begin(), std::ranges::mismatch(previous_path_, next_path).in1}, 0,
              std::exchange(weightless_flops_, 0));
  previous_path_ = next_path;
}

void FlopsTable::AddForward(const std::optional<std::string>& weight, double flops) {
  if (!weight) {
    weightless_flops_ += flops;
    return;
  }
  FlushWeightlessFlops(GetModulePath(*weight));
  AddToModule(previous_path_, 0, flops);
}

void FlopsTable::AddBackward(double flops) {
  FlushWeightlessFlops({});
  backward_flops_ += flops;
}

std::string FlopsTable::FormatRow(const Path& path, size_t indent) const {
  const Module& module = modules_.at(path);
  return absl::StrFormat("  %14d %10.4g %6.1f%%  %s%s\n", module.parameter_count, module.flops,
                         100 * module.flops / std::max(modules_.at({}).flops, 1.0),
                         std::string(2 * indent, ' '),
                         absl::Utf8SafeCEscape(absl::StrJoin(path, ".")));
}

std::string FlopsTable::FormatTree(const Path& path, size_t depth) const {
  std::map<size_t, const Path*> children;
  for (auto entry = modules_.upper_bound(path); entry != modules_.end() && path.size() < depth;
       ++entry) {
    const auto& [descendant, module] = *entry;
    if (std::ranges::mismatch(path, descendant).in1 != path.end()) break;
    if (descendant.size() == path.size() + 1) children[module.creation_index] = &descendant;
  }
  std::string text;
  for (const auto& [index, child] : children) {
    text += FormatRow(*child, path.size()) + FormatTree(*child, depth);
  }
  return text;
}

std::string FlopsTable::ToString(const Reports::Flops& options, const StepReport& step) {
  FlushWeightlessFlops({});
  const Module& model = modules_.at({});
  const double seconds = step.forward_seconds + step.backward_seconds + step.step_seconds;
  std::string text = absl::StrFormat(
      "FLOPs of step %d, on one rank\n  parameters %d\n  forward    %.0f\n"
      "  backward   %.0f, with recomputation\n  %.4g FLOP/s, over %.4f s\n",
      step.step, model.parameter_count, model.flops, backward_flops_,
      (model.flops + backward_flops_) / seconds, seconds);

  size_t max_depth = 0;
  for (const auto& [path, module] : modules_) max_depth = std::max(max_depth, path.size());
  const size_t depth = options.depth < 0 ? max_depth : std::min<size_t>(options.depth, max_depth);
  const std::string header = "      parameters    forward percent\n";
  for (size_t level = 1; level <= depth && options.top > 0; ++level) {
    std::vector<const Path*> ranked;
    for (const auto& [path, module] : modules_) {
      if (path.size() == level) ranked.push_back(&path);
    }
    std::ranges::stable_sort(ranked, {},
                             [&](const Path* path) { return -modules_.at(*path).flops; });
    ranked.resize(std::min<size_t>(ranked.size(), options.top));
    absl::StrAppendFormat(&text, "Top %d at depth %d\n%s", options.top, level,
                          level == 1 ? header : "");
    for (const Path* path : ranked) text += FormatRow(*path, 0);
  }
  return options.detailed ? text + "All modules\n" + header + FormatTree({}, depth) : text;
}

}  // namespace chunktide
