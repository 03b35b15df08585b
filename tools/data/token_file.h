#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>

#include "absl/types/span.h"
#include "data/npy.h"

namespace chunktide::data {

// Token ids, read on demand: a .npy array, a .bin of raw ids, or any other file's bytes.
class TokenFile {
 public:
  static absl::StatusOr<TokenFile> Open(const std::filesystem::path& path);
  // A fixed text, for a run without a data file.
  static TokenFile OpenBuiltIn();

  bool is_text() const { return is_text_; }
  int64_t size() const { return layout_.element_count(); }
  // Set if the file has one row per sample.
  std::optional<int64_t> row_length() const {
    return layout_.shape.size() == 2 ? std::optional(layout_.shape[1]) : std::nullopt;
  }

  absl::Status Read(int64_t begin, absl::Span<int64_t> tokens) const;
  // Validates every token, so that an invalid one cannot fail a run later. Returns the checksum of
  // the tokens and the row length. `ignored_label` is valid too, unless it is the only value.
  absl::StatusOr<uint32_t> CheckVocabulary(
      int64_t vocabulary_size, std::optional<int64_t> ignored_label = std::nullopt) const;
  // Returns a checksum of the size and of evenly spaced blocks of tokens.
  absl::StatusOr<uint32_t> ComputeFingerprint() const;
  absl::Status MakeInvalidError(const std::string& problem) const;

 private:
  TokenFile(std::optional<File> file, ArrayLayout layout, bool is_text)
      : file_(std::move(file)), layout_(std::move(layout)), is_text_(is_text) {}

  std::optional<File> file_;
  ArrayLayout layout_;
  bool is_text_;
};

std::string_view GetBuiltInText();

}  // namespace chunktide::data
