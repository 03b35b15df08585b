#include "config/key_suggestion.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <utility>

namespace chunktide {
namespace {

// The Levenshtein distance. The result is exact only if it is below `bound`.
int ComputeEditDistance(const std::string& a, const std::string& b, int bound) {
  if (std::abs(std::ssize(a) - std::ssize(b)) >= bound) return bound;
  std::vector<int> row(b.size() + 1);
  std::ranges::iota(row, 0);
  for (const char character : a) {
    int diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const int substitution = diagonal + (character == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({row[j] + 1, row[j - 1] + 1, substitution}));
    }
    if (std::ranges::min(row) >= bound) return bound;
  }
  return row.back();
}

}  // namespace

std::string SuggestKey(const std::string& key, const std::vector<std::string>& known_keys) {
  // Allow 2 edits, or a quarter of the length of the key's last component.
  int bound = 1 + std::max(2, static_cast<int>(key.size() - (key.rfind('.') + 1)) / 4);
  std::string suggestion;
  for (const std::string& candidate : known_keys) {
    const int distance = ComputeEditDistance(key, candidate, bound);
    if (distance >= bound) continue;
    bound = distance;
    suggestion = candidate;
  }
  return suggestion;
}

}  // namespace chunktide
