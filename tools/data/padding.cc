#include "data/padding.h"

#include <algorithm>
#include <format>
#include <map>
#include <ranges>

#include "base/status.h"

namespace chunktide::data {
namespace {

// Real text seldom repeats a token this often.
constexpr int64_t kMinPaddingLength = 4;
constexpr int64_t kMaxSampledRows = 1024;

template <typename Range>
int64_t CountLeadingRepeats(const Range& tokens) {
  const auto differs = [&](int64_t token) { return token != *tokens.begin(); };
  return std::ranges::find_if(tokens, differs) - tokens.begin();
}

bool CanBePadding(const Padding& padding, int64_t id) {
  return std::ranges::contains(padding.pad_ids, id) || std::ranges::contains(padding.eos_ids, id);
}

bool IsDelimiter(const Padding& padding, int64_t id) {
  return std::ranges::contains(padding.eos_ids, id) || std::ranges::contains(padding.bos_ids, id);
}

}  // namespace

void Padding::IgnoreLabels(absl::Span<const int64_t> tokens, absl::Span<int64_t> labels,
                           bool is_row) const {
  while (!tokens.empty()) {
    const int64_t length = CountLeadingRepeats(tokens);
    const bool is_delimiter = IsDelimiter(*this, tokens.front());
    const bool ends_row = is_row && length == std::ssize(tokens);
    if (CanBePadding(*this, tokens.front()) &&
        (!is_delimiter || ends_row || length >= kMinPaddingLength)) {
      // The first EOS terminates the text, so it remains a target.
      std::fill(labels.begin() + (is_delimiter ? 1 : 0), labels.begin() + length, kIgnoredLabel);
    }
    tokens.remove_prefix(length);
    labels.remove_prefix(length);
  }
}

void Padding::MoveToEnd(absl::Span<int64_t> tokens, absl::Span<int64_t> labels) const {
  const int64_t id = tokens.front();
  if (!CanBePadding(*this, id)) return;
  int64_t length = CountLeadingRepeats(tokens);
  if (std::ranges::contains(bos_ids, id) || (length == 1 && IsDelimiter(*this, id))) --length;
  std::fill_n(labels.begin(), length, kIgnoredLabel);
  std::ranges::rotate(tokens, tokens.begin() + length);
  std::ranges::rotate(labels, labels.begin() + length);
}

absl::Status Padding::CheckDeclared(const TokenFile& file) const {
  const int64_t row_length = file.row_length().value_or(0);
  if (row_length == 0) return absl::OkStatus();
  const int64_t row_count = file.size() / row_length;
  const int64_t sample_count = std::min(row_count, kMaxSampledRows);
  std::map<int64_t, int64_t> padded_row_counts;  // By id.
  std::vector<int64_t> row(row_length);
  for (int64_t i = 0; i < sample_count; ++i) {
    CT_RETURN_IF_ERROR(file.Read(i * row_count / sample_count * row_length, absl::MakeSpan(row)));
    const int64_t trailing_length = CountLeadingRepeats(std::views::reverse(row));
    if (trailing_length == row_length) continue;
    if (trailing_length >= kMinPaddingLength) {
      ++padded_row_counts[row.back()];
    } else if (CountLeadingRepeats(row) >= kMinPaddingLength) {
      ++padded_row_counts[row.front()];
    }
  }
  for (const auto& [id, count] : padded_row_counts) {
    if (CanBePadding(*this, id) || count < 2 || 4 * count < sample_count) continue;
    return file.MakeInvalidError(
        std::format("{} of {} sampled rows are padded with the id {}, which is not the model's "
                    "pad_token_id. Set pad_token_id in config.json, or pass --labels",
                    count, sample_count, id));
  }
  return absl::OkStatus();
}

}  // namespace chunktide::data
