#include "data/token_file.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "base/checksum.h"
#include "base/status.h"
#include "data/file_format.h"

namespace chunktide::data {
namespace {

template <typename Unsigned>
void DecodeTokens(const std::string& bytes, bool is_signed, absl::Span<int64_t> tokens) {
  for (size_t i = 0; i < tokens.size(); ++i) {
    Unsigned value = 0;
    std::memcpy(&value, &bytes[i * sizeof value], sizeof value);
    tokens[i] = is_signed ? int64_t{static_cast<std::make_signed_t<Unsigned>>(value)}
                          : static_cast<int64_t>(value);
  }
}

}  // namespace

absl::StatusOr<TokenFile> TokenFile::Open(const std::filesystem::path& path) {
  CT_ASSIGN_OR_RETURN(File file, File::Open(path));
  CT_ASSIGN_OR_RETURN(FileFormat format, DetectFileFormat(file));
  return TokenFile(std::move(file), std::move(format.layout), format.is_text);
}

TokenFile TokenFile::OpenBuiltIn() {
  return {std::nullopt, {.shape = {std::ssize(GetBuiltInText())}}, /*is_text=*/true};
}

absl::Status TokenFile::Read(int64_t begin, absl::Span<int64_t> tokens) const {
  const Bytes width(layout_.width);
  CT_ASSIGN_OR_RETURN(
      std::string bytes,
      file_ ? file_->ReadString(layout_.offset + width * begin, width * std::ssize(tokens))
            : std::string(GetBuiltInText().substr(begin, tokens.size())));
  for (auto token = bytes.begin(); layout_.big_endian && token != bytes.end();
       token += layout_.width) {
    std::reverse(token, token + layout_.width);
  }
  constexpr std::array kDecoders = {&DecodeTokens<uint8_t>, &DecodeTokens<uint16_t>,
                                    &DecodeTokens<uint32_t>, &DecodeTokens<uint64_t>};
  kDecoders[std::countr_zero(width.size())](bytes, layout_.is_signed, tokens);
  return absl::OkStatus();
}

absl::StatusOr<uint32_t> TokenFile::ComputeFingerprint() const {
  constexpr int64_t kBlockCount = 64;
  const int64_t length = std::min<int64_t>(size(), 1024);
  std::vector<int64_t> tokens(kBlockCount * length + 1, size());
  for (int64_t i = 0; i < kBlockCount; ++i) {
    CT_RETURN_IF_ERROR(Read((size() - length) * i / (kBlockCount - 1),
                            absl::MakeSpan(tokens).subspan(i * length, length)));
  }
  return ComputeCrc32c(tokens.data(), Bytes(sizeof(int64_t)) * std::ssize(tokens));
}

absl::StatusOr<uint32_t> TokenFile::CheckVocabulary(int64_t vocabulary_size,
                                                    std::optional<int64_t> ignored_label) const {
  constexpr int64_t kBlockLength = 1 << 16;
  std::vector<int64_t> tokens;
  std::vector<uint32_t> checksums = {static_cast<uint32_t>(row_length().value_or(0))};
  int64_t ignored_count = 0;
  for (int64_t begin = 0; begin < size(); begin += kBlockLength) {
    tokens.resize(std::min(kBlockLength, size() - begin));
    CT_RETURN_IF_ERROR(Read(begin, absl::MakeSpan(tokens)));
    checksums.push_back(ComputeCrc32c(tokens.data(), Bytes(sizeof(int64_t)) * std::ssize(tokens)));
    if (ignored_label) ignored_count += std::ranges::count(tokens, *ignored_label);
    const auto invalid_token = std::ranges::find_if(tokens, [=](int64_t token) {
      return (token < 0 || token >= vocabulary_size) && token != ignored_label;
    });
    if (invalid_token == tokens.end()) continue;
    return MakeInvalidError(
        absl::StrCat("the token at position ", begin + (invalid_token - tokens.begin()), " is ",
                     *invalid_token, ", which is outside the model's vocabulary of ",
                     vocabulary_size, ". Tokenize the text with this model's tokenizer"));
  }
  if (ignored_label && ignored_count == size()) {
    return MakeInvalidError(
        absl::StrCat("every label is ", *ignored_label, ", so there is nothing to predict"));
  }
  return ComputeCrc32c(checksums.data(), Bytes(sizeof(uint32_t)) * std::ssize(checksums));
}

absl::Status TokenFile::MakeInvalidError(const std::string& problem) const {
  return file_ ? file_->MakeInvalidError(problem)
               : absl::InvalidArgumentError("the built-in text: " + problem);
}

}  // namespace chunktide::data
