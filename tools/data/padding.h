#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "data/token_file.h"

namespace chunktide::data {

inline constexpr int64_t kIgnoredLabel = -100;

// Finds the padding in samples. Models without a pad token are padded with EOS, and some declare
// EOS or BOS as their pad token. Such a token is padding only where it repeats.
struct Padding {
  // Sets the labels of padding to kIgnoredLabel. `is_row` is false for a window of a flat file.
  void IgnoreLabels(absl::Span<const int64_t> tokens, absl::Span<int64_t> labels,
                    bool is_row) const;

  // Moves a row's leading padding to its end, where causal attention masks it.
  void MoveToEnd(absl::Span<int64_t> tokens, absl::Span<int64_t> labels) const;

  // Fails if the rows of `file` appear to be padded with an id outside `pad_ids` and `eos_ids`.
  absl::Status CheckDeclared(const TokenFile& file) const;

  std::vector<int64_t> pad_ids;
  std::vector<int64_t> eos_ids;
  std::vector<int64_t> bos_ids;
};

}  // namespace chunktide::data
