#pragma once

#include <filesystem>
#include <set>
#include <vector>

#include "models/model_config.h"

// Finds the weights in a Hugging Face model directory. Errors are thrown.
namespace chunktide::models {

// The safetensors files that transformers would load, which may be none.
std::set<std::filesystem::path> FindWeightFiles(const std::filesystem::path& directory,
                                                const ModelConfig& config);

// For a directory in which FindWeightFiles found none. Throws if any file but `data_files` appears
// to contain weights, or to be an incomplete download.
void CheckHasNoOtherWeights(const std::filesystem::path& directory,
                            const std::vector<std::filesystem::path>& data_files);

}  // namespace chunktide::models
