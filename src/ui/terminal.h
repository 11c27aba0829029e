// What the commands that draw need to know about where their output goes.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace gpuslice::cli {

struct Terminal {
  static constexpr std::size_t kUnbounded = 1 << 20;

  bool interactive = false;  // it understands cursor movement
  bool colour = false;
  bool unicode = false;
  std::size_t columns = kUnbounded;
  std::size_t rows = kUnbounded;

  // As it is now. A pipe has no bounds, unless COLUMNS gives it a width.
  static Terminal at(int fd);

  // `text` in a style such as "1;31", if styles are wanted.
  std::string styled(std::string_view text, std::string_view style) const;
  // Printable `text`, cut to `width` columns with a mark where something is missing.
  std::string cut(std::string_view text, std::size_t width) const;
};

std::string repeat(std::string_view text, std::size_t count);

}  // namespace gpuslice::cli
