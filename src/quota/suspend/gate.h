// The gate in front of the driver, in a job that may be suspended.
//
// A call that enters a checkpointed driver sleeps there, and nobody learns that it is waiting. So
// in such a job every address of the driver's that a hook or the program gets is that of a *door*
// instead: a stub that counts the call in, looks whether the gate is shut, and counts the call out.
// Once the gate is shut and the count is zero, no call is in the driver and none can enter.
// In any other job there are no doors. docs/internals/suspending.md has the whole.
#pragma once

#include "ledger/suspension.h"
#include "quota/pace/units.h"

namespace gpuslice::quota::gate {

// Whether this process is in a slice that may be suspended. The first answer stands.
bool is_wanted();

// What to call in place of `function`, which is the driver's `name`: its door, or else itself.
void* guard(const char* name, void* function);

// The library's export for a function that it does not hook, or null. These are there so that a
// program which is linked to the driver comes through the doors too.
void* forwarder_of(const char* name);

// For what a function's name does not tell.
void note(ledger::Hindrance hindrance);

// For a thread of the library's own, which must not be taken for the program. If the gate is shut,
// waits a little and returns true.
bool rest_if_shut();

// The rest are for the mover.

// From now on the gate says in `presence` what it sees.
void report_to(ledger::Presence& presence);

void shut();
bool is_empty();  // of calls
void open();
// Every call fails from now on, those that wait too.
void break_down();

// Brings Presence::idle_ms up to date. Call it several times a second.
void measure_idleness();
void note_work();

// Tells the agent to look at the ledger. False if none is listening.
bool ring_agent();
// Says that a call is waiting, and returns once `word` no longer holds `value`.
void call_for_room(ledger::Presence& presence, const std::atomic<std::uint32_t>& word,
                   std::uint32_t value);

// In the child of a fork. Async-signal-safe.
void forked();

}  // namespace gpuslice::quota::gate
