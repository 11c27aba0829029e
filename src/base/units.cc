#include "base/units.h"

#include <numeric>
#include <optional>

#include "base/error.h"
#include "base/text.h"

namespace gpuslice {
namespace {

__extension__ using Wide = __int128;

// A decimal number, exactly, and the unit that follows it.
struct Quantity {
  std::int64_t digits;
  std::int64_t scale;
  std::string unit;  // in lower case

  std::optional<std::int64_t> times(std::int64_t factor) const {
    const Wide product = Wide{digits} * factor / scale;
    if (product > INT64_MAX / 1024) return std::nullopt;  // Leaves room to add many together.
    return static_cast<std::int64_t>(product);
  }
};

std::optional<Quantity> read_quantity(std::string_view text) {
  text = trim(text);
  const std::string_view number = text.substr(0, text.find_first_not_of("0123456789."));
  std::vector<std::string> parts = split(number, '.');
  if (parts.size() > 2) return std::nullopt;
  parts.resize(2);
  parts[1].resize(std::min<std::size_t>(parts[1].size(), 9));
  const auto digits = parse_integer<std::int64_t>(parts[0] + parts[1]);
  if (!digits) return std::nullopt;
  std::int64_t scale = 1;
  for (std::size_t i = 0; i < parts[1].size(); ++i) scale *= 10;
  return Quantity{*digits, scale, lower_case(trim(text.substr(number.size())))};
}

[[noreturn]] void reject(std::string_view text, std::string_view why, const char* next_step) {
  throw Error(Code::kInvalid, fmt::format("'{}' {}", printable(text), why), next_step);
}

std::optional<Bytes> size_of_unit(std::string_view unit) {
  if (unit == "b") return 1;
  const std::size_t power = std::string_view("kmgt").find(unit[0]);
  const std::string_view tail = unit.substr(1);
  if (power == std::string_view::npos) return std::nullopt;
  if (!tail.empty() && tail != "b" && tail != "i" && tail != "ib") return std::nullopt;
  return Bytes{1} << (10 * (power + 1));
}

std::optional<Fraction> read_fraction(std::string_view text) {
  if (const std::vector<std::string> parts = split(text, '/'); parts.size() == 2) {
    const auto numerator = parse_integer<std::int64_t>(trim(parts[0]));
    const auto denominator = parse_integer<std::int64_t>(trim(parts[1]));
    if (!numerator || !denominator) return std::nullopt;
    return Fraction{*numerator, *denominator};
  }
  const auto quantity = read_quantity(text);
  if (!quantity || (!quantity->unit.empty() && quantity->unit != "%")) return std::nullopt;
  return Fraction{quantity->digits, quantity->scale * (quantity->unit.empty() ? 1 : 100)};
}

// Hundredths as a decimal, with no needless zeros.
std::string format_hundredths(std::int64_t hundredths) {
  std::string text = fmt::format("{}.{:02}", hundredths / 100, hundredths % 100);
  text.erase(text.find_last_not_of('0') + 1);
  if (text.back() == '.') text.pop_back();
  return text;
}

enum class Round { kDown, kUp };

// To the nearest hundredth of a unit that parse_size reads as no more, or no less, than `size`.
std::string format_rounded(Bytes size, Round round) {
  constexpr const char* kNames[] = {"B", "KiB", "MiB", "GiB", "TiB"};
  std::size_t power = 0;
  while (power + 1 < std::size(kNames) && size >> (10 * (power + 1)) != 0) ++power;
  const Wide unit = Wide{1} << (10 * power);
  const Wide slack = round == Round::kUp ? unit - 1 : std::min<Wide>(99, unit - 1);
  const auto hundredths = static_cast<std::int64_t>((Wide{size} * 100 + slack) / unit);
  return fmt::format("{} {}", format_hundredths(hundredths), kNames[power]);
}

}  // namespace

std::int64_t Fraction::of(std::int64_t amount) const {
  return static_cast<std::int64_t>(Wide{amount} * numerator / denominator);
}

Bytes parse_size(std::string_view text) {
  constexpr const char* kHow = "write a size above zero in K, M, G or T, such as 512M or 1.5G";
  if (trim(text).starts_with('-')) reject(text, "is negative", kHow);
  const auto quantity = read_quantity(text);
  if (!quantity) reject(text, "is not a size", kHow);
  if (quantity->digits == 0) reject(text, "is zero", kHow);
  if (quantity->unit.empty()) reject(text, "has no unit", kHow);
  const auto unit = size_of_unit(quantity->unit);
  if (!unit) reject(text, "has an unknown unit", kHow);
  const auto size = quantity->times(*unit);
  if (!size) reject(text, "is larger than any GPU", kHow);
  if (*size == 0) reject(text, "is less than a byte", kHow);
  return *size;
}

Fraction parse_fraction(std::string_view text) {
  const auto fraction = read_fraction(text);
  if (!fraction || !fraction->is_valid()) {
    reject(text, "is not a fraction above 0 and up to 1", "write it as 1/4, 0.25 or 25%");
  }
  const std::int64_t common = std::gcd(fraction->numerator, fraction->denominator);
  return {fraction->numerator / common, fraction->denominator / common};
}

Compute parse_compute(std::string_view text) {
  const auto quantity = read_quantity(text);
  const bool is_percentage = quantity && (quantity->unit.empty() || quantity->unit == "%");
  const std::int64_t compute = is_percentage ? quantity->times(kWholeGpu / 100).value_or(0) : 0;
  if (compute < kWholeGpu / 100 || compute > kWholeGpu) {
    reject(text, "is not a percentage from 1 to 100", "write it as 25 or 25%");
  }
  return static_cast<Compute>(compute);
}

std::chrono::milliseconds parse_duration(std::string_view text) {
  constexpr std::pair<std::string_view, std::int64_t> kUnits[] = {
      {"ms", 1},       {"", 1000},       {"s", 1000},      {"m", 60'000},
      {"min", 60'000}, {"h", 3'600'000}, {"d", 86'400'000}};
  if (const auto quantity = read_quantity(text)) {
    for (const auto& [unit, milliseconds] : kUnits) {
      const auto length = quantity->times(milliseconds);
      if (unit == quantity->unit && length) return std::chrono::milliseconds(*length);
    }
  }
  reject(text, "is not a length of time", "write it as 500ms, 30s, 10m or 2h");
}

std::string format_size(Bytes size) {
  return size < 0 ? "-" + format_size(-size) : format_rounded(size, Round::kDown);
}

std::string format_need(Bytes size) { return format_rounded(size, Round::kUp); }

std::string spell_need(Bytes size) {
  std::string text = format_need(size);
  const std::size_t space = text.find(' ');
  return text.erase(space, 1).substr(0, space + 1);
}

std::string format_compute(Compute compute) { return format_hundredths(compute) + "%"; }

std::string format_duration(std::chrono::milliseconds length) {
  const std::int64_t seconds = length.count() / 1000;
  if (seconds < 1) return fmt::format("{}ms", length.count());
  if (seconds < 60) return format_hundredths(length.count() / 100 * 10) + "s";
  if (seconds < 3600) return fmt::format("{}m{:02}s", seconds / 60, seconds % 60);
  return fmt::format("{}h{:02}m", seconds / 3600, seconds / 60 % 60);
}

}  // namespace gpuslice
