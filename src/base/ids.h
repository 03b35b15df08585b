#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <ranges>
#include <utility>
#include <vector>

namespace chunktide {

// A strongly typed index. Ids with different tags are not interchangeable.
template <typename Tag>
class Id {
 public:
  constexpr Id() = default;
  constexpr explicit Id(size_t index) : index_(static_cast<uint32_t>(index)) {}
  constexpr size_t index() const { return index_; }
  constexpr auto operator<=>(const Id&) const = default;

 private:
  uint32_t index_ = 0;
};

using TensorId = Id<struct TensorTag>;
using ChunkGroupId = Id<struct ChunkGroupTag>;
using BufferId = Id<struct BufferTag>;

// Returns the ids in [0, size).
template <typename IdType>
auto MakeIdRange(size_t size) {
  return std::views::iota(0UZ, size) | std::views::transform([](size_t i) { return IdType(i); });
}

// A bounds-checked vector that is indexed by IdType.
template <typename IdType, typename T>
class IdVector : public std::vector<T> {
 public:
  using std::vector<T>::vector;
  decltype(auto) operator[](IdType id) { return this->at(id.index()); }
  decltype(auto) operator[](IdType id) const { return this->at(id.index()); }
  auto ids() const { return MakeIdRange<IdType>(this->size()); }
  IdType Add(T value) {
    this->push_back(std::move(value));
    return IdType(this->size() - 1);
  }
};

// An array with one element for each of the first `kSize` enumerators of `Enum`.
template <typename Enum, typename T, size_t kSize>
struct EnumArray : std::array<T, kSize> {
  constexpr T& operator[](Enum key) { return this->data()[static_cast<size_t>(key)]; }
  constexpr const T& operator[](Enum key) const { return this->data()[static_cast<size_t>(key)]; }
};

}  // namespace chunktide
