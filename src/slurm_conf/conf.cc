#include "slurm_conf/conf.h"

#include <glob.h>

#include <algorithm>

#include "base/error.h"
#include "base/files.h"
#include "base/text.h"

namespace gpuslice::slurm {
namespace {

constexpr std::size_t kLargestFile = 64 << 20;
constexpr int kDeepestInclude = 10;

std::string without_comment(std::string_view text) {
  std::string kept;
  for (std::size_t i = 0; i < text.size() && text[i] != '#'; ++i) {
    if (text.substr(i, 2) == "\\#") ++i;
    kept += text[i];
  }
  return kept;
}

// A value runs to the next space, unless it is in double quotes.
Line parse_line(std::string_view text, std::string place) {
  Line line{std::move(place), {}};
  for (std::size_t equals = 0; (equals = text.find('=')) != text.npos;) {
    const std::string_view key = trim(text.substr(0, equals));
    text = trim(text.substr(equals + 1));
    const bool quoted = text.starts_with('"');
    if (quoted) text.remove_prefix(1);
    const std::string_view value = text.substr(0, text.find_first_of(quoted ? "\"" : kWhitespace));
    line.pairs.emplace_back(lower_case(key), value);
    text.remove_prefix(std::min(text.size(), value.size() + 1));
  }
  return line;
}

// %c is the cluster's name, and a relative path starts from the including file.
std::vector<std::string> included_files(std::string pattern, const std::string& from,
                                        const std::vector<Line>& so_far) {
  for (const Line& line : so_far) {
    const auto cluster = line.get("ClusterName");
    const std::size_t at = pattern.find("%c");
    if (cluster && at != pattern.npos) pattern.replace(at, 2, lower_case(*cluster));
  }
  if (!pattern.starts_with('/')) pattern = parent_path(from) + "/" + pattern;
  if (pattern.find_first_of("*?[") == pattern.npos) return {pattern};
  glob_t found{};
  glob(pattern.c_str(), 0, nullptr, &found);
  std::vector<std::string> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  return paths;
}

void read_into(std::vector<Line>& lines, const std::string& path, int depth) {
  const auto contents = read_file(path, kLargestFile);
  if (!contents) throw_errno("read", path);
  std::string text;
  int number = 0;
  for (const std::string& physical : split(*contents + "\n", '\n')) {
    ++number;
    text += without_comment(physical);
    text.erase(text.find_last_not_of(kWhitespace) + 1);
    if (text.ends_with('\\')) {
      text.pop_back();
      continue;
    }
    const std::string place = fmt::format("{} line {}", path, number);
    if (const auto parts = words(text); parts.size() == 2 && lower_case(parts[0]) == "include") {
      if (depth == kDeepestInclude) {
        throw Error(Code::kInvalid, place + " includes files without end", "remove that Include");
      }
      for (const std::string& file : included_files(parts[1], path, lines)) {
        read_into(lines, file, depth + 1);
      }
    } else if (Line line = parse_line(text, place); !line.pairs.empty()) {
      lines.push_back(std::move(line));
    }
    text.clear();
  }
}

void read_plugins_into(std::vector<Plugin>& plugins, const std::string& path, int depth) {
  const auto contents = read_file(path, kLargestFile);
  if (!contents && errno != ENOENT) throw_errno("read", path);
  int number = 0;
  for (const std::string& line : split(contents.value_or(""), '\n')) {
    const std::string place = fmt::format("{} line {}", path, ++number);
    const std::vector<std::string> parts = words(without_comment(line));
    if (parts.size() < 2) continue;
    if (const std::string kind = lower_case(parts[0]); kind != "include") {
      plugins.push_back({place, kind != "optional", parts[1], {parts.begin() + 2, parts.end()}});
      continue;
    }
    if (depth == kDeepestInclude) {
      throw Error(Code::kInvalid, place + " includes files without end", "remove that include");
    }
    for (const std::string& file : included_files(parts[1], path, {})) {
      read_plugins_into(plugins, file, depth + 1);
    }
  }
}

}  // namespace

bool Line::begins_with(std::string_view key) const {
  return pairs.front().first == lower_case(key);
}

std::optional<std::string> Line::get(std::string_view key) const {
  const std::string wanted = lower_case(key);
  for (const auto& [name, value] : pairs) {
    if (name == wanted) return value;
  }
  return std::nullopt;
}

std::vector<Line> read_conf(const std::string& path) {
  std::vector<Line> lines;
  read_into(lines, absolute_path(path), 0);
  return lines;
}

std::vector<Plugin> read_plugstack(const std::string& path) {
  std::vector<Plugin> plugins;
  read_plugins_into(plugins, absolute_path(path), 0);
  return plugins;
}

bool has_item(std::string_view list, std::string_view item) {
  return std::ranges::count(words(lower_case(list), ","), lower_case(item)) != 0;
}

}  // namespace gpuslice::slurm
