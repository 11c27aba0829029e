#include "slurm_conf/hostlist.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace gpuslice::slurm {
namespace {

constexpr std::size_t kMostNames = 1 << 18;
constexpr std::size_t kLongestPattern = 1 << 16;
constexpr int kMostBrackets = 8;

[[noreturn]] void reject(std::string_view list) {
  throw Error(Code::kInvalid,
              fmt::format("'{}' is not a list of names", printable(list.substr(0, 80))),
              "write it as in node[1-4,7]");
}

// False if `pattern` is malformed or makes too many names.
bool expand(const std::string& prefix, std::string_view pattern, std::vector<std::string>& names) {
  const std::size_t open = pattern.find('[');
  const std::size_t close = pattern.find(']');
  if (open == close) {  // neither
    names.push_back(prefix + std::string(pattern));
    return names.size() <= kMostNames;
  }
  if (close < open || close == pattern.npos) return false;
  for (const std::string& range : split(pattern.substr(open + 1, close - open - 1), ',')) {
    const std::vector<std::string> ends = split(range, '-');
    if (ends.empty() || ends.size() > 2) return false;
    const auto first = parse_integer<std::uint32_t>(ends.front());
    const auto last = parse_integer<std::uint32_t>(ends.back());
    if (!first || !last || *last < *first) return false;
    for (std::uint64_t number = *first; number <= *last; ++number) {
      const std::string stem =
          fmt::format("{}{}{:0{}}", prefix, pattern.substr(0, open), number, ends.front().size());
      if (!expand(stem, pattern.substr(close + 1), names)) return false;
    }
  }
  return true;
}

}  // namespace

std::vector<std::string> split_outside(std::string_view list, char open, char close) {
  std::vector<std::string> items(1);
  bool inside = false;
  for (const char c : list) {
    inside = c == open || (inside && c != close);
    if (c == ',' && !inside) {
      items.emplace_back();
    } else {
      items.back() += c;
    }
  }
  std::erase(items, "");
  return items;
}

std::vector<std::string> expand_hostlist(std::string_view list) {
  std::vector<std::string> names;
  for (const std::string& pattern : split_outside(list, '[', ']')) {
    if (pattern.size() > kLongestPattern || std::ranges::count(pattern, '[') > kMostBrackets ||
        !expand("", pattern, names)) {
      reject(list);
    }
  }
  return names;
}

bool hostlist_contains(std::string_view list, const std::string& name) {
  return std::ranges::count(expand_hostlist(list), name) != 0;
}

}  // namespace gpuslice::slurm
