#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"

namespace chunktide::data {

inline constexpr int64_t kDefaultMaxPredictions = 80;

// BERT's masking: 15% of a sample's tokens are selected for prediction. Of those, 80% become
// `mask_id`, 10% become a random token, and 10% are unchanged.
struct Masker {
  // Returns the maximum number of predictions for a sample of `length` tokens.
  int64_t GetMaxPredictionCount(int64_t length) const;

  // Modifies `tokens`, and sets `labels` at the selected indices. The selection depends only on
  // `tokens`, `seed` and `position`, so it is the same on every rank and after resuming.
  void MaskTokens(int64_t position, absl::Span<int64_t> tokens, absl::Span<int64_t> labels) const;

  int64_t vocabulary_size = 0;
  int64_t mask_id = 0;
  std::vector<int64_t> special_ids;  // Never predicted.
  int64_t max_predictions = kDefaultMaxPredictions;
  uint64_t seed = 0;
};

}  // namespace chunktide::data
