#include "base/bytes.h"

#include <array>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "base/status.h"

namespace chunktide {

std::string ToString(Bytes bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB"};
  double value = bytes.ToDouble();
  size_t unit = 0;
  for (; std::abs(value) >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return absl::StrFormat("%.*f %s", unit == 0 ? 0 : 2, value, kUnits[unit]);
}

absl::StatusOr<Bytes> ParseBytes(std::string_view text) {
  std::string remaining(text);
  absl::StripAsciiWhitespace(&remaining);
  absl::AsciiStrToLower(&remaining);
  const auto consume = [&](char letter) {
    const bool found = remaining.ends_with(letter);
    if (found) remaining.pop_back();
    return found;
  };
  const bool has_b = consume('b');
  const bool has_i = consume('i');
  int power = 0;
  for (int i = 0; i < 4 && power == 0; ++i) power = consume("kmgt"[i]) ? i + 1 : 0;

  double value = 0;
  const bool is_number = absl::SimpleAtod(remaining, &value);
  value *= std::pow(has_b && !has_i ? 1000 : 1024, power);
  if (!is_number || (has_i && power == 0) || std::isnan(value) || value < 0 || value > 0x1p60) {
    return MakeInputError(
        "\"", std::string(text),
        "\" is not a size; expected a byte count, or a number and a unit such as 8GiB");
  }
  return Bytes(static_cast<int64_t>(value));
}

}  // namespace chunktide
