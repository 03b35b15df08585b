#include "checkpoint/export.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "base/directory.h"
#include "base/ids.h"
#include "base/json.h"
#include "base/throw.h"
#include "checkpoint/checkpoint_reader.h"
#include "checkpoint/export_layout.h"
#include "kernel/cpu.h"

namespace chunktide {
namespace {

namespace fs = std::filesystem;

using Library = ExportLayout::Library;

constexpr const char* kConfigFile = "config.json";
constexpr const char* kAdapterConfigFile = "adapter_config.json";
// Indexed by Library.
constexpr std::array kWeightsFiles = {kModelWeightsFile, "diffusion_pytorch_model.safetensors",
                                      "adapter_model.safetensors"};

// Permutes `stored` from `weight.dimension_order` to row-major order.
std::vector<float> ToRowMajor(const Manifest::Weight& weight, const std::vector<float>& stored) {
  std::vector<int64_t> strides(weight.shape.size());
  int64_t stride = 1;
  for (size_t i = strides.size(); i-- > 0; stride *= weight.shape[weight.dimension_order[i]]) {
    strides[weight.dimension_order[i]] = stride;
  }
  std::vector<float> row_major(stored.size());
  for (int64_t index = 0; index < std::ssize(row_major); ++index) {
    int64_t offset = 0;
    int64_t quotient = index;
    for (size_t i = strides.size(); i-- > 0; quotient /= weight.shape[i]) {
      offset += quotient % weight.shape[i] * strides[i];
    }
    row_major[index] = stored[offset];
  }
  return row_major;
}

// transformers casts each submodel to the dtype in its own section of the config.
void SetDtype(Json::Value& config, Precision precision) {
  config["dtype"] = config["torch_dtype"] =
      std::array{"float32", "bfloat16", "float16"}[static_cast<size_t>(precision)];
  for (Json::Value& section : config) {
    if (section.isObject() && section.isMember("model_type")) SetDtype(section, precision);
  }
}

// Writes one output of a layout as a safetensors file.
class OutputWriter {
 public:
  OutputWriter(const CheckpointReader& reader, const ExportLayout::Output& output,
               std::optional<Precision> precision)
      : reader_(reader), output_(output) {
    const Manifest& manifest = reader.manifest();
    for (const auto& [name, source] : output.weights) {
      const Manifest::Weight& weight = manifest.weights.at(source);
      WeightTarget& target = targets_[source];
      target.precision = precision.value_or(weight.dtype.value_or(manifest.precision));
      target.indices.push_back(infos_.size());
      infos_.push_back({name, ToDtype(target.precision), weight.shape});
    }
    for (const auto& [name, blob] : output.tensors) {
      infos_.push_back({name, blob.info.dtype, blob.info.shape});
    }
  }

  // Returns the precision that most weight elements have.
  Precision GetMainPrecision() const {
    EnumArray<Precision, int64_t, 3> counts{};
    for (const auto& [source, target] : targets_) {
      counts[target.precision] += infos_[target.indices[0]].GetElementCount();
    }
    return static_cast<Precision>(std::ranges::max_element(counts) - counts.begin());
  }

  absl::Status Write(const fs::path& path) const {
    CT_ASSIGN_OR_RETURN(const SafetensorsWriter writer, SafetensorsWriter::Create(path, infos_));
    CT_RETURN_IF_ERROR(WriteWeights(writer));
    for (size_t index = output_.weights.size(); const auto& [name, blob] : output_.tensors) {
      CT_RETURN_IF_ERROR(
          writer.Write(index++, Bytes(), blob.bytes.data(), blob.info.GetByteSize()));
    }
    return writer.Finish();
  }

 private:
  struct WeightTarget {
    Precision precision = Precision::kFp32;
    std::vector<size_t> indices;  // Into infos_. A tied weight may have several names.
  };

  absl::Status WriteWeights(const SafetensorsWriter& writer) const {
    std::vector<CheckpointReader::Request> row_major_requests;
    for (const auto& [source, target] : targets_) {
      const Manifest::Weight& weight = reader_.manifest().weights.at(source);
      const ElementRange full_range{0, weight.GetElementCount()};
      const auto write = [&](ElementRange range, const float* values) {
        return WriteRange(writer, target, range, values);
      };
      if (weight.dimension_order.empty()) {
        row_major_requests.push_back({source, full_range, write});
        continue;
      }
      std::vector<float> stored(full_range.count());
      const auto copy = [&](ElementRange range, const float* values) {
        std::copy_n(values, range.count(), &stored[range.begin]);
        return absl::OkStatus();
      };
      CT_RETURN_IF_ERROR(reader_.Read(Section::kWeights, {{source, full_range, copy}}));
      CT_RETURN_IF_ERROR(write(full_range, ToRowMajor(weight, stored).data()));
    }
    return reader_.Read(Section::kWeights, row_major_requests);
  }

  absl::Status WriteRange(const SafetensorsWriter& writer, const WeightTarget& target,
                          ElementRange range, const float* values) const {
    const Bytes element_size = infos_[target.indices[0]].GetElementSize();
    std::vector<std::byte> bytes((element_size * range.count()).size());
    // Reproduce the bf16 weights used in training, which round ties away from zero.
    if (target.precision == Precision::kBf16 && reader_.manifest().precision == target.precision) {
      SplitMasters(target.precision, values, range.count(), bytes.data(),
                   std::vector<std::byte>(bytes.size()).data());
    } else {
      FromFloat(target.precision, values, range.count(), bytes.data());
    }
    for (const size_t index : target.indices) {
      CT_RETURN_IF_ERROR(
          writer.Write(index, element_size * range.begin, bytes.data(), Bytes(std::ssize(bytes))));
    }
    return absl::OkStatus();
  }

  const CheckpointReader& reader_;
  const ExportLayout::Output& output_;
  std::vector<TensorInfo> infos_;
  std::map<std::string, WeightTarget> targets_;  // By the name in the manifest.
};

// Applies `trainable_only` to the layout. Returns whether it still describes a complete model.
absl::StatusOr<bool> SelectTensors(const CheckpointReader& reader, bool trainable_only,
                                   ExportLayout& layout) {
  const auto& stored = reader.manifest().weights;
  const bool is_adapter = layout.library == Library::kPeft;
  if (is_adapter && !trainable_only) {
    return MakeInputError(
        reader.path().string(),
        " contains a PEFT model, which transformers cannot load as one model. Export its adapter "
        "with trainable_only. To get one model, load the adapter and call merge_and_unload");
  }
  size_t omitted_count = 0;
  for (ExportLayout::Output& output : layout.outputs) {
    if (trainable_only && !is_adapter) {
      omitted_count += std::exchange(output.tensors, {}).size();
      omitted_count += std::erase_if(output.weights, [&](const auto& entry) {
        return !stored.contains(entry.second) || !stored.at(entry.second).IsTrained();
      });
    }
    for (const auto& [name, source] : output.weights) {
      if (stored.contains(source)) continue;
      return MakeInputError(reader.path().string(), " was saved without the frozen weight ", source,
                            ". Export it with trainable_only");
    }
  }
  return !is_adapter && omitted_count == 0;
}

absl::Status CheckNoModel(const fs::path& directory, const std::string& weights_file) {
  for (const std::string& name : std::initializer_list<std::string>{
           weights_file, weights_file + ".index.json", kConfigFile, kAdapterConfigFile}) {
    if (!fs::exists(directory / name)) continue;
    return absl::AlreadyExistsError(directory.string() + " already contains " + name +
                                    ". Choose another directory, or set overwrite");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status WriteModelFiles(const fs::path& directory, const CallerState& state,
                             Precision precision) {
  for (auto [key, text] : state) {
    if (!key.starts_with(kModelFilePrefix)) continue;
    const std::string name = key.substr(kModelFilePrefix.size());
    if (name.empty() || name.starts_with('.') || name.contains('/') ||
        name.ends_with(".safetensors")) {
      return MakeInputError(absl::Utf8SafeCEscape(key), " is not a valid model file name");
    }
    if (name == kConfigFile) {
      CT_ASSIGN_OR_RETURN(Json::Value config, ParseJsonObject(text));
      // diffusers has no key for the dtype, and warns of unknown keys.
      if (!config.isMember("_diffusers_version")) SetDtype(config, precision);
      text = ToJson(config, /*indent=*/true) + "\n";
    }
    CT_RETURN_IF_ERROR(ReplaceFile(directory / name, text));
  }
  return absl::OkStatus();
}

void Export(const fs::path& checkpoint, const fs::path& directory, const ExportOptions& options) {
  const CheckpointReader reader = OrThrow(CheckpointReader::Open(checkpoint, ""));
  const Blobs state = OrThrow(reader.ReadState(0));
  ExportLayout layout = OrThrow(ReadExportLayout(reader.manifest(), state));
  const bool is_complete_model = OrThrow(SelectTensors(reader, options.trainable_only, layout));
  const std::string weights_file = kWeightsFiles[static_cast<size_t>(layout.library)];
  for (const ExportLayout::Output& output : layout.outputs) {
    if (!options.overwrite) OrThrow(CheckNoModel(directory / output.subdirectory, weights_file));
  }

  CallerState files = reader.BuildSummary(state).state;
  files.erase(std::string(kModelFilePrefix) + kAdapterConfigFile);
  // With config.json, transformers would load the export and initialize the other weights randomly.
  if (!is_complete_model) files.erase(std::string(kModelFilePrefix) + kConfigFile);
  for (const ExportLayout::Output& output : layout.outputs) {
    const fs::path destination = directory / output.subdirectory;
    const OutputWriter writer(reader, output, options.precision);
    OrThrow(CreateDirectories(destination));
    OrThrow(ReplaceFile(destination / weights_file,
                        [&](const fs::path& path) { return writer.Write(path); }));
    if (layout.library == Library::kPeft) {
      OrThrow(ReplaceFile(destination / kAdapterConfigFile, output.adapter_config));
    } else {
      // Loaders would apply these files of a replaced model to the new one.
      OrThrow(RemoveFile(destination / (weights_file + ".index.json")));
      OrThrow(RemoveFile(destination / kAdapterConfigFile));
      if (!is_complete_model) OrThrow(RemoveFile(destination / kConfigFile));
    }
    if (output.subdirectory.empty()) {
      OrThrow(WriteModelFiles(destination, files, writer.GetMainPrecision()));
    }
  }
}

}  // namespace chunktide
