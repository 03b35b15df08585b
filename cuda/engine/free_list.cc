#include "cuda/engine/free_list.h"

#include <algorithm>

#include "cuda/engine/allocator_statistics.h"

namespace chunktide {

std::vector<HeapBlock> FreeList::Refresh() {
  std::erase_if(blocks_, [](const auto& entry) { return !entry.second.is_hidden; });
  std::vector<caching::SegmentInfo> segments = GetSegments(stream_.device_index());
  std::ranges::sort(segments, {}, &caching::SegmentInfo::address);
  std::vector<HeapBlock> heap_blocks;
  for (const caching::SegmentInfo& segment : segments) {
    if (!segment.is_large || !IsDefaultSegment(segment, stream_)) continue;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const auto* address = reinterpret_cast<const std::byte*>(segment.address);
    for (const caching::BlockInfo& block : segment.blocks) {
      if (!block.active) blocks_[address] = {ToBytes(block.size), false, segment.is_expandable};
      if (segment.is_expandable) {
        heap_blocks.push_back({address, ToBytes(block.size), blocks_.contains(address)});
      }
      address += block.size;
    }
  }
  return heap_blocks;
}

void FreeList::AddHidden(const std::byte* address, Bytes size) {
  // Erases the stale visible entries that overlap the new block.
  auto first = blocks_.lower_bound(address);
  if (first != blocks_.begin() &&
      std::prev(first)->first + std::prev(first)->second.size > address) {
    --first;
  }
  blocks_.erase(first, blocks_.lower_bound(address + size));
  SetHidden(blocks_.emplace(address, Block{size}).first, true);
}

std::byte* FreeList::TakeHidden(Bytes size) {
  const auto match = hidden_by_size_.upper_bound({size + Bytes(1), nullptr});
  if (match == hidden_by_size_.end() || match->first != size) return nullptr;
  const std::byte* address = match->second;
  SetHidden(blocks_.find(address), false);
  blocks_.erase(address);
  return const_cast<std::byte*>(address);
}

std::byte* FreeList::TakeAt(const std::byte* address, Bytes size) {
  // The native allocator merges the blocks that overlap the range with their visible neighbors.
  const auto get_end = [](Blocks::iterator block) { return block->first + block->second.size; };
  auto first = blocks_.upper_bound(address);
  if (first == blocks_.begin()) return nullptr;
  auto last = --first;
  // The allocator splits a block at its front, and only for a large request.
  const auto can_split_at_address = [&] {
    return first->first == address || IsLargeBlock(Bytes(address - first->first));
  };
  while (first != blocks_.begin() && get_end(std::prev(first)) == first->first &&
         (!std::prev(first)->second.is_hidden || !can_split_at_address())) {
    --first;
  }
  for (auto next = std::next(last); next != blocks_.end() && next->first == get_end(last) &&
                                    (next->first < address + size || !next->second.is_hidden);) {
    last = next++;
  }
  const std::byte* const begin = first->first;
  const std::byte* const end = get_end(last);
  if (end < address + size) return nullptr;

  const bool was_prefix_hidden = first->second.is_hidden;
  const bool was_suffix_hidden = std::prev(blocks_.lower_bound(address + size))->second.is_hidden;
  for (auto block = first; block != blocks_.end() && block->first < end;) {
    Reveal(block);
    block = blocks_.erase(block);
  }
  if (!IsLargeBlock(Bytes(address - begin))) address = begin;
  const auto prefix =
      begin < address ? blocks_.emplace(begin, Block{Bytes(address - begin)}).first : blocks_.end();
  if (prefix != blocks_.end()) Hide(prefix);
  std::byte* const data = AllocateExactly(address, size);
  if (address + size < end) {
    const auto suffix = blocks_.emplace(address + size, Block{Bytes(end - address) - size}).first;
    if (was_suffix_hidden && data != nullptr) Hide(suffix);
  }
  if (prefix != blocks_.end() && !was_prefix_hidden) Reveal(prefix);
  return data;
}

void FreeList::Reveal(const std::byte* address, Bytes size) {
  const std::byte* const end = address + size;
  for (auto block = blocks_.find(address);
       block != blocks_.end() && block->first == address && address < end; ++block) {
    Reveal(block);
    address = address + block->second.size;
  }
}

void FreeList::RevealAll() {
  for (auto block = blocks_.begin(); block != blocks_.end(); ++block) Reveal(block);
}

void FreeList::HideAll(bool include_expandable) {
  Refresh();
  for (auto block = blocks_.begin(); block != blocks_.end(); ++block) {
    if (include_expandable || !block->second.is_expandable) Hide(block);
  }
}

// `address` must start a visible block. The allocator is best-fit, so this temporarily allocates
// every better fit until it returns `address`.
std::byte* FreeList::AllocateExactly(const std::byte* address, Bytes size) const {
  std::vector<const std::byte*> better_fits;
  std::byte* data = nullptr;
  while (AllocateFromCache([&] { data = AllocateInternal(size, stream_); }) && data != address) {
    better_fits.push_back(std::exchange(data, nullptr));
  }
  std::ranges::for_each(better_fits, FreeInternal);
  return data;
}

void FreeList::Hide(Blocks::iterator block) {
  const Bytes size = block->second.size;
  if (!block->second.is_hidden && IsLargeBlock(size) &&
      AllocateExactly(block->first, size) != nullptr) {
    SetHidden(block, true);
  }
}

void FreeList::Reveal(Blocks::iterator block) {
  if (!block->second.is_hidden) return;
  SetHidden(block, false);
  FreeInternal(block->first);
}

void FreeList::SetHidden(Blocks::iterator block, bool is_hidden) {
  const Bytes size = block->second.size;
  block->second.is_hidden = is_hidden;
  if (is_hidden) {
    hidden_by_size_.emplace(size, block->first);
  } else {
    hidden_by_size_.erase({size, block->first});
  }
  AllocatorStatistics::GetInstance(stream_.device_index()).RecordHidden(is_hidden ? size : -size);
}

}  // namespace chunktide
