#include <fmt/core.h>

#include <algorithm>
#include <stdexcept>

#include "launcher/commands.h"

namespace sim {
namespace {

struct Setting {
  Knob knob;
  std::optional<int64_t> gpu;
  int64_t value;
  std::vector<MigLayout> layouts;  // For `mig`, by GPU.
};

std::vector<MigLayout> parse_layouts(Machine& machine, std::optional<int64_t> only,
                                     std::string_view text) {
  std::vector<MigLayout> layouts(machine.gpu_count);
  for (int gpu = 0; gpu < machine.gpu_count; ++gpu) {
    if (only.value_or(gpu) != gpu) continue;
    layouts[gpu] = parse_mig_layout(text, machine.gpus[gpu].memory);
    machine.check_partition(gpu, layouts[gpu]);
  }
  return layouts;
}

Setting parse_setting(Machine& machine, std::string_view text) {
  std::string_view index = take_until(text, '=');
  const std::string_view name = take_until(index, '.');
  const auto* spec = std::find_if(std::begin(kKnobs), std::end(kKnobs),
                                  [&](const KnobSpec& knob) { return knob.name == name; });
  if (spec == std::end(kKnobs)) {
    throw std::runtime_error(fmt::format("no knob is called '{}'; see `gpuslice-sim knobs`", name));
  }
  const auto gpu = parse_number(index);
  if (!index.empty() && gpu.value_or(kMaxGpus) >= machine.gpu_count) {
    throw std::runtime_error(fmt::format("{}: the machine has no GPU '{}'", name, index));
  }
  if (spec->kind == "LAYOUT") return {Knob::mig, gpu, 0, parse_layouts(machine, gpu, text)};
  const auto value = spec->parse(text);
  if (!value) {
    const char* hint = spec->kind == "SIZE"   ? " (with a unit: B, K, M, G or T)"
                       : spec->kind == "TIME" ? " (with a unit: ns, us, ms or s)"
                                              : "";
    throw std::runtime_error(fmt::format("{} takes {}{}, not '{}'", name, spec->kind, hint, text));
  }
  return {static_cast<Knob>(spec - kKnobs), gpu, *value};
}

void apply(Machine& machine, Knob knob, int gpu, int64_t value) {
  machine.set(knob, gpu, value);
  if (knob == Knob::xid && value != 0) machine.raise_xid(gpu, value);
  if (knob != Knob::mps_fault || value == 0) return;
  for (const Account& server : machine.used_accounts()) {
    for (const int device : machine.devices()) {
      if (machine.board_of(device) == gpu && server.is(Role::kMpsServer) && server.is_on(device)) {
        machine.fault_server(server.id, device);
      }
    }
  }
}

}  // namespace

void apply_settings(Machine& machine, const std::vector<std::string>& settings) {
  std::vector<Setting> parsed;
  parsed.reserve(settings.size());
  for (const std::string& text : settings) parsed.push_back(parse_setting(machine, text));
  for (const auto& [knob, only, value, layouts] : parsed) {
    for (int gpu = 0; gpu < machine.gpu_count; ++gpu) {
      if (only.value_or(gpu) != gpu) continue;
      knob == Knob::mig ? machine.partition(gpu, layouts[gpu]) : apply(machine, knob, gpu, value);
    }
  }
}

}  // namespace sim
