// Sizes, fractions and times, as people write them. The parsers throw Error(kInvalid).
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace gpuslice {

// Signed, so that room which has been overdrawn is negative and not enormous.
using Bytes = std::int64_t;
inline constexpr Bytes kMiB = Bytes{1} << 20;
inline constexpr Bytes kGiB = Bytes{1} << 30;

// Hundredths of a percent of one GPU's compute.
using Compute = std::int32_t;
inline constexpr Compute kWholeGpu = 10'000;

// Above 0 and at most 1. Exact, so that three thirds make a whole.
struct Fraction {
  std::int64_t numerator = 1;
  std::int64_t denominator = 1;

  bool is_valid() const { return numerator > 0 && numerator <= denominator; }
  bool is_whole() const { return numerator == denominator; }
  std::int64_t of(std::int64_t amount) const;  // rounded down
  auto operator<=>(const Fraction&) const = default;
};

// "20G", "20gb", "20Gi", "20GiB", "1.5 G", "512M": binary in every spelling, and above zero.
Bytes parse_size(std::string_view text);
// "1/4", "0.25" or "25%".
Fraction parse_fraction(std::string_view text);
// "25" or "25%", from 1 to 100.
Compute parse_compute(std::string_view text);
// "500ms", "30s", "10m", "2h", "1d". A bare number is seconds.
std::chrono::milliseconds parse_duration(std::string_view text);

std::string format_size(Bytes size);                            // "3.91 GiB"
std::string format_compute(Compute compute);                    // "33.33%"
std::string format_duration(std::chrono::milliseconds length);  // "1h05m"

// format_size rounds down, so that what is shown as free can be asked for. This rounds up, so that
// what is shown as needed is enough.
std::string format_need(Bytes size);
// The same, as an option takes it: "3.92G".
std::string spell_need(Bytes size);

}  // namespace gpuslice
