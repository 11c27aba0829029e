// The many names and numbers of a GPU.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>

#include "machine/machine.h"

namespace sim {

std::array<uint8_t, 16> Machine::uuid_bytes(int gpu) const {
  std::array<uint8_t, 16> bytes{};
  uint64_t state = get(Knob::uuid_seed) * kMaxGpus + gpu + 1;
  if (is_instance(gpu)) state = ~(get(Knob::uuid_seed) << 32 | gpus[gpu].serial);
  for (uint8_t& byte : bytes) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    byte = state >> 56;
  }
  return bytes;
}

std::string Machine::uuid(int gpu) const {
  std::string text = is_instance(gpu) ? "MIG" : "GPU";
  for (int index = 0; const uint8_t byte : uuid_bytes(gpu)) {
    if (index == 0 || (index >= 4 && index <= 10 && index % 2 == 0)) text += '-';
    for (const int digit : {byte / 16, byte % 16}) text += "0123456789abcdef"[digit];
    ++index;
  }
  return text;
}

std::string Machine::pci_bus_id(int gpu, int domain_digits) const {
  char rest[16];
  std::snprintf(rest, sizeof rest, ":%02X:00.0", pci_bus(gpu));
  return std::string(domain_digits, '0') + rest;
}

std::vector<int> Machine::ordered(Knob order) const {
  std::vector<int> list(gpu_count);
  std::iota(list.begin(), list.end(), 0);
  if (choice(order) == "reversed") std::reverse(list.begin(), list.end());
  if (choice(order) == "rotated") std::rotate(list.begin(), list.begin() + 1, list.end());
  return list;
}

std::vector<int> Machine::cuda_order() const {
  std::vector<int> list = ordered(Knob::cuda_order);
  if (variable("CUDA_DEVICE_ORDER") == "PCI_BUS_ID") std::sort(list.begin(), list.end());
  std::vector<int> usable;
  for (const int gpu : list) {
    if (mig_mode(gpu) != MigMode::kOn) usable.push_back(gpu);
    std::ranges::copy(instances_of(gpu), std::back_inserter(usable));
  }
  return usable;
}

namespace {

bool is_uuid(std::string_view name) { return name.starts_with("GPU-") || name.starts_with("MIG-"); }

// What is left for one process of the devices that it may see.
std::vector<int> enumerate(const Machine& machine, const std::vector<int>& wanted) {
  const auto first = std::ranges::find_if(wanted, is_instance);
  if (first != wanted.end() && machine.choice(Knob::mig_visibility) == "one") return {*first};
  std::vector<int> kept;
  for (const int device : wanted) {
    const std::vector<int> sharers = machine.sharers_of(device);
    if (std::ranges::find_first_of(kept, sharers) == kept.end()) kept.push_back(device);
  }
  return kept;
}

}  // namespace

std::optional<int> find_gpu(const Machine& machine, const std::vector<int>& gpus,
                            std::string_view name) {
  if (const auto ordinal = parse_number(name)) {
    return *ordinal < std::ssize(gpus) ? std::optional(gpus[*ordinal]) : std::nullopt;
  }
  const auto named = [&](int gpu) { return machine.uuid(gpu).starts_with(name); };
  // A GPU's own UUID stands for its first instance.
  for (const int gpu : gpus) {
    if (is_instance(gpu) && machine.uuid(machine.board_of(gpu)) == name) return gpu;
  }
  if (!is_uuid(name) || std::count_if(gpus.begin(), gpus.end(), named) != 1) {
    return std::nullopt;
  }
  return *std::find_if(gpus.begin(), gpus.end(), named);
}

Visible apply_visible_devices(const Machine& machine, const std::vector<int>& gpus) {
  const char* value = std::getenv("CUDA_VISIBLE_DEVICES");
  if (value == nullptr) return {enumerate(machine, gpus)};
  Visible visible;
  const bool by_uuid = is_uuid(value);
  for (std::string_view rest = value; !rest.empty();) {
    std::string_view name = take_until(rest, ',');
    while (name.starts_with(' ')) name.remove_prefix(1);
    if (!by_uuid) name = name.substr(0, name.find_first_not_of("0123456789"));
    const auto gpu = find_gpu(machine, by_uuid ? gpus : enumerate(machine, gpus), name);
    visible.cut_short = !gpu || is_uuid(name) != by_uuid;
    if (!gpu || visible.cut_short) break;
    visible.repeated |= std::count(visible.gpus.begin(), visible.gpus.end(), *gpu) > 0;
    visible.gpus.push_back(*gpu);
  }
  visible.gpus = enumerate(machine, visible.gpus);
  return visible;
}

}  // namespace sim
