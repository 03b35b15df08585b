#pragma once

#include <ATen/core/Tensor.h>

#include <concepts>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "chunktide/checkpoint.h"
#include "chunktide/config.h"
#include "chunktide/part.h"
#include "chunktide/report.h"

namespace torch::nn {
class Module;
}

namespace chunktide {

struct ParameterGroup {
  std::vector<at::Tensor> weights;
  Hyperparameters hyperparameters;
};

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

// The tensors of a model, which need not be a torch::nn::Module.
struct ModelTensors {
  NamedTensors weights;  // A tied weight may appear twice.
  NamedTensors buffers;
  std::vector<at::Tensor> embeddings;  // The weights that Placement::cpu_embeddings applies to.
  // Optional. Returns the model's current weights, or nullopt if the model no longer exists. Step,
  // Save and Load call it to detect weights that were added, replaced or removed.
  std::function<std::optional<NamedTensors>()> get_current_weights;
};
ModelTensors TensorsOf(const torch::nn::Module& model);

// Whether a call of Step ends the accumulation.
enum class Boundary : uint8_t {
  kConfigured,  // Every gradient_accumulation_steps calls.
  kNow,
  kLater,
};

// Trains a model within a device budget and a host budget.
//
// The engine moves the model's floating-point weights into chunks, in the configured precision, and
// its buffers to device(). The model is then used as before: every operator that reads a weight
// gets its current value. The destructor restores the weights as ordinary tensors, with their
// original device and dtype.
//
// The constructor reports config.warnings through LibTorch's warning handler.
//
// Errors are chunktide::Error. One thread at a time may call an engine.
//
// With several ranks, each has an engine, and rank 0's weights and buffers are broadcast. All ranks
// must make the same calls to train, write, save, load and sum. A single rank may read or evaluate:
// see docs/distributed.md.
class Engine {
 public:
  // With no groups, all weights are one group with config.optimizer. With groups, a weight that is
  // in none of them is not trained.
  Engine(const torch::nn::Module& model, const Config& config,
         std::vector<ParameterGroup> groups = {})
      : Engine(TensorsOf(model), config, std::move(groups)) {}

  // For a shared_ptr or a ModuleHolder.
  template <typename Pointer>
    requires requires(const Pointer& pointer) {
      { *pointer } -> std::convertible_to<const torch::nn::Module&>;
    }
  Engine(const Pointer& model, const Config& config, std::vector<ParameterGroup> groups = {})
      : Engine(*model, config, std::move(groups)) {}

  Engine(const ModelTensors& model, const Config& config, std::vector<ParameterGroup> groups = {});

  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  ~Engine();

  // The device on which the model's inputs must be.
  at::Device device() const;

  // Adds the gradient of `loss / gradient_accumulation_steps`. If it throws, the gradients of the
  // entire step are discarded, and accumulation restarts.
  void Backward(const at::Tensor& loss);

  // At an accumulation boundary, computes the norm. The update runs during the next forward.
  // Throws if the model has a trainable weight that the engine does not manage, or if no Backward
  // of the step reached a trained weight.
  StepReport Step(Boundary boundary = Boundary::kConfigured);

  // Whether the next Step() ends the accumulation.
  bool at_boundary() const;
  // Returns the norm of the accumulated gradients, unscaled and before clipping.
  double GradientNorm();

  // Discards the accumulated gradients, and restarts accumulation.
  void ZeroGrad();

  // Waits for the deferred update. Only timing measurements need this.
  void Synchronize();

  // The caller may change these between steps. A schedule sets their lr after each update.
  Hyperparameters& group(size_t index = 0);
  size_t group_count() const;

  // Returns an fp32 copy on the CPU. State that does not exist yet reads as zeros.
  at::Tensor Read(const at::Tensor& weight, Part part);
  // `values` has the weight's shape, and any device and floating-point type.
  void Write(const at::Tensor& weight, Part part, const at::Tensor& values);
  // Reads, lets `edit` change the copy in place, and writes it unless `edit` throws.
  void Edit(const at::Tensor& weight, Part part, const std::function<void(at::Tensor&)>& edit);

  // These and the Parts are the complete optimizer state. SetProgress discards any gradients.
  int64_t UpdateCount(const at::Tensor& weight);
  void SetUpdateCount(const at::Tensor& weight, int64_t count);
  Progress progress() const;
  void SetProgress(const Progress& progress);

  // Call it between steps. Atomic: returns the checkpoint's path once it is durable, and until then
  // `directory` is unchanged.
  std::filesystem::path Save(const std::filesystem::path& directory,
                             const SaveOptions& options = {});
  // Discards any gradients. If the checkpoint is corrupt or another model's, changes no state.
  Checkpoint Load(const std::filesystem::path& directory, const LoadOptions& options = {});
  // Sets the tensors that checkpoints store besides the managed weights. By default they are the
  // buffers and integer weights that the model had when the engine was created.
  void SetSavedBuffers(NamedTensors buffers);

  int rank() const;
  int ranks() const;
  // Waits for all ranks. Meanwhile it takes part in the collectives of a rank that reads alone.
  void Barrier();
  // Returns the elementwise sum over all ranks, added in rank order. It is also a Barrier.
  std::vector<double> Sum(const std::vector<double>& values);
  // Leaves the job as the destructor does, without restoring the weights. If `wait`, takes part in
  // collectives until all ranks have left. The engine can then no longer train.
  void Leave(bool wait = true);

  PlanReport plan() const;

 private:
  friend struct EngineFactory;
  struct Impl;

  explicit Engine(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

// Returns a weight of zeros that uses no memory until an engine manages it.
at::Tensor Placeholder(at::IntArrayRef shape, at::ScalarType type = at::kFloat);

// Turns a layer's weights into placeholders. A model that is too large to build can be built from
// such layers, one at a time, and be initialised or loaded once it has an engine.
void DropWeights(torch::nn::Module& layer);

}  // namespace chunktide
