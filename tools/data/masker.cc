#include "data/masker.h"

#include <algorithm>
#include <cmath>
#include <random>

namespace chunktide::data {

int64_t Masker::GetMaxPredictionCount(int64_t length) const {
  return std::min<int64_t>(
      length,
      std::clamp<int64_t>(std::llround(0.15 * static_cast<double>(length)), 1, max_predictions));
}

void Masker::MaskTokens(int64_t position, absl::Span<int64_t> tokens,
                        absl::Span<int64_t> labels) const {
  std::vector<size_t> indices;
  for (size_t i = 0; i < tokens.size(); ++i) {
    if (std::ranges::find(special_ids, tokens[i]) == special_ids.end()) indices.push_back(i);
  }
  std::mt19937_64 random(seed ^ (position + 1) * 0x9e3779b97f4a7c15);
  for (int64_t remaining_count = GetMaxPredictionCount(std::ssize(indices)); remaining_count > 0;
       --remaining_count, indices.pop_back()) {
    std::swap(indices.back(), indices[random() % indices.size()]);
    int64_t& token = tokens[indices.back()];
    labels[indices.back()] = token;
    if (const uint64_t decile = random() % 10; decile < 9) {
      token = decile < 8 ? mask_id : static_cast<int64_t>(random() % vocabulary_size);
    }
  }
}

}  // namespace chunktide::data
