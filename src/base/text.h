#pragma once

#include <charconv>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gpuslice {

inline constexpr std::string_view kWhitespace = " \t\r\n";

std::string_view trim(std::string_view text);
std::string lower_case(std::string_view text);

// Every field between separators, empty ones too.
std::vector<std::string> split(std::string_view text, char separator);
// The runs of other characters between `separators`.
std::vector<std::string> words(std::string_view text, std::string_view separators = kWhitespace);
std::string join(const std::vector<std::string>& parts, std::string_view separator);

// `text` with control characters and invalid UTF-8 spelled as \xNN, so that it is safe to show.
std::string printable(std::string_view text);
// `text` as one word of a shell command.
std::string shell_quote(std::string_view text);
// The one of `known` that `typed` may be a slip for.
std::optional<std::string> likely_meant(std::string_view typed,
                                        const std::vector<std::string>& known);

// The whole of `text` as a decimal integer that fits.
template <typename Integer>
std::optional<Integer> parse_integer(std::string_view text) {
  Integer value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

}  // namespace gpuslice
