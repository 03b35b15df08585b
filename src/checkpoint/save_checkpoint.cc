#include <cstring>
#include <format>

#include "checkpoint/checkpoint_io.h"
#include "checkpoint/checkpoint_transaction.h"
#include "kernel/cpu.h"

namespace chunktide {
namespace {

namespace fs = std::filesystem;

// Even at stage 0 each rank writes only one shard, so that all ranks write in parallel.
TensorSource MakeShardSource(Runtime& runtime, TensorId tensor, const NamedWeight& weight,
                             Part part, Precision dtype) {
  const RankInfo& rank_info = runtime.sharding().rank_info();
  const TensorSlice shard = runtime.sharding().GetShard(tensor, rank_info.rank);
  const Manifest::Weight& entry = weight.manifest_entry;
  std::vector<int64_t> shape = entry.shape;
  for (size_t i = 0; i < entry.dimension_order.size(); ++i) {
    shape[i] = entry.shape[entry.dimension_order[i]];
  }
  if (rank_info.world_size > 1) shape = {shard.element_count};
  return {{weight.name, ToDtype(dtype), shape},
          [=, &state = runtime.state()](ElementRange range, void* destination) {
            const TensorSlice slice{tensor, shard.begin + range.begin, range.count()};
            if (dtype == Precision::kFp32) {
              return state.ReadLocalShard(slice, part, static_cast<float*>(destination));
            }
            std::vector<float> values(range.count());
            CT_RETURN_IF_ERROR(state.ReadLocalShard(slice, part, values.data()));
            FromFloat(dtype, values.data(), range.count(), destination);
            return absl::OkStatus();
          }};
}

// Every rank must write the same tensors: those whose moments exist on any rank.
absl::StatusOr<std::vector<bool>> FindTensorsWithMoments(Runtime& runtime) {
  std::string local_flags;
  for (const TensorId id : runtime.sharding().tensor_ids()) {
    const TrainingState& state = runtime.state();
    const bool exists = state.HasState(Part::kMoment1, id) || state.HasState(Part::kMoment2, id);
    local_flags += exists ? 'y' : 'n';
  }
  CT_ASSIGN_OR_RETURN(const auto flags_by_rank, runtime.rank_group().AllGatherStrings(local_flags));
  std::vector<bool> has_moments(local_flags.size());
  for (const std::string& flags : flags_by_rank) {
    for (size_t i = 0; i < std::min(has_moments.size(), flags.size()); ++i) {
      if (flags[i] == 'y') has_moments[i] = true;
    }
  }
  return has_moments;
}

std::vector<TensorSource> MakeSources(Runtime& runtime, Section section,
                                      const NamedWeights& weights,
                                      const std::vector<bool>& has_moments, const Blobs& state) {
  std::vector<TensorSource> sources;
  if (section == Section::kState) {
    for (const auto& [name, blob] : state) {
      sources.push_back({blob.info, [&blob](ElementRange range, void* destination) {
                           const int64_t width = blob.info.GetElementSize().count();
                           std::memcpy(destination, &blob.bytes[range.begin * width],
                                       range.count() * width);
                           return absl::OkStatus();
                         }});
    }
    return sources;
  }
  if (section == Section::kMoment2 && GetStateDtypes(runtime.config()).moment_count < 2) return {};
  for (const auto& [tensor, weight] : weights) {
    if (section != Section::kWeights && !has_moments[tensor.index()]) continue;
    const bool lacks_master =
        section == Section::kWeights && !runtime.state().HasState(Part::kMaster, tensor);
    sources.push_back(
        MakeShardSource(runtime, tensor, weight, GetSectionPart(section),
                        lacks_master ? runtime.config().precision : Precision::kFp32));
  }
  return sources;
}

// Returns a manifest with only this rank's files, under the names of rank 0's.
absl::StatusOr<Manifest> WriteFiles(Runtime& runtime, const NamedWeights& weights,
                                    const Blobs& state, const fs::path& directory) {
  CT_ASSIGN_OR_RETURN(const std::vector<bool> has_moments, FindTensorsWithMoments(runtime));
  const int rank = runtime.sharding().rank_info().rank;
  Manifest local_manifest;
  for (const Section section : kSections) {
    CT_ASSIGN_OR_RETURN(
        local_manifest.files[GetSectionFileName(section, 0)],
        WriteChecksummedFile(directory / GetSectionFileName(section, rank),
                             MakeSources(runtime, section, weights, has_moments, state)));
  }
  return local_manifest;
}

// `transaction` is null except on rank 0.
absl::Status CommitFiles(Runtime& runtime, Manifest manifest, const Manifest& local_manifest,
                         CheckpointTransaction* transaction, int keep_count) {
  CT_ASSIGN_OR_RETURN(const std::vector<std::string> serialized_by_rank,
                      runtime.rank_group().AllGatherStrings(local_manifest.Serialize()));
  if (transaction == nullptr) return absl::OkStatus();
  for (int rank = 0; rank < manifest.world_size; ++rank) {
    CT_ASSIGN_OR_RETURN(Manifest peer_manifest, Manifest::Parse(serialized_by_rank[rank]));
    for (const Section section : kSections) {
      const std::string name = GetSectionFileName(section, rank);
      manifest.files[name] = peer_manifest.files[GetSectionFileName(section, 0)];
      // On a file system that the ranks do not share, the checkpoint would be incomplete.
      CT_RETURN_IF_ERROR(File::Open(transaction->path() / name).status());
    }
  }
  return transaction->Commit(std::move(manifest), keep_count);
}

}  // namespace

absl::Status AllReduceStatus(Runtime& runtime, const absl::Status& local_status) {
  // An error is sent as its kind, followed by its message.
  const char kind = std::to_underlying(GetErrorKind(local_status));
  const std::string error = local_status.ok() ? "" : kind + std::string(local_status.message());
  CT_ASSIGN_OR_RETURN(const auto errors, runtime.rank_group().AllGatherStrings(error));
  for (size_t rank = 0; rank < errors.size(); ++rank) {
    if (errors[rank].empty()) continue;
    const std::string suffix = rank == 0 ? "" : std::format(" (on rank {})", rank);
    return MakeError(static_cast<ErrorKind>(errors[rank][0]), errors[rank].substr(1) + suffix);
  }
  return absl::OkStatus();
}

absl::StatusOr<fs::path> SaveCheckpoint(Runtime& runtime, const NamedWeights& weights,
                                        std::vector<std::optional<Hyperparameters>> groups,
                                        const Blobs& state, const fs::path& directory,
                                        const SaveOptions& options) {
  CT_RETURN_IF_ERROR(runtime.CheckIdle("Engine::Save", /*between_steps=*/true));
  if (options.keep < 0) {
    return MakeInputError("keep is ", options.keep, ", but a checkpoint count cannot be negative");
  }
  const RankInfo& rank_info = runtime.sharding().rank_info();
  Manifest manifest{.world_size = rank_info.world_size,
                    .precision = runtime.config().precision,
                    .rule = runtime.config().rule,
                    .progress = runtime.state().GetProgress(),
                    .groups = std::move(groups)};
  for (const auto& [tensor, weight] : weights) {
    const auto [entry, inserted] = manifest.weights.emplace(weight.name, weight.manifest_entry);
    entry->second.update_count = runtime.state().GetUpdateCount(tensor);
    if (inserted && weight.name != "__metadata__") continue;
    return MakeInputError("cannot save the weight ", weight.name,
                          ": its name is reserved or repeated");
  }
  const std::string name =
      options.name.empty() ? std::format("step-{}", manifest.progress.steps) : options.name;

  absl::StatusOr<std::unique_ptr<CheckpointTransaction>> transaction = nullptr;
  if (rank_info.rank == 0) transaction = CheckpointTransaction::Begin(directory, name);
  CT_RETURN_IF_ERROR(AllReduceStatus(runtime, transaction.status()));
  const std::string local_name = *transaction ? (*transaction)->path().filename().string() : "";
  CT_ASSIGN_OR_RETURN(const auto temporary_names,
                      runtime.rank_group().AllGatherStrings(local_name));
  CT_RETURN_IF_ERROR(AllReduceStatus(runtime, runtime.Synchronize()));
  const auto local_manifest = WriteFiles(runtime, weights, state, directory / temporary_names[0]);
  CT_RETURN_IF_ERROR(AllReduceStatus(runtime, local_manifest.status()));
  CT_RETURN_IF_ERROR(
      AllReduceStatus(runtime, CommitFiles(runtime, std::move(manifest), *local_manifest,
                                           transaction->get(), options.keep)));
  return directory / name;
}

}  // namespace chunktide
