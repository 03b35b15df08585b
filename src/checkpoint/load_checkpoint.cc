#include <format>

#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "base/checksum.h"
#include "checkpoint/checkpoint_io.h"

namespace chunktide {
namespace {

std::vector<int64_t> ParseShape(const Blob& blob) {
  std::vector<int64_t> shape(blob.bytes.size() / sizeof(int64_t));
  blob.bytes.copy(reinterpret_cast<char*>(shape.data()), shape.size() * sizeof(int64_t));
  return shape;
}

class CheckpointLoader {
 public:
  CheckpointLoader(Runtime& runtime, const NamedWeights& weights, const CheckpointReader& reader,
                   const LoadOptions& options)
      : runtime_(runtime), weights_(weights), reader_(reader), options_(options) {
    for (const Section section : {Section::kWeights, Section::kMoment1, Section::kMoment2}) {
      if (options.weights_only && section != Section::kWeights) break;
      const bool initialized = runtime.state().HasState(GetSectionPart(section));
      (initialized ? initialized_sections_ : empty_sections_).push_back(section);
    }
  }

  absl::Status CheckModel(const std::vector<TensorInfo>& buffers, const Blobs& state) const {
    const Optimizer& stored_optimizer = GetOptimizer(reader_.manifest().rule);
    const Optimizer& optimizer = GetOptimizer(runtime_.config().rule);
    if (!options_.weights_only && stored_optimizer.state_names != optimizer.state_names) {
      return MakeInputError(reader_.path().string(), " has the state of the optimizer ",
                            stored_optimizer.name, ", which ", optimizer.name,
                            " cannot resume. Load only its weights");
    }
    std::map<std::string, Manifest::Weight> stored = reader_.manifest().weights;
    for (const auto& [name, blob] : state) {
      if (name.starts_with(kBufferPrefix)) stored[name] = {.shape = blob.info.shape};
    }
    std::vector<NamedWeight> model_tensors;
    for (const auto& [tensor, weight] : weights_) {
      model_tensors.push_back(weight);
      const auto excluded = state.find(std::string(kExcludedPrefix) + weight.name);
      if (excluded == state.end()) continue;
      stored[weight.name] = {.shape = ParseShape(excluded->second),
                             .dimension_order = weight.manifest_entry.dimension_order};
    }
    for (const TensorInfo& buffer : buffers) {
      model_tensors.push_back({buffer.name, {.shape = buffer.shape}});
    }

    for (const auto& [name, expected] : model_tensors) {
      const auto entry = stored.extract(name);
      if (entry.empty() && !options_.strict) continue;
      if (entry.empty()) return MakeMismatchError("it lacks " + name);
      if (entry.mapped().shape != expected.shape) {
        return MakeMismatchError(std::format("its {} has the shape [{}], and this model's has [{}]",
                                             name, absl::StrJoin(entry.mapped().shape, ", "),
                                             absl::StrJoin(expected.shape, ", ")));
      }
      if (entry.mapped().dimension_order != expected.dimension_order) {
        return MakeMismatchError("its " + name + " has another memory format");
      }
    }
    if (stored.empty() || !options_.strict) return absl::OkStatus();
    return MakeMismatchError(std::format("it has {}, which this model lacks",
                                         absl::Utf8SafeCEscape(stored.begin()->first)));
  }

  // Reads every required byte. State that is still all zeros is loaded immediately, since RollBack
  // can undo that. So resuming reads most bytes only once.
  absl::Status VerifySections() const {
    for (const Section section : initialized_sections_) {
      CT_RETURN_IF_ERROR(ReadSection(section, /*load=*/false));
    }
    for (const Section section : empty_sections_) {
      CT_RETURN_IF_ERROR(ReadSection(section, /*load=*/true));
    }
    return absl::OkStatus();
  }

  void RollBack() const {
    for (const Section section : empty_sections_) {
      runtime_.state().ClearState(GetSectionPart(section));
    }
  }

  absl::Status LoadRemainingSections() const {
    for (const Section section : initialized_sections_) {
      if (section != Section::kWeights) runtime_.state().ClearState(GetSectionPart(section));
      const absl::Status status = ReadSection(section, /*load=*/true);
      if (status.ok()) continue;
      return absl::InternalError("only part of the checkpoint was loaded: " +
                                 std::string(status.message()));
    }
    if (options_.weights_only) return absl::OkStatus();
    const auto& stored = reader_.manifest().weights;
    for (const auto& [id, weight] : weights_) {
      const auto entry = stored.find(weight.name);
      runtime_.state().SetUpdateCount(id, entry == stored.end() ? 0 : entry->second.update_count);
    }
    return absl::OkStatus();
  }

 private:
  absl::Status MakeMismatchError(const std::string& difference) const {
    return MakeInputError(reader_.path().string(), " is another model's checkpoint: ", difference);
  }

  absl::Status ReadSection(Section section, bool load) const {
    std::vector<CheckpointReader::Request> requests;
    for (const auto& [tensor, weight] : weights_) {
      const TensorSlice shard = runtime_.sharding().GetLocalShard(tensor);
      requests.push_back({weight.name, {shard.begin, shard.begin + shard.element_count}});
      if (!load) continue;
      requests.back().consume = [=, this](ElementRange range, const float* values) {
        return runtime_.state().WriteLocalShard({tensor, range.begin, range.count()},
                                                GetSectionPart(section), values);
      };
    }
    return reader_.Read(section, requests);
  }

  Runtime& runtime_;
  const NamedWeights& weights_;
  const CheckpointReader& reader_;
  const LoadOptions& options_;
  std::vector<Section> empty_sections_;  // Whose state in the runtime is still all zeros.
  std::vector<Section> initialized_sections_;
};

}  // namespace

absl::StatusOr<LoadedCheckpoint> LoadCheckpoint(Runtime& runtime, const NamedWeights& weights,
                                                const std::vector<TensorInfo>& buffers,
                                                const std::filesystem::path& directory,
                                                const LoadOptions& options) {
  CT_RETURN_IF_ERROR(runtime.CheckIdle("Engine::Load", /*between_steps=*/false));
  const absl::StatusOr<CheckpointReader> reader = CheckpointReader::Open(directory, options.name);
  CT_RETURN_IF_ERROR(AllReduceStatus(runtime, reader.status()));
  const std::string checksum = std::to_string(ComputeCrc32c(reader->manifest().Serialize()));
  CT_ASSIGN_OR_RETURN(const auto checksums, runtime.rank_group().AllGatherStrings(checksum));
  if (std::ranges::count(checksums, checksum) != std::ssize(checksums)) {
    return MakeInputError("the ranks found different checkpoints in ", directory.string());
  }
  CT_RETURN_IF_ERROR(AllReduceStatus(runtime, runtime.Synchronize()));

  const CheckpointLoader loader(runtime, weights, *reader, options);
  absl::StatusOr<Blobs> state = reader->ReadState(runtime.sharding().rank_info().rank);
  CT_RETURN_IF_ERROR(
      AllReduceStatus(runtime, state.ok() ? loader.CheckModel(buffers, *state) : state.status()));
  if (absl::Status status = AllReduceStatus(runtime, loader.VerifySections()); !status.ok()) {
    loader.RollBack();
    return status;
  }
  CT_RETURN_IF_ERROR(AllReduceStatus(runtime, loader.LoadRemainingSections()));
  CT_RETURN_IF_ERROR(runtime.state().AllGatherWeights());
  return LoadedCheckpoint{reader->BuildSummary(*state), reader->manifest(), *std::move(state)};
}

}  // namespace chunktide
