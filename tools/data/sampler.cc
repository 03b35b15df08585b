#include "data/sampler.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace chunktide::data {

absl::StatusOr<Sampler> Sampler::Create(TokenFile tokens, int64_t max_length,
                                        std::optional<uint64_t> seed) {
  int64_t stride = tokens.row_length().value_or(max_length);
  // A tokenizer returns one text as a single row, which is treated as a flat file.
  if (stride == tokens.size()) stride = std::min(stride, max_length);
  if (stride < 2) return tokens.MakeInvalidError("a sample needs at least 2 tokens");
  if (tokens.size() < stride) {
    return tokens.MakeInvalidError(absl::StrCat("it has ", tokens.size(),
                                                " tokens, fewer than one sample of ", stride,
                                                ". Lower --max_seq_length"));
  }
  return Sampler(std::move(tokens), std::min(stride, max_length), stride, seed);
}

int64_t Sampler::GetSampleIndex(int64_t position) {
  if (!seed_) return position % samples_per_epoch();
  if (const int64_t epoch = position / samples_per_epoch(); std::exchange(epoch_, epoch) != epoch) {
    order_.resize(sample_count_);
    std::ranges::iota(order_, 0);
    std::seed_seq sequence{*seed_, *seed_ >> 32, static_cast<uint64_t>(epoch)};
    std::mt19937_64 random(sequence);
    // Not std::shuffle, whose order differs between standard libraries.
    for (size_t size = order_.size(); size > 1; --size) {
      std::swap(order_[size - 1], order_[random() % size]);
    }
  }
  return order_[position % samples_per_epoch()];
}

absl::Status Sampler::Read(int64_t position, absl::Span<int64_t> batch) {
  for (; !batch.empty(); batch.remove_prefix(length_)) {
    CT_RETURN_IF_ERROR(
        tokens_.Read((first_index_ + GetSampleIndex(position++)) * stride_, batch.first(length_)));
  }
  return absl::OkStatus();
}

}  // namespace chunktide::data
