#include "checkpoint/checksummed_file.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <ranges>
#include <span>

#include "base/checksum.h"
#include "base/thread_pool.h"

namespace chunktide {
namespace {

// A range of elements that is stored at `offset` in the file.
struct Span {
  Bytes offset;
  Bytes element_size;
  ElementRange range;
  std::function<absl::Status(ElementRange, void*)> visit;  // May be empty.
};

constexpr Bytes kBlockSize = FileDigest::kBlockSize;
// Two threads wait for I/O while two compute.
constexpr int64_t kThreadCount = 4;

// Calls each span with its part of the block at `block_offset`, whose data is in `buffer`.
absl::Status VisitSpans(std::span<const Span* const> spans, Bytes block_offset, std::byte* buffer) {
  for (const Span* span : spans) {
    if (!span->visit) continue;
    const Bytes begin = std::max(block_offset - span->offset, Bytes());
    const Bytes end = block_offset + kBlockSize - span->offset;
    const ElementRange range{
        span->range.begin + begin / span->element_size,
        std::min(span->range.end, span->range.begin + end / span->element_size)};
    CT_RETURN_IF_ERROR(span->visit(range, buffer + (span->offset + begin - block_offset)));
  }
  return absl::OkStatus();
}

// Calls `visit_block(offset, size, buffer, overlapping_spans)` in parallel for each block that
// overlaps a span. Stops after the first error.
absl::Status ForEachBlock(const std::vector<Span>& spans, Bytes file_size, auto visit_block) {
  std::map<Bytes, std::vector<const Span*>> spans_by_block;
  for (const Span& span : spans) {
    const Bytes end = span.offset + span.element_size * span.range.count();
    for (Bytes offset = span.offset; offset < end;
         offset = RoundUp(offset + Bytes(1), kBlockSize)) {
      spans_by_block[kBlockSize * (offset / kBlockSize)].push_back(&span);
    }
  }
  const auto blocks = std::ranges::to<std::vector>(spans_by_block);
  std::atomic<size_t> next_index = 0;
  std::vector<absl::Status> statuses(std::clamp<int64_t>(std::ssize(blocks), 1, kThreadCount));
  const auto run_thread = [&](int64_t thread, int64_t /*end*/) {
    // With huge pages, a block is one disk request instead of a list of 1,024 pages.
    const std::unique_ptr<std::byte, void (*)(void*)> buffer(
        static_cast<std::byte*>(std::aligned_alloc(MiB(2).size(), kBlockSize.size())), std::free);
    CT_CHECK(buffer != nullptr);
    if (file_size >= kBlockSize) madvise(buffer.get(), kBlockSize.size(), MADV_HUGEPAGE);
    for (size_t i = next_index++; i < blocks.size(); i = next_index++) {
      const auto& [offset, block_spans] = blocks[i];
      const Bytes size = std::min(kBlockSize, file_size - offset);
      statuses[thread].Update(visit_block(offset, size, buffer.get(), block_spans));
      if (!statuses[thread].ok()) next_index = blocks.size();
    }
  };
  ThreadPool(static_cast<int>(statuses.size())).ParallelFor(std::ssize(statuses), 1, run_thread);
  for (const absl::Status& status : statuses) CT_RETURN_IF_ERROR(status);
  return absl::OkStatus();
}

absl::Status ReadSpans(const std::filesystem::path& path, const FileDigest& digest,
                       const std::vector<Span>& spans) {
  CT_ASSIGN_OR_RETURN(const File file, File::Open(path));
  if (file.size() != digest.size) {
    return MakeCorruptError(path, "the file has ", file.size().count(), " bytes, expected ",
                            digest.size.count());
  }
  file.BypassCache();
  const auto read_block = [&](Bytes offset, Bytes size, std::byte* buffer, auto& block_spans) {
    CT_RETURN_IF_ERROR(
        file.Read(offset, size, buffer, RoundUp(size, File::kDirectAlignment) - size));
    if (ComputeCrc32c(buffer, size) == digest.checksums.at(offset / kBlockSize)) {
      return VisitSpans(block_spans, offset, buffer);
    }
    return MakeCorruptError(path, "checksum mismatch in the block at offset ", offset.count());
  };
  return ForEachBlock(spans, digest.size, read_block);
}

}  // namespace

absl::Status ToCorruptError(const absl::Status& status) {
  if (!absl::IsInvalidArgument(status) && !absl::IsNotFound(status)) return status;
  return MakeError(ErrorKind::kCorrupt,
                   absl::StrCat("the checkpoint is corrupt: ", status.message()));
}

absl::StatusOr<FileDigest> WriteChecksummedFile(const std::filesystem::path& path,
                                                const std::vector<TensorSource>& tensors) {
  const auto infos =
      std::ranges::to<std::vector>(tensors | std::views::transform(&TensorSource::info));
  const SafetensorsLayout layout(infos);
  const auto read_header = [&](ElementRange range, void* destination) {
    std::memcpy(destination, &layout.header[range.begin], range.count());
    return absl::OkStatus();
  };
  std::vector<Span> spans = {{Bytes(), Bytes(1), {0, std::ssize(layout.header)}, read_header}};
  for (const auto& [tensor, offset] : std::views::zip(tensors, layout.offsets)) {
    spans.push_back(
        {offset, tensor.info.GetElementSize(), {0, tensor.info.GetElementCount()}, tensor.read});
  }

  CT_ASSIGN_OR_RETURN(File file, File::Open(path, File::kCreateNew));
  file.BypassCache();
  // Preallocate, because the kernel serializes writes that extend a file.
  file.Reserve(RoundUp(layout.size, File::kDirectAlignment));
  FileDigest digest{layout.size,
                    std::vector<uint32_t>(CeilDiv(layout.size.count(), kBlockSize.count()))};
  const auto write_block = [&](Bytes offset, Bytes size, std::byte* buffer, auto& block_spans) {
    CT_RETURN_IF_ERROR(VisitSpans(block_spans, offset, buffer));
    digest.checksums[offset / kBlockSize] = ComputeCrc32c(buffer, size);
    const Bytes padded_size = RoundUp(size, File::kDirectAlignment);
    std::memset(buffer + size, 0, (padded_size - size).size());
    return file.Write(offset, buffer, padded_size);
  };
  CT_RETURN_IF_ERROR(ForEachBlock(spans, layout.size, write_block));
  CT_RETURN_IF_ERROR(file.Resize(layout.size));
  CT_RETURN_IF_ERROR(file.Sync());
  return digest;
}

absl::StatusOr<ChecksummedFile> ChecksummedFile::Open(const std::filesystem::path& path,
                                                      FileDigest digest) {
  ChecksummedFile file;
  file.path_ = path;
  file.digest_ = std::move(digest);
  CT_RETURN_IF_ERROR(ToCorruptError(file.tensors_.AddFile(path)));
  Bytes header_size = file.digest_.size;
  for (const std::string& name : file.tensors_.GetNames()) {
    const Bytes offset = file.tensors_.GetOffset(name);
    if (offset != RoundUp(offset, file.tensors_.FindTensor(name)->GetElementSize())) {
      return MakeCorruptError(path, "the header has the misaligned offset ", offset.count());
    }
    header_size = std::min(header_size, offset);
  }
  CT_RETURN_IF_ERROR(
      ReadSpans(path, file.digest_, {{Bytes(), Bytes(1), {0, header_size.count()}}}));
  return file;
}

absl::Status ChecksummedFile::Read(const std::vector<TensorSink>& sinks) const {
  std::vector<Span> spans;
  for (const TensorSink& sink : sinks) {
    const Bytes element_size = tensors_.FindTensor(sink.name)->GetElementSize();
    const Bytes offset = tensors_.GetOffset(sink.name) + element_size * sink.range.begin;
    spans.push_back({offset, element_size, sink.range, sink.consume});
  }
  return ReadSpans(path_, digest_, spans);
}

}  // namespace chunktide
