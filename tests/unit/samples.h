// The files in formats/.
#pragma once

#include <string>
#include <vector>

#include "base/files.h"
#include "base/text.h"

namespace gpuslice {

// Empty if there is no such sample.
inline std::string sample(const std::string& name) {
  return read_file(FORMATS_DIRECTORY "/" + name).value_or("");
}

inline std::vector<std::string> sample_lines(const std::string& name) {
  return words(sample(name), "\n");
}

}  // namespace gpuslice
