// Everything about a simulated machine that can be varied: its costs, its faults, and each answer
// of NVIDIA's that no document or transcript confirms. Every knob has a value for each GPU; one
// that concerns the whole machine is read from GPU 0.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "machine/gpu_knobs.h"
#include "machine/hardware_knobs.h"
#include "machine/mps_knobs.h"
#include "machine/nvml_knobs.h"

// X(name, kind, default, meaning). A kind is SIZE, TIME, NUMBER, LAYOUT, or choices between bars.
#define SIM_KNOBS(X) SIM_GPU_KNOBS(X) SIM_HARDWARE_KNOBS(X) SIM_NVML_KNOBS(X) SIM_MPS_KNOBS(X)

namespace sim {

enum class Knob : uint8_t {
#define X(name, ...) name,
  SIM_KNOBS(X)
#undef X
};

struct KnobSpec {
  std::string_view name, kind, initial, meaning;

  std::optional<int64_t> parse(std::string_view text) const;
  // The choice with that number, or nothing past the last.
  std::string_view choice(int64_t value) const;
};

inline constexpr KnobSpec kKnobs[] = {
#define X(name, ...) {#name, __VA_ARGS__},
    SIM_KNOBS(X)
#undef X
};

// "1.5G", "512 MiB", "100B" or "0". Every unit is binary.
std::optional<int64_t> parse_size(std::string_view text);
// "50us", "1.5s" or "0", in nanoseconds.
std::optional<int64_t> parse_time(std::string_view text);
// Decimal digits and nothing else.
std::optional<int64_t> parse_number(std::string_view text);
// Removes and returns what comes before the next separator, which is dropped.
std::string_view take_until(std::string_view& text, char separator);

}  // namespace sim
