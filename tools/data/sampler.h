#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "data/token_file.h"

namespace chunktide::data {

// An infinite sequence of samples, reshuffled in each epoch. A sample is the prefix of a row or, in
// a flat file, a non-overlapping window.
class Sampler {
 public:
  // Without a `seed`, samples are in file order. `max_length` truncates longer rows.
  static absl::StatusOr<Sampler> Create(TokenFile tokens, int64_t max_length,
                                        std::optional<uint64_t> seed);

  const TokenFile& file() const { return tokens_; }
  int64_t length() const { return length_; }
  // Whether each sample is the prefix of a row, and how many tokens of each row are truncated.
  bool has_rows() const { return tokens_.row_length() == stride_; }
  int64_t truncated_length() const { return stride_ - length_; }
  int64_t sample_count() const { return sample_count_; }
  int64_t samples_per_epoch() const { return std::min(sample_count_, epoch_limit_); }

  // Restricts the sampler to [first_index, first_index + count). Call this before any Read.
  void SelectRange(int64_t first_index, int64_t count) {
    first_index_ = first_index;
    sample_count_ = count;
  }
  // Ends each epoch after `sample_count` samples. Call this before any Read.
  void LimitEpoch(int64_t samples) { epoch_limit_ = samples; }

  // Fills `batch` with complete samples, starting at `position` in the sequence.
  absl::Status Read(int64_t position, absl::Span<int64_t> batch);

 private:
  Sampler(TokenFile tokens, int64_t length, int64_t stride, std::optional<uint64_t> seed)
      : tokens_(std::move(tokens)),
        length_(length),
        stride_(stride),
        sample_count_(tokens_.size() / stride),
        seed_(seed) {}
  int64_t GetSampleIndex(int64_t position);

  TokenFile tokens_;
  int64_t length_;
  int64_t stride_;
  int64_t sample_count_;
  int64_t first_index_ = 0;
  int64_t epoch_limit_ = std::numeric_limits<int64_t>::max();
  std::optional<uint64_t> seed_;
  int64_t epoch_ = -1;
  std::vector<int64_t> order_;
};

}  // namespace chunktide::data
