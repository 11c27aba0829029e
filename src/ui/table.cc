#include "ui/table.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "base/utf8.h"

namespace gpuslice::cli {

std::string format_table(std::vector<Row> rows) {
  std::vector<std::size_t> widths;
  for (Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) {
      row[i] = printable(row[i]);
      widths[i] = std::max(widths[i], display_width(row[i]));
    }
  }
  std::string table;
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      table += row[i];
      table.append(widths[i] - display_width(row[i]) + 2, ' ');
    }
    table.erase(table.find_last_not_of(' ') + 1);
    table += '\n';
  }
  return table;
}

// Where the decimal mark is a comma, a spreadsheet also starts a cell at each semicolon.
std::string csv_text(std::string_view text) {
  constexpr std::string_view kStarts[] = {"=", "+", "-", "@", "＝", "＋", "－", "＠"};
  std::vector<std::string> cells = split(printable(text), ';');
  for (std::string& cell : cells) {
    const std::string_view rest =
        std::string_view(cell).substr(std::min(cell.size(), cell.find_first_not_of(" \"")));
    if (std::ranges::any_of(kStarts,
                            [&](std::string_view start) { return rest.starts_with(start); })) {
      cell.insert(0, "'");
    }
  }
  return '"' + join(split(join(cells, ";"), '"'), "\"\"") + '"';
}

}  // namespace gpuslice::cli
