// The calls that work before cuInit.
#include <cstring>
#include <span>
#include <string_view>

#include "cuda/entry.h"
#include "machine/machine.h"

// The linker's names for the bounds of a section.
extern const sim::cuda::EntryPoint kFirstEntry[] asm("__start_entry_points");
extern const sim::cuda::EntryPoint kEndOfEntries[] asm("__stop_entry_points");

namespace sim::cuda {
namespace {

enum Outcome : uint8_t { kFound, kNoSuchSymbol, kVersionTooOld };

int driver_version() {
  const Machine* machine = Machine::find();
  return machine != nullptr ? static_cast<int>(machine->get(Knob::driver_version)) : 13020;
}

bool driver_has(const EntryPoint& entry) {
  // Driver 595 gives these to callers of 13010, although driver 590 does not have them. It treats
  // the last in the same way, which driver 575 lacks.
  const std::string_view symbol = entry.symbol;
  const bool of_595 =
      symbol.starts_with("cuLaunchHostFunc_v2") || symbol.find("ToCig") != symbol.npos;
  return (of_595 ? 13020 : symbol == "cuGreenCtxGetId" ? 13000 : entry.since) <= driver_version();
}

struct Variant {
  explicit Variant(std::string_view symbol)
      : name(symbol.substr(0, symbol.find('_'))),
        per_thread(symbol.ends_with("_ptsz") || symbol.ends_with("_ptds")) {}

  std::string_view name;
  bool per_thread;
};

// The newest variant that the version allows. A name that has per-thread variants gives only those
// to a caller who asks for them.
Outcome look_up(std::string_view name, int version, bool per_thread, const void** out) {
  const EntryPoint* newest[2] = {};
  bool exists[2] = {};
  for (const EntryPoint& entry : std::span(+kFirstEntry, +kEndOfEntries)) {
    if (std::strncmp(entry.symbol, name.data(), name.size()) != 0) continue;
    const Variant variant(entry.symbol);
    if (variant.name != name || !driver_has(entry)) continue;
    exists[variant.per_thread] = true;
    const EntryPoint*& best = newest[variant.per_thread];
    if (entry.since <= version && (best == nullptr || entry.since > best->since)) best = &entry;
  }
  const EntryPoint* chosen = newest[per_thread && exists[1]];
  *out = chosen != nullptr ? chosen->address : nullptr;
  if (chosen != nullptr) return kFound;
  return exists[0] ? kVersionTooOld : kNoSuchSymbol;
}

}  // namespace

ENTRY(cuGetProcAddress_v2, 12000,
      (const char* name, const void** out, int version, uint64_t flags, int* status)) {
  const bool too_new = version > driver_version() && driver_version() >= 13000;
  if (name == nullptr || out == nullptr || flags > 3 || too_new) return kInvalidValue;
  const Outcome outcome = look_up(name, version, (flags & 2) != 0, out);
  if (status != nullptr) *status = outcome;
  return kSuccess;
}

ENTRY(cuGetProcAddress, 11030, (const char* name, const void** out, int version, uint64_t flags)) {
  if (out == nullptr) return kInvalidValue;
  const void* address = nullptr;
  const Result result = cuGetProcAddress_v2(name, &address, version, flags, nullptr);
  if (result != kSuccess) return result;
  if (address == nullptr) return kNotFound;
  *out = address;
  return kSuccess;
}

ENTRY(cuDriverGetVersion, 2020, (int* out)) {
  if (out == nullptr) return kInvalidValue;
  *out = driver_version();
  return kSuccess;
}

// The tables are NVIDIA's secret, which is why NVIDIA's own CUDA runtime cannot run here.
ENTRY(cuGetExportTable, 3000, (const void** /*table*/, const void* /*id*/)) {
  return kNotSupported;
}

static Result describe(Result result, const char** out, bool by_name) {
  if (out == nullptr) return kInvalidValue;
  *out = nullptr;
#define X(constant, value, name, description) \
  if (result == (constant)) *out = by_name ? "CUDA_" name : (description);
  SIM_RESULTS(X)
#undef X
  return *out != nullptr ? kSuccess : kInvalidValue;
}

ENTRY(cuGetErrorName, 6000, (Result result, const char** out)) {
  return describe(result, out, true);
}

ENTRY(cuGetErrorString, 6000, (Result result, const char** out)) {
  return describe(result, out, false);
}

}  // namespace sim::cuda
