#pragma once

#include <fmt/core.h>

namespace gpuslice {

// One timestamped line of plain text on stderr, whole even when threads log together. It never
// waits for a reader: a line that finds no room is dropped, and the next one says how many were.
void log_line(std::string_view message);

template <typename... Arguments>
void log(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  log_line(fmt::format(format, std::forward<Arguments>(arguments)...));
}

}  // namespace gpuslice
