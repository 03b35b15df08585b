#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

namespace chunktide::bench {

template <typename Work>
double MeasureSeconds(Work work) {
  const auto start_time = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_time).count();
}

inline double ComputeMedian(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

}  // namespace chunktide::bench
