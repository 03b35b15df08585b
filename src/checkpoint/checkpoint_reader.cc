#include "checkpoint/checkpoint_reader.h"

#include <algorithm>
#include <cstring>
#include <ranges>

#include "absl/strings/escaping.h"
#include "base/throw.h"
#include "checkpoint/directory.h"
#include "checkpoint/latest.h"
#include "kernel/cpu.h"

namespace chunktide {
namespace {

// Returns a sink for `range` of the unsharded tensor, in a shard that starts at `shard_begin`.
TensorSink MakeShardSink(const CheckpointReader::Request& request, ElementRange range,
                         int64_t shard_begin, Precision dtype) {
  TensorSink sink{request.name, {range.begin - shard_begin, range.end - shard_begin}};
  if (!request.consume) return sink;
  sink.consume = [&request, shard_begin, dtype](ElementRange local, const void* source) {
    const ElementRange global{shard_begin + local.begin, shard_begin + local.end};
    if (dtype == Precision::kFp32) {
      return request.consume(global, static_cast<const float*>(source));
    }
    std::vector<float> values(local.count());
    ToFloat(dtype, source, local.count(), values.data());
    return request.consume(global, values.data());
  };
  return sink;
}

}  // namespace

absl::StatusOr<CheckpointReader> CheckpointReader::Open(const std::filesystem::path& directory,
                                                        const std::string& name) {
  CheckpointReader reader;
  CT_ASSIGN_OR_RETURN(reader.path_, FindCheckpoint(directory, name));
  if (name.empty() && reader.path_ != directory) {
    CT_ASSIGN_OR_RETURN(const std::optional<std::string> latest, FindLatestName(directory));
    if (!latest) {
      return absl::NotFoundError("every checkpoint in " + directory.string() +
                                 " was saved with save_latest = false. Pass a checkpoint's name");
    }
    CT_ASSIGN_OR_RETURN(reader.path_, FindCheckpoint(directory, *latest));
  }
  CT_ASSIGN_OR_RETURN(reader.manifest_, ReadManifest(reader.path_));
  for (const Section section : kSections) {
    for (int rank = 0; rank < reader.manifest_.world_size; ++rank) {
      const std::string file_name = GetSectionFileName(section, rank);
      const FileDigest& digest = reader.manifest_.files[file_name];
      CT_ASSIGN_OR_RETURN(auto file, ChecksummedFile::Open(reader.path_ / file_name, digest));
      reader.files_[section].push_back(std::move(file));
    }
    if (section != Section::kState) CT_RETURN_IF_ERROR(reader.CheckShards(section));
  }
  return reader;
}

absl::Status CheckpointReader::CheckShards(Section section) const {
  for (const auto& [name, weight] : manifest_.weights) {
    if (section != Section::kWeights && !HasTensor(section, name)) continue;
    int64_t element_count = 0;
    for (const ChecksummedFile& file : files_.at(section)) {
      const TensorInfo* shard = file.tensors().FindTensor(name);
      if (shard != nullptr && ParseDtype(shard->dtype)) element_count += shard->GetElementCount();
    }
    if (element_count == weight.GetElementCount()) continue;
    return MakeCorruptError(path_ / GetSectionFileName(section, 0), "the shards of ",
                            absl::Utf8SafeCEscape(name), " have ", element_count,
                            " floating-point elements, expected ", weight.GetElementCount());
  }
  return absl::OkStatus();
}

bool CheckpointReader::HasTensor(Section section, const std::string& name) const {
  return std::ranges::any_of(files_.at(section), [&](const ChecksummedFile& file) {
    return file.tensors().FindTensor(name) != nullptr;
  });
}

absl::Status CheckpointReader::Read(Section section, const std::vector<Request>& requests) const {
  std::vector<int64_t> shard_ends(requests.size());
  for (const ChecksummedFile& file : files_.at(section)) {
    std::vector<TensorSink> sinks;
    for (auto [request, end] : std::views::zip(requests, shard_ends)) {
      const TensorInfo* shard = file.tensors().FindTensor(request.name);
      const auto dtype = shard != nullptr ? ParseDtype(shard->dtype) : std::nullopt;
      if (!dtype) continue;
      const int64_t begin = std::exchange(end, end + shard->GetElementCount());
      const ElementRange range{std::max(request.range.begin, begin),
                               std::min(request.range.end, end)};
      if (range.count() > 0) sinks.push_back(MakeShardSink(request, range, begin, *dtype));
    }
    CT_RETURN_IF_ERROR(file.Read(sinks));
  }
  return absl::OkStatus();
}

absl::StatusOr<Blobs> CheckpointReader::ReadState(int rank, std::string_view prefix) const {
  Blobs blobs;
  for (const int source_rank : {rank, 0}) {
    if (source_rank >= manifest_.world_size) continue;
    const ChecksummedFile& file = files_.at(Section::kState)[source_rank];
    std::vector<TensorSink> sinks;
    for (const std::string& name : file.tensors().GetNames()) {
      if (source_rank != rank && name.starts_with(kRandomPrefix)) continue;
      if (!name.starts_with(prefix) || blobs.contains(name)) continue;
      const TensorInfo& info = *file.tensors().FindTensor(name);
      Blob& blob = blobs[name] = {info, std::string(info.GetByteSize().size(), '\0')};
      const auto copy = [&blob](ElementRange range, const void* source) {
        const int64_t element_size = blob.info.GetElementSize().count();
        std::memcpy(&blob.bytes[range.begin * element_size], source, range.count() * element_size);
        return absl::OkStatus();
      };
      sinks.push_back({name, {0, info.GetElementCount()}, copy});
    }
    CT_RETURN_IF_ERROR(file.Read(sinks));
  }
  return blobs;
}

Checkpoint CheckpointReader::BuildSummary(const Blobs& state) const {
  Checkpoint checkpoint{.path = path_, .progress = manifest_.progress, .groups = manifest_.groups};
  for (const auto& [name, blob] : state) {
    if (name.starts_with(kCallerPrefix)) {
      checkpoint.state[name.substr(kCallerPrefix.size())] = blob.bytes;
    }
  }
  return checkpoint;
}

Checkpoint ReadCheckpoint(const std::filesystem::path& directory, const std::string& name) {
  const CheckpointReader reader = OrThrow(CheckpointReader::Open(directory, name));
  return reader.BuildSummary(OrThrow(reader.ReadState(0, kCallerPrefix)));
}

}  // namespace chunktide
