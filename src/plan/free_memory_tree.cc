#include "plan/free_memory_tree.h"

#include <algorithm>

namespace chunktide {

constexpr Bytes kUnlimited(int64_t{1} << 62);

FreeMemoryTree::FreeMemoryTree(Bytes capacity, std::span<const Bytes> required_bytes)
    : root_{1, 0, static_cast<int>(required_bytes.size())}, nodes_(4 * required_bytes.size()) {
  Build(root_, capacity, required_bytes);
}

// Returns the `min` of the root of `tree`.
Bytes FreeMemoryTree::Build(Subtree tree, Bytes capacity, std::span<const Bytes> required_bytes) {
  return nodes_[tree.node].min = tree.end - tree.begin == 1
                                     ? std::max(capacity - required_bytes[tree.begin], Bytes())
                                     : std::min(Build(tree.GetLeft(), capacity, required_bytes),
                                                Build(tree.GetRight(), capacity, required_bytes));
}

void FreeMemoryTree::Add(EventInterval interval, Bytes amount) {
  interval.ForEachSubrange(root_.end, [&](int begin, int end) { Add(root_, begin, end, amount); });
}

// Returns the new `min` of the root of `tree`.
Bytes FreeMemoryTree::Add(Subtree tree, int begin, int end, Bytes amount) {
  Node& node = nodes_[tree.node];
  if (end <= tree.begin || tree.end <= begin) return node.min;
  if (begin <= tree.begin && tree.end <= end) {
    node.added += amount;
    return node.min += amount;
  }
  return node.min = node.added + std::min(Add(tree.GetLeft(), begin, end, amount),
                                          Add(tree.GetRight(), begin, end, amount));
}

Bytes FreeMemoryTree::GetMin(EventInterval interval) const {
  Bytes min = kUnlimited;
  interval.ForEachSubrange(
      root_.end, [&](int begin, int end) { min = std::min(min, GetMin(root_, begin, end)); });
  return min;
}

Bytes FreeMemoryTree::GetMin(Subtree tree, int begin, int end) const {
  if (end <= tree.begin || tree.end <= begin) return kUnlimited;
  if (begin <= tree.begin && tree.end <= end) return nodes_[tree.node].min;
  return nodes_[tree.node].added +
         std::min(GetMin(tree.GetLeft(), begin, end), GetMin(tree.GetRight(), begin, end));
}

// Returns one past the last event of `tree` before `end` with less than `amount` free, or 0.
int FreeMemoryTree::FindStart(Subtree tree, int end, Bytes amount) const {
  const Node& node = nodes_[tree.node];
  if (end <= tree.begin || node.min >= amount) return 0;
  if (tree.end - tree.begin == 1) return tree.end;
  const int start = FindStart(tree.GetRight(), end, amount - node.added);
  return start > 0 ? start : FindStart(tree.GetLeft(), end, amount - node.added);
}

}  // namespace chunktide
