#include "engine/region_graph.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "chunktide/error.h"

namespace chunktide {
namespace {

using torch::autograd::Edge;

struct RejectEscapedTensorHook : torch::autograd::FunctionPreHook {
  std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& /*gradients*/) override {
    throw Error(
        "the loss uses a tensor from within a recomputed region that is not one of its outputs. "
        "Return that tensor from the region, or detach it");
  }
};

constexpr const char* kModifiedInputMessage =
    "a recomputed region changed its input in place, so it cannot be recomputed. Clone the input "
    "first";

}  // namespace

RegionGraph::RegionGraph(const Region& region, const std::vector<at::Tensor>& inputs,
                         std::vector<at::Tensor>& outputs)
    : thread_id_(at::RecordFunction::currentThreadId()), first_node_(at::sequence_number::peek()) {
  const at::AutoGradMode enable(true);
  for (const at::Tensor& input : inputs) {
    RecordVersion(inputs_.emplace_back(input.detach().requires_grad_(input.requires_grad())));
  }
  try {
    outputs = region(inputs_);
  } catch (const std::exception& error) {
    if (!absl::StrContains(error.what(), "leaf Variable that requires grad")) throw;
    throw Error(kModifiedInputMessage);
  }
  end_node_ = at::sequence_number::peek();
  if (!IsUnmodified()) throw Error(kModifiedInputMessage);
  for (at::Tensor& output : outputs) {
    const bool requires_grad = output.defined() && output.requires_grad();
    outputs_.push_back(requires_grad ? torch::autograd::impl::gradient_edge(output) : Edge());
    if (output.defined()) RecordVersion(output = output.detach());
  }
}

RegionGraph::~RegionGraph() {
  std::vector<const Edge*> nodes;
  absl::flat_hash_map<const torch::autograd::Node*, int64_t> in_degrees;
  const auto visit_edges = [&](const std::vector<Edge>& edges) {
    for (const Edge& edge : edges) {
      const torch::autograd::Node* node = edge.function.get();
      const bool is_in_region = node != nullptr && node->thread_id() == thread_id_ &&
                                node->sequence_nr() >= first_node_ &&
                                node->sequence_nr() < end_node_;
      if (is_in_region && in_degrees[node]++ == 0) nodes.push_back(&edge);
    }
  };
  visit_edges(outputs_);
  for (size_t next = 0; next < nodes.size();) visit_edges(nodes[next++]->function->next_edges());
  for (const Edge* edge : nodes) edge->function->release_variables();
  for (const Edge* edge : nodes) {
    if (std::cmp_greater(edge->function.use_count(), in_degrees[edge->function.get()])) {
      edge->function->add_pre_hook(std::make_unique<RejectEscapedTensorHook>());
    }
  }
}

void RegionGraph::RecordVersion(const at::Tensor& tensor) {
  const c10::VariableVersion& version = torch::autograd::impl::version_counter(tensor);
  versions_.emplace_back(version, version.current_version());
}

bool RegionGraph::IsUnmodified() const {
  return std::ranges::all_of(
      versions_, [](const auto& entry) { return entry.first.current_version() == entry.second; });
}

std::vector<at::Tensor> RegionGraph::Backward(const std::vector<at::Tensor>& gradients) const {
  std::vector<Edge> roots;
  std::vector<at::Tensor> root_gradients;
  for (size_t i = 0; i < outputs_.size(); ++i) {
    if (!outputs_[i].is_valid() || !gradients.at(i).defined()) continue;
    roots.push_back(outputs_[i]);
    root_gradients.push_back(gradients[i]);
  }
  if (!roots.empty()) {
    torch::autograd::Engine::get_default_engine().execute(
        roots, root_gradients, /*keep_graph=*/false, /*create_graph=*/false,
        /*accumulate_grad=*/true);
  }
  const auto get_gradient = [](const at::Tensor& input) { return input.grad(); };
  return std::ranges::to<std::vector>(std::views::transform(inputs_, get_gradient));
}

}  // namespace chunktide
