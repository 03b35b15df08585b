#pragma once

#include <string>
#include <vector>

namespace chunktide {

// Returns the known key with the smallest edit distance to `key`, or "" if none is similar.
std::string SuggestKey(const std::string& key, const std::vector<std::string>& known_keys);

}  // namespace chunktide
