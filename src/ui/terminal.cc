#include "ui/terminal.h"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/environment.h"
#include "base/text.h"
#include "base/utf8.h"

namespace gpuslice::cli {
namespace {

// By name, since the locale that ssh passes on is often not installed, and the terminal has it.
bool locale_is_utf8() {
  for (const char* name : {"LC_ALL", "LC_CTYPE", "LANG"}) {
    if (const auto locale = variable(name)) return lower_case(*locale).find(".utf") != locale->npos;
  }
  return false;
}

}  // namespace

Terminal Terminal::at(int fd) {
  Terminal terminal{.interactive = isatty(fd) != 0 && variable("TERM") != "dumb",
                    .unicode = locale_is_utf8()};
  terminal.colour = terminal.interactive && !variable("NO_COLOR");
  if (winsize size{}; ioctl(fd, TIOCGWINSZ, &size) == 0) {
    terminal.columns = size.ws_col != 0 ? size.ws_col : 80;
    terminal.rows = size.ws_row != 0 ? size.ws_row : 24;
  } else if (const auto columns = parse_integer<std::uint16_t>(variable("COLUMNS").value_or(""))) {
    if (*columns != 0) terminal.columns = *columns;
  }
  return terminal;
}

std::string Terminal::styled(std::string_view text, std::string_view style) const {
  if (!colour || style.empty() || text.empty()) return std::string(text);
  return fmt::format("\x1b[{}m{}\x1b[0m", style, text);
}

std::string Terminal::cut(std::string_view text, std::size_t width) const {
  if (display_width(text) <= width) return std::string(text);
  if (width == 0) return "";
  return fmt::format("{}{}", first_columns(text, width - 1), unicode ? "…" : "~");
}

std::string repeat(std::string_view text, std::size_t count) {
  std::string repeated;
  while (count-- > 0) repeated += text;
  return repeated;
}

}  // namespace gpuslice::cli
