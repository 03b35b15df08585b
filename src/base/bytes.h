#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <ostream>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace chunktide {

constexpr int64_t CeilDiv(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
constexpr int64_t RoundUp(int64_t value, int64_t unit) { return CeilDiv(value, unit) * unit; }

// A size or offset in bytes. A difference may be negative.
class Bytes {
 public:
  constexpr Bytes() = default;
  constexpr explicit Bytes(int64_t count) : count_(count) {}

  constexpr int64_t count() const { return count_; }
  constexpr size_t size() const { return static_cast<size_t>(count_); }
  constexpr double ToDouble() const { return static_cast<double>(count_); }
  constexpr Bytes ScaleBy(double factor) const {
    return Bytes(static_cast<int64_t>(ToDouble() * factor));
  }

  constexpr auto operator<=>(const Bytes&) const = default;
  constexpr Bytes operator-() const { return Bytes(-count_); }
  constexpr Bytes operator+(Bytes other) const { return Bytes(count_ + other.count_); }
  constexpr Bytes operator-(Bytes other) const { return Bytes(count_ - other.count_); }
  constexpr Bytes operator*(int64_t factor) const { return Bytes(count_ * factor); }
  constexpr Bytes operator/(int64_t divisor) const { return Bytes(count_ / divisor); }
  constexpr int64_t operator/(Bytes unit) const { return count_ / unit.count_; }
  constexpr Bytes& operator+=(Bytes other) { return *this = *this + other; }
  constexpr Bytes& operator-=(Bytes other) { return *this = *this - other; }

 private:
  int64_t count_ = 0;
};

constexpr Bytes KiB(int64_t count) { return Bytes(count << 10); }
constexpr Bytes MiB(int64_t count) { return Bytes(count << 20); }
constexpr Bytes GiB(int64_t count) { return Bytes(count << 30); }
constexpr Bytes RoundUp(Bytes value, Bytes unit) {
  return Bytes(RoundUp(value.count(), unit.count()));
}

inline std::byte* operator+(std::byte* data, Bytes offset) { return data + offset.count(); }
inline const std::byte* operator+(const std::byte* data, Bytes offset) {
  return data + offset.count();
}

// Formats with a binary unit, as in "1.50 GiB".
std::string ToString(Bytes bytes);
inline std::ostream& operator<<(std::ostream& out, Bytes bytes) {
  return out << bytes.count() << " B";
}

// Parses "8GiB", "1.5 gb", "512M" or "1e9". A single letter is a binary unit, as in most tools.
absl::StatusOr<Bytes> ParseBytes(std::string_view text);

}  // namespace chunktide
