#include "quota/suspend/gate.h"

#include <dlfcn.h>

#include <cstring>
#include <string_view>

#include "quota/log.h"
#include "quota/pace/driver.h"
#include "quota/pace/page_file.h"
#include "quota/socket.h"
#include "quota/source.h"
#include "quota/suspend/doors.h"

namespace gpuslice::quota::gate {

using ledger::Hindrance;

// In the count of calls, or in a door: the next call must go by way of gpuslice_gate_attend.
constexpr std::uint32_t kAttention = 1U << 31;

struct Door {
  std::atomic<void*> function;
  std::atomic<std::uint32_t> attention;  // with the Hindrance that a call makes
  std::atomic<bool> is_work;
};
static_assert(sizeof(Door) == GPUSLICE_DOOR_SIZE &&
              offsetof(Door, attention) == GPUSLICE_DOOR_ATTENTION);

// Text in place, since a table of pointers would have to be relocated in every process.
constexpr char kForwarded[][56] = {
#define X(name) #name,
#include "quota/suspend/forwarded.inc"
#undef X
};

// doors.S has these names.
#pragma GCC visibility push(hidden)
extern "C" {
alignas(64) constinit std::atomic<std::uint32_t> gpuslice_gate_count = 0;
alignas(64) constinit std::array<Door, GPUSLICE_DOOR_COUNT> gpuslice_doors{};
constinit std::array<std::atomic<void*>, std::size(kForwarded)> gpuslice_forwarded_to{};
extern char gpuslice_door_stubs[][GPUSLICE_STUB_SIZE];
extern char gpuslice_forwarder_stubs[][GPUSLICE_STUB_SIZE];
void* gpuslice_gate_attend(const Door* door);
void* gpuslice_gate_bind(std::atomic<void*>* forwarded_to);
}
#pragma GCC visibility pop

namespace {

enum Position : std::uint32_t { kOpen, kShut, kBroken };

constinit std::atomic<std::uint32_t> position = kOpen;
constinit std::atomic<Hindrance> first_hindrance = Hindrance::kNone;
constinit std::atomic<pace::Nanos> worked_at = 0;
constinit std::atomic<ledger::Presence*> own_presence = nullptr;

constexpr auto kAsText = [](const char* text) { return std::string_view(text); };
static_assert(std::ranges::is_sorted(kForwarded, {}, kAsText));

bool has_any(std::string_view name, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts, [&](auto part) { return name.find(part) != name.npos; });
}

// By parts of names, so that the versions which later drivers add are known too.
Hindrance hindrance_from(std::string_view name) {
  if (has_any(name, {"AllocManaged", "GetManaged"})) return Hindrance::kManagedMemory;
  if (has_any(name, {"cuIpc"})) return Hindrance::kIpc;
  if (has_any(name, {"ShareableHandle", "PoolExport", "PoolImport", "HandleForAddressRange",
                     "cuImportExternal", "cuGraphics", "cuGLRegister"})) {
    return Hindrance::kSharedHandle;
  }
  if (has_any(name, {"cuMulticast"}) && !has_any(name, {"Get"})) return Hindrance::kMulticast;
  return Hindrance::kNone;
}

// A program that only asks how things stand, as a server's monitoring does, is still idle.
bool only_asks(std::string_view name) {
  return has_any(name, {"Get", "Query", "Current", "IsCapturing", "ElapsedTime", "TotalMem",
                        "ExchangeStreamCaptureMode"});
}

CUresult refuse_as_lost() { return CUDA_ERROR_DEVICE_UNAVAILABLE; }
CUresult refuse_as_missing() { return CUDA_ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND; }

void move_to(Position next) {
  position = next;
  if (next != kOpen) gpuslice_gate_count |= kAttention;
  if (next == kShut) return;
  if (ledger::Presence* presence = own_presence) presence->is_calling = 0;
  pace::wake_all(&position);
}

}  // namespace

bool is_wanted() { return source.is_suspendable(); }

void* guard(const char* name, void* function) {
  // The mover's own calls must pass a shut gate.
  if (function == nullptr || name[0] != 'c' || !is_wanted() || has_any(name, {"cuCheckpoint"})) {
    return function;
  }
  for (Door& door : gpuslice_doors) {
    void* found = door.function;
    if (found == nullptr && door.function.compare_exchange_strong(found, function)) {
      found = function;
    }
    if (found != function) continue;
    const auto hindrance = static_cast<std::uint32_t>(hindrance_from(name));
    if (hindrance != 0) door.attention = kAttention | hindrance;
    if (!only_asks(name)) door.is_work = true;
    return gpuslice_door_stubs[&door - gpuslice_doors.data()];
  }
  note(Hindrance::kUngated);
  return function;
}

void* forwarder_of(const char* name) {
  const auto* found = std::ranges::lower_bound(kForwarded, std::string_view(name), {}, kAsText);
  if (found == std::end(kForwarded) || std::strcmp(*found, name) != 0) return nullptr;
  return gpuslice_forwarder_stubs[found - kForwarded];
}

// A forwarder's first call. It goes on to what the program would have been bound to without this
// library, which may be another interposer.
void* gpuslice_gate_bind(std::atomic<void*>* forwarded_to) {
  const KeepErrno keep;
  const char* name = kForwarded[forwarded_to - gpuslice_forwarded_to.data()];
  void* function = real_dlsym()(RTLD_NEXT, name);
  if (function == nullptr) {
    dlerror();
    function = find_real(name, Loading::kIfNeeded);
  }
  if (function == nullptr) return reinterpret_cast<void*>(refuse_as_missing);
  return *forwarded_to = guard(name, function);
}

// The call has been counted in, and is again when this returns what it is to call.
void* gpuslice_gate_attend(const Door* door) {
  const KeepErrno keep;
  if (door->attention != 0) note(static_cast<Hindrance>(door->attention & ~kAttention));
  if (door->is_work) note_work();
  while (position == kShut) {
    --gpuslice_gate_count;
    call_for_room(*own_presence, position, kShut);
    ++gpuslice_gate_count;
  }
  if (position == kBroken) return reinterpret_cast<void*>(refuse_as_lost);
  if (door->is_work) {
    // If the gate has been shut since, others may slip in before this is put right. But this call
    // is counted all the while, so the mover waits for them too.
    gpuslice_gate_count &= ~kAttention;
    if (position != kOpen) gpuslice_gate_count |= kAttention;
  }
  return door->function;
}

void note(Hindrance hindrance) {
  Hindrance none = Hindrance::kNone;
  first_hindrance.compare_exchange_strong(none, hindrance);
  if (ledger::Presence* presence = own_presence) presence->hindrance = first_hindrance.load();
}

bool rest_if_shut() {
  if (position != kShut) return false;
  pace::sleep_on(&position, kShut, pace::monotonic_now() + 100 * pace::kMillisecond);
  return true;
}

void report_to(ledger::Presence& presence) {
  own_presence = &presence;
  presence.hindrance = first_hindrance.load();
  note_work();
}

void shut() { move_to(kShut); }
bool is_empty() { return gpuslice_gate_count == kAttention; }
void open() { move_to(kOpen); }
void break_down() { move_to(kBroken); }

// Reading a clock would cost a busy job too much. So the gate asks for attention whenever it is
// empty, the next call that is work takes that back, and only such a call reads the clock.
void measure_idleness() {
  if (std::uint32_t count = gpuslice_gate_count; (count & kAttention) == 0) {
    note_work();
    if (count == 0) gpuslice_gate_count.compare_exchange_strong(count, kAttention);
  }
  const pace::Nanos idle = pace::monotonic_now() - worked_at;
  own_presence.load()->idle_ms = std::clamp<pace::Nanos>(idle / pace::kMillisecond, 0, UINT32_MAX);
}

void note_work() {
  worked_at = pace::monotonic_now();
  if (ledger::Presence* presence = own_presence) presence->idle_ms = 0;
}

bool ring_agent() {
  return Socket(SOCK_STREAM).connect(source.path_in_slice(ledger::kPidSocket).data()) == 0;
}

void call_for_room(ledger::Presence& presence, const std::atomic<std::uint32_t>& word,
                   std::uint32_t value) {
  constexpr int kSecondsToWarn = 5;  // An agent that is restarted is back before that.
  bool rings = false;                // One thread does, for all.
  for (int unheard = 0; word == value;) {
    rings = presence.is_calling.exchange(1) == 0 || rings;
    if (rings && !ring_agent() && ++unheard == kSecondsToWarn) {
      log(Level::kWarning,
          "this job is suspended, and no agent is running to bring it back; start gpusliced, or "
          "run `gpuslice ls` if it starts on demand");
    }
    pace::sleep_on(&word, value, pace::monotonic_now() + pace::kSecond);
  }
  if (rings) presence.is_calling = 0;
}

void forked() {
  own_presence = nullptr;
  first_hindrance = Hindrance::kNone;
  position = kOpen;
  gpuslice_gate_count = 0;
}

}  // namespace gpuslice::quota::gate
