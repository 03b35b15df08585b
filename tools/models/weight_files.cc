#include "models/weight_files.h"

#include <algorithm>
#include <array>
#include <format>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "base/directory.h"
#include "base/json.h"
#include "base/throw.h"
#include "checkpoint/export.h"

namespace chunktide::models {
namespace {

namespace fs = std::filesystem;

constexpr const char* kIndexFile = "model.safetensors.index.json";
// Each may be followed by others, as in model.ckpt.index or model.safetensors.part.
constexpr std::array kWeightExtensions = {
    "aria2", "bin",        "ckpt",       "crdownload",  "distcp",  "ggml",      "gguf",     "h5",
    "hdf5",  "incomplete", "keras",      "llamafile",   "mlmodel", "mlpackage", "msgpack",  "nemo",
    "npz",   "onnx",       "ot",         "part",        "partial", "pb",        "pdparams", "pkl",
    "pt",    "pth",        "safetensor", "safetensors", "tflite",  "weights"};
// A .bin file with one of these in its name is assumed to contain token ids.
constexpr std::array kDataWords = {"data", "test", "token", "train", "val"};
// A file whose name starts with one of these is assumed to contain weights if it has no extension
// or an archive extension.
constexpr std::array kWeightNames = {"checkpoint", "model", "pytorch_model", "weights"};
constexpr std::array kArchiveExtensions = {"7z", "gz", "tar", "tgz", "xz", "zip", "zst"};

// True for a dangling symbolic link too, so that opening it reports the problem.
bool HasEntry(const fs::path& path) { return fs::is_symlink(path) || fs::exists(path); }

std::set<fs::path> ReadIndex(const fs::path& path) {
  const ModelConfig index(OrThrow(ReadJsonObject(path, MiB(64))), path.string());
  const ModelConfig map = index.GetSection("weight_map");
  std::set<fs::path> files;
  for (const std::string& name : map.json().getMemberNames()) {
    files.insert(path.parent_path() / fs::path(map.GetString(name.c_str(), "")).filename());
  }
  if (files.empty()) index.ThrowError("weight_map is empty");
  return files;
}

bool IsWeightFileName(const fs::path& path) {
  const std::string name = absl::AsciiStrToLower(path.filename().string());
  std::vector<std::string> extensions = absl::StrSplit(name, '.');
  extensions.erase(extensions.begin());
  const auto has_extension = [&](const char* extension) {
    return std::ranges::contains(extensions, extension);
  };
  if (std::ranges::any_of(kWeightNames, [&](const char* word) { return name.starts_with(word); })) {
    if (extensions.empty() || std::ranges::any_of(kArchiveExtensions, has_extension)) return true;
  } else if (name.ends_with(".bin") && !name.contains("model") &&
             std::ranges::any_of(kDataWords,
                                 [&](const char* word) { return name.contains(word); })) {
    return false;
  }
  return std::ranges::any_of(kWeightExtensions, has_extension);
}

// False if `subdirectory` is hidden, or contains another model, a run's output or a chunktide
// checkpoint.
bool MayContainModelWeights(const fs::path& subdirectory) {
  const std::string name = subdirectory.filename().string();
  if (name.starts_with("checkpoint-")) return true;
  if (name.starts_with('.') || name == "lost+found") return false;
  return std::ranges::none_of(std::array{"config.json", "manifest.json", "run.json"},
                              [&](const char* file) { return fs::exists(subdirectory / file); });
}

}  // namespace

std::set<fs::path> FindWeightFiles(const fs::path& directory, const ModelConfig& config) {
  if (HasEntry(directory / "adapter_config.json")) {
    throw Error(directory.string() +
                " has a PEFT adapter, which the CLI does not train. Merge it into the model "
                "with merge_and_unload, or train it from Python");
  }
  if (config.HasValue("transformers_weights")) {
    const fs::path path = directory / config.GetString("transformers_weights", "");
    return path.extension() == ".json" ? ReadIndex(path) : std::set{path};
  }
  if (HasEntry(directory / kModelWeightsFile)) return {directory / kModelWeightsFile};
  if (HasEntry(directory / kIndexFile)) return ReadIndex(directory / kIndexFile);
  return {};
}

void CheckHasNoOtherWeights(const fs::path& directory, const std::vector<fs::path>& data_files) {
  std::vector<fs::path> files =
      OrThrow(ListDirectory(directory / ".cache" / "huggingface" / "download"));
  std::erase_if(files, [](const fs::path& path) { return path.extension() != ".incomplete"; });
  for (const fs::path& path : OrThrow(ListDirectory(directory))) {
    if (!fs::is_directory(path)) {
      files.push_back(path);
    } else if (MayContainModelWeights(path)) {
      files.append_range(OrThrow(ListDirectory(path)));
    }
  }
  for (const fs::path& path : files) {
    const auto is_same_file = [&](const fs::path& data_file) {
      std::error_code ignored_error;
      return fs::equivalent(path, data_file, ignored_error);
    };
    if (!IsWeightFileName(path) || fs::is_directory(path) ||
        std::ranges::any_of(data_files, is_same_file)) {
      continue;
    }
    throw Error(std::format(
        "{} has {}, but neither {} nor {}. Finish the download, or save the model again with "
        "transformers' save_pretrained. To start from random weights, move that file out of the "
        "directory",
        directory.string(), path.lexically_relative(directory).string(), kModelWeightsFile,
        kIndexFile));
  }
}

}  // namespace chunktide::models
