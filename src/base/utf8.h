// Text as characters. It may come from anybody, so any bytes are accepted: a byte that is not part
// of valid UTF-8 counts as a character of its own, which is not printable.
#pragma once

#include <string>
#include <string_view>

namespace gpuslice {

struct Character {
  std::size_t size;     // in bytes; at least 1
  std::size_t columns;  // of a terminal
  bool is_printable;    // it does not control the terminal, break the line or reorder the text
};

// `text` must not be empty.
Character first_character(std::string_view text);

// How many columns of a terminal printable text takes.
std::size_t display_width(std::string_view text);

// As many whole characters from the start of `text` as fit.
std::string_view first_bytes(std::string_view text, std::size_t most);
std::string_view first_columns(std::string_view text, std::size_t most);

// `text`, or if that has more than `most` bytes, its start and "..." in no more. `most` is over 3.
std::string abbreviate(std::string_view text, std::size_t most);

}  // namespace gpuslice
