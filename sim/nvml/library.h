// The simulated libnvidia-ml.so.1: NVML's types, and the checks that every call begins with.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "machine/machine.h"

#define NVML_API extern "C" [[gnu::visibility("default")]]
// An export that is only another function under its name. To call one export from another would go
// through the loader, and so through a preload.
#define NVML_EXPORT(name, function, parameters, arguments) \
  NVML_API Return name parameters { return function arguments; }

namespace sim::nvml {

using Return = int;
constexpr Return kSuccess = 0, kUninitialized = 1, kInvalidArgument = 2, kNotSupported = 3,
                 kNoPermission = 4, kNotFound = 6, kInsufficientSize = 7, kDriverNotLoaded = 9,
                 kTimeout = 10, kFunctionNotFound = 13, kGpuIsLost = 15, kOperatingSystem = 17,
                 kVersionMismatch = 25, kUnknown = 999;

// A device's handle points to its index.
using Device = const int*;
Device device_handle(int gpu);

// Null unless NVML is initialised.
Machine* initialized_machine();

// Blocks for as long as the GPU's calls hang.
Return check_device(Device device);

// Runs `body(machine, gpu)` if the device can be asked and no pointer in `required` is null.
template <typename Body, typename... Pointers>
Return with_device(Device device, Body body, Pointers... required) {
  if (const Return refusal = check_device(device); refusal != kSuccess) return refusal;
  if (((required == nullptr) || ...)) return kInvalidArgument;
  return body(*initialized_machine(), *device);
}

// Stores `value(machine, gpu)`.
template <typename T, typename Value>
Return report(Device device, T* out, Value value) {
  const auto store = [&](Machine& machine, int gpu) {
    *out = value(machine, gpu);
    return kSuccess;
  };
  return with_device(device, store, out);
}

// The same two, for questions about the whole board. What an instance's handle answers is unknown.
template <typename Body, typename... Pointers>
Return with_board(Device device, Body body, Pointers... required) {
  const auto ask = [&](Machine& machine, int gpu) {
    const bool refuses =
        is_instance(gpu) && machine.choice(Knob::mig_other_queries, gpu) == "refused";
    return refuses ? kInvalidArgument : body(machine, machine.board_of(gpu));
  };
  return with_device(device, ask, required...);
}

template <typename T, typename Value>
Return report_of_board(Device device, T* out, Value value) {
  const auto store = [&](Machine& machine, int gpu) {
    *out = value(machine, gpu);
    return kSuccess;
  };
  return with_board(device, store, out);
}

// Whoever made the machine is its administrator, as root is.
inline bool is_privileged(const Machine& machine) {
  return geteuid() == 0 || geteuid() == machine.maker;
}

// What is on a GPU in MIG mode is asked of its instances, unless the caller has the privilege.
inline bool is_closed_parent(const Machine& machine, int gpu) {
  return !is_instance(gpu) && machine.mig_mode(gpu) == MigMode::kOn &&
         (!is_privileged(machine) || machine.choice(Knob::mig_parent_queries, gpu) == "denied");
}

template <typename Record>
Return copy_list(const std::vector<Record>& records, unsigned* count, Record* out) {
  const unsigned room = std::exchange(*count, records.size());
  if (records.empty()) return kSuccess;
  if (room < records.size() || out == nullptr) return kInsufficientSize;
  std::copy(records.begin(), records.end(), out);
  return kSuccess;
}

// What a caller puts in the first field of a structure that has versions.
template <typename Structure>
constexpr unsigned versioned(unsigned version) {
  return sizeof(Structure) | version << 24;
}

// With call_costs=real, keeps the processor busy for as long as a real driver does.
inline void spend(const Machine& machine, Nanos cost) {
  if (machine.get(Knob::call_costs) == 0) return;
  for (const Nanos end = now() + cost; now() < end;) {
  }
}

constexpr unsigned kNoInstance = 0xFFFFFFFF;  // The MIG instance of whatever is not in one.

}  // namespace sim::nvml
