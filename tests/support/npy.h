#pragma once

#include <string>

namespace chunktide::data {

// Returns the contents of a .npy file.
inline std::string MakeNpy(const std::string& type, const std::string& shape,
                           const std::string& data) {
  const std::string header =
      "{'descr': '" + type + "', 'fortran_order': False, 'shape': " + shape + ", }  \n";
  return std::string("\x93NUMPY\x01\x00", 8) + static_cast<char>(header.size()) + '\0' + header +
         data;
}

}  // namespace chunktide::data
