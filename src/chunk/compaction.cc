#include "chunk/compaction.h"

#include <algorithm>
#include <limits>
#include <ranges>

namespace chunktide {
namespace {

// Costs are in bytes copied within the device. A job takes about one transfer to or from the host.
constexpr int64_t kBusyCostFactor = 16;
// The heap cannot split a smaller part off the front of a free block.
constexpr Bytes kMinPrefixSize = MiB(1) + Bytes(512);
// Limits the time of a search, which is on the path of an allocation.
constexpr size_t kMaxEvaluatedRangeCount = 16;

// Adjacent blocks, as a half-open range of indices.
struct Range {
  size_t begin = 0;
  size_t end = 0;
  Bytes size;
  Bytes cost;
};

// The heap as it is after the steps of a partial plan. Blocks that the plan has dealt with are
// fixed.
struct Simulation {
  std::vector<CompactionBlock> blocks;
  CompactionPlan plan;
  Bytes evicted_bytes;
};

Bytes GetCost(const CompactionBlock& block) {
  return block.is_free ? Bytes() : block.size * (block.is_busy ? kBusyCostFactor : 1);
}

// The shortest range of at least `size` that starts at each block, in order of preference. Only
// blocks below `size_limit` are relocated.
std::vector<Range> ListRanges(std::span<const CompactionBlock> blocks, Bytes size,
                              HeapPlacement placement, Bytes size_limit) {
  std::vector<Range> ranges;
  const auto can_extend = [&](const Range& range) {
    if (range.end == blocks.size()) return false;
    const CompactionBlock& next = blocks[range.end];
    return (next.is_free || next.is_deferred_free ||
            (next.can_relocate && next.size < size_limit)) &&
           blocks[range.begin].address + range.size == next.address;
  };
  for (Range range; range.begin < blocks.size();) {
    for (; range.size < size && can_extend(range); ++range.end) {
      range.size += blocks[range.end].size;
      range.cost += GetCost(blocks[range.end]);
    }
    if (range.size >= size) {
      ranges.push_back(range);
      range.size -= blocks[range.begin].size;
      range.cost -= GetCost(blocks[range.begin++]);
    } else {
      const size_t next_begin = std::max(range.end, range.begin + 1);
      range = {next_begin, next_begin};
    }
  }
  if (placement != HeapPlacement::kLowestAddress) std::ranges::reverse(ranges);
  if (placement == HeapPlacement::kLowestCost) std::ranges::stable_sort(ranges, {}, &Range::cost);
  return ranges;
}

// Takes `size` bytes from the end of a free block, or all of it if the rest would be too small.
const std::byte* TakeSuffix(CompactionBlock& block, Bytes size) {
  block.size = block.size - size >= kMinPrefixSize ? block.size - size : Bytes();
  return block.address + block.size;
}

// Takes `size` bytes of `range`, and returns their address. A free block at one end keeps the
// surplus. The range's other blocks become fixed, and are appended to `occupants` unless they are
// free.
const std::byte* TakeRange(std::vector<CompactionBlock>& blocks, Range range, Bytes size,
                           HeapPlacement placement, std::vector<CompactionBlock>& occupants) {
  const Bytes surplus = range.size - size;
  const std::byte* address = blocks[range.begin].address;
  CompactionBlock& first = blocks[range.begin];
  CompactionBlock& last = blocks[range.end - 1];
  if (placement != HeapPlacement::kLowestAddress && first.is_free && first.size > surplus) {
    address = TakeSuffix(first, first.size - surplus);
    ++range.begin;
  } else if (last.is_free) {
    const Bytes taken = std::min(std::max(last.size - surplus, kMinPrefixSize), last.size);
    last.address = last.address + taken;
    last.size -= taken;
    --range.end;
  }
  for (CompactionBlock& block : std::span(blocks).subspan(range.begin, range.end - range.begin)) {
    if (!block.is_free) occupants.push_back(block);
    block = {{block.address, block.size}};
  }
  return address;
}

const std::byte* TakeHighestFreeBytes(std::vector<CompactionBlock>& blocks, Bytes size) {
  for (CompactionBlock& block : std::views::reverse(blocks)) {
    if (block.is_free && block.size >= size) return TakeSuffix(block, size);
  }
  return nullptr;
}

std::optional<Simulation> ClearBestRange(const Simulation& start, Bytes size,
                                         HeapPlacement placement, bool is_nested);

// A nested search clears a destination for a block that fits in no free one. It never evicts.
bool ClearRange(Simulation& simulation, const Range& range, Bytes size, HeapPlacement placement,
                bool is_nested) {
  std::vector<CompactionBlock> occupants;
  const std::byte* address = TakeRange(simulation.blocks, range, size, placement, occupants);
  std::ranges::stable_sort(occupants, std::greater(), &CompactionBlock::size);
  for (const CompactionBlock& block : occupants) {
    if (block.is_deferred_free) {
      simulation.plan.deferred_frees.push_back(block.address);
    } else if (const std::byte* destination = TakeHighestFreeBytes(simulation.blocks, block.size)) {
      simulation.plan.relocations.push_back({block.address, destination});
    } else if (is_nested) {
      return false;
    } else if (std::optional<Simulation> nested = ClearBestRange(
                   simulation, block.size, HeapPlacement::kLowestCost, /*is_nested=*/true)) {
      simulation = *std::move(nested);
      simulation.plan.relocations.push_back({block.address, simulation.plan.address});
    } else {
      if (!block.can_evict) return false;
      simulation.plan.evictions.push_back(block.address);
      simulation.evicted_bytes += block.size;
    }
  }
  simulation.plan.address = address;
  return true;
}

std::optional<Simulation> ClearBestRange(const Simulation& start, Bytes size,
                                         HeapPlacement placement, bool is_nested) {
  const Bytes size_limit = is_nested ? size : Bytes(std::numeric_limits<int64_t>::max());
  const std::vector<Range> ranges = ListRanges(start.blocks, size, placement, size_limit);
  std::optional<Simulation> best;
  std::vector<Range> evaluated;
  for (const Range& range : ranges) {
    // Ranges that mostly overlap fail for the same reason.
    const auto is_similar = [&](const Range& other) {
      return std::abs(start.blocks[other.begin].address - start.blocks[range.begin].address) <
             size.count() / 4;
    };
    if (std::ranges::any_of(evaluated, is_similar)) continue;
    evaluated.push_back(range);
    Simulation simulation = start;
    if (ClearRange(simulation, range, size, placement, is_nested) &&
        (!best || simulation.evicted_bytes < best->evicted_bytes)) {
      best = std::move(simulation);
      if (best->evicted_bytes == start.evicted_bytes) break;
    }
    if (evaluated.size() == (is_nested ? 2 : kMaxEvaluatedRangeCount)) break;
  }
  return best;
}

}  // namespace

std::optional<CompactionPlan> PlanCompaction(std::span<const CompactionBlock> blocks, Bytes size,
                                             HeapPlacement placement) {
  Simulation start;
  Bytes free_bytes;
  for (const CompactionBlock& block : blocks) {
    if (block.is_free || block.is_deferred_free) free_bytes += block.size;
    CompactionBlock* last = start.blocks.empty() ? nullptr : &start.blocks.back();
    if (block.is_free && last && last->is_free && last->address + last->size == block.address) {
      last->size += block.size;
    } else {
      start.blocks.push_back(block);
    }
  }
  if (free_bytes < size) return std::nullopt;
  return ClearBestRange(start, size, placement, /*is_nested=*/false)
      .transform([](Simulation&& simulation) { return std::move(simulation.plan); });
}

}  // namespace chunktide
