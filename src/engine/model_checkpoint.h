#pragma once

#include "checkpoint/checkpoint_io.h"
#include "engine/managed_model.h"

// Adds LibTorch's state, which is buffers and RNG states, to a checkpoint. Errors are thrown.
namespace chunktide {

// Throws if safetensors cannot represent the tensor's dtype or layout.
TensorInfo DescribeTensor(const std::string& name, const at::Tensor& tensor);

std::filesystem::path SaveModel(ManagedModel& model, const NamedTensors& buffers,
                                std::vector<std::optional<Hyperparameters>> groups,
                                const std::filesystem::path& directory, const SaveOptions& options);

// The caller restores the step counters and the parameter groups.
LoadedCheckpoint LoadModel(ManagedModel& model, const NamedTensors& buffers,
                           const std::filesystem::path& directory, const LoadOptions& options);

}  // namespace chunktide
