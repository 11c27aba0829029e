#pragma once

#include <string>
#include <vector>

namespace gpuslice::cli {

using Row = std::vector<std::string>;

// Columns as wide as their widest cell, two spaces apart. Cells are made safe to print.
std::string format_table(std::vector<Row> rows);

// Text as a field of a CSV file, which no spreadsheet will take for a formula.
std::string csv_text(std::string_view text);

}  // namespace gpuslice::cli
