#pragma once

#include <span>
#include <vector>

#include "plan/liveness_analysis.h"

namespace chunktide {

// The unassigned device memory at each trace event. A segment tree: each operation takes
// O(log event_count) time.
class FreeMemoryTree {
 public:
  // Event t starts with `capacity - required_bytes[t]`, clamped to 0: its activation peak may come
  // after its items are released, so even a micro-batch that ran can require more than `capacity`.
  FreeMemoryTree(Bytes capacity, std::span<const Bytes> required_bytes);

  void Add(EventInterval interval, Bytes amount);
  Bytes GetMin(EventInterval interval) const;
  // Returns the lowest `start` such that each event in [start, end) has at least `amount` free.
  int FindEarliestStart(Bytes amount, int end) const { return FindStart(root_, end, amount); }

 private:
  struct Node {
    Bytes min;  // Over the node's events. Includes `added`, but not the ancestors' `added`.
    Bytes added;
  };
  struct Subtree {
    size_t node;
    int begin;
    int end;
    Subtree GetLeft() const { return {2 * node, begin, (begin + end) / 2}; }
    Subtree GetRight() const { return {2 * node + 1, (begin + end) / 2, end}; }
  };

  Bytes Build(Subtree tree, Bytes capacity, std::span<const Bytes> required_bytes);
  Bytes Add(Subtree tree, int begin, int end, Bytes amount);
  Bytes GetMin(Subtree tree, int begin, int end) const;
  int FindStart(Subtree tree, int end, Bytes amount) const;

  Subtree root_;
  std::vector<Node> nodes_;
};

}  // namespace chunktide
