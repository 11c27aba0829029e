// MIG. A compute instance is a device with a number from kMaxGpus on, and has its own contexts and
// time. Those of one GPU instance draw on the same memory.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>

#include "machine/machine.h"

namespace sim {
namespace {

// As on an A100, a GPU has eight parts of memory and seven of compute, and half has three of those.
int slices_for(uint64_t memory, uint64_t whole) {
  const auto eighths = std::lround(8.0 * static_cast<double>(memory) / static_cast<double>(whole));
  return eighths > 4 ? kMigSlices : static_cast<int>(std::clamp(eighths, 1L, 3L));
}

[[noreturn]] void reject_layout(std::string_view text, const std::string& why) {
  throw std::runtime_error("mig cannot be '" + std::string(text) + "': " + why);
}

}  // namespace

MigLayout parse_mig_layout(std::string_view text, uint64_t gpu_memory) {
  if (text == "unsupported") return {MigMode::kUnsupported};
  if (text == "off") return {MigMode::kOff};
  MigLayout layout{MigMode::kOn};
  if (text == "none") return layout;
  uint64_t memory_taken = 0;
  int slices_taken = 0;
  int index = 0;
  std::string_view rest = text;
  do {
    std::string_view parts = take_until(rest, '+');
    const auto memory = static_cast<uint64_t>(parse_size(take_until(parts, ':')).value_or(-1));
    if (memory == UINT64_MAX) reject_layout(text, "write off, none, or 40GiB:1:2+20GiB+10GiB");
    if (memory == 0) {
      ++index;
      continue;
    }
    Instance instance{
        .memory = memory, .gpu_instance = index + 1, .gpu_slices = slices_for(memory, gpu_memory)};
    int left = instance.gpu_slices;
    do {
      const int64_t slices =
          parts.empty() ? left : parse_number(take_until(parts, ':')).value_or(0);
      if (slices == 0 || slices > left) {
        reject_layout(text, "a GPU instance of that size has " +
                                std::to_string(instance.gpu_slices) + " slices of compute");
      }
      instance.index = index++;
      left -= instance.slices = static_cast<int>(slices);
      layout.instances.push_back(instance);
      ++instance.compute_instance;
    } while (!parts.empty());
    memory_taken += memory;
    slices_taken += instance.gpu_slices;
  } while (!rest.empty());
  if (memory_taken > gpu_memory || slices_taken > kMigSlices || index > kMigSlices) {
    reject_layout(text, "that is more than the GPU has");
  }
  return layout;
}

std::vector<int> Machine::devices() const {
  std::vector<int> all(gpu_count);
  std::iota(all.begin(), all.end(), 0);
  for (int gpu = 0; gpu < gpu_count; ++gpu) {
    std::ranges::copy(instances_of(gpu), std::back_inserter(all));
  }
  return all;
}

std::vector<int> Machine::instances_of(int gpu) const {
  std::vector<int> found;
  for (int device = kMaxGpus; mig_mode(gpu) == MigMode::kOn && device < kMaxDevices; ++device) {
    if (exists(device) && board_of(device) == gpu) found.push_back(device);
  }
  std::ranges::sort(found, {}, [this](int device) { return instance(device).index; });
  return found;
}

std::vector<int> Machine::sharers_of(int device) const {
  std::vector<int> sharers = instances_of(board_of(device));
  if (!is_instance(device)) return sharers;
  std::erase_if(sharers, [&](int other) {
    return instance(other).gpu_instance != instance(device).gpu_instance;
  });
  return sharers;
}

int Machine::part_of(int device, int64_t whole) const {
  return static_cast<int>(is_instance(device) ? whole / kMigSlices * instance(device).slices
                                              : whole);
}

std::string Machine::name(int device) const {
  if (!is_instance(device)) return kGpuName;
  const Instance& mig = instance(device);
  const std::string part = mig.slices < mig.gpu_slices ? std::to_string(mig.slices) + "c." : "";
  return std::string(kGpuName) + " MIG " + part + std::to_string(mig.gpu_slices) + "g." +
         std::to_string((mig.memory + 1023 * kMiB) >> 30) + "gb";
}

bool Machine::is_in_use(int device) {
  return std::ranges::any_of(used_accounts(),
                             [&](const Account& account) { return account.is_on(device); });
}

void Machine::check_partition(int gpu, const MigLayout& layout) {
  std::vector<int> doomed = instances_of(gpu);
  std::erase_if(doomed,
                [&](int device) { return std::ranges::count(layout.instances, instance(device)); });
  if (layout.mode == MigMode::kOn) doomed.push_back(gpu);
  const auto any_in_use = [&] {
    return std::ranges::any_of(doomed, [this](int device) { return is_in_use(device); });
  };
  if (any_in_use() && (!settle() || any_in_use())) {
    throw std::runtime_error("mig: GPU " + std::to_string(gpu) + " is in use by another client");
  }
}

// A new instance takes the lowest free number, so NVML's handles are reused as a real driver's are.
void Machine::partition(int gpu, const MigLayout& layout) {
  std::vector<Instance> wanted = layout.instances;
  for (const int device : instances_of(gpu)) {
    if (std::erase(wanted, instance(device)) == 0) gpus[device].serial = 0;
  }
  int device = kMaxGpus;
  for (const Instance& made : wanted) {
    while (device < kMaxDevices && exists(device)) ++device;
    if (device == kMaxDevices) throw std::runtime_error("mig: the machine has too many instances");
    gpus[device].memory = made.memory;
    gpus[device].memory_peak = 0;
    gpus[device].board = gpu;
    gpus[device].instance = made;
    gpus[device].serial = ++instances_made;
  }
  set(Knob::mig, gpu, static_cast<int64_t>(layout.mode));
}

}  // namespace sim
