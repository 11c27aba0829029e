// The ledger file, byte for byte.
//
// Rules:
// - Fixed-width fields and no pointers. Any change to the layout changes kVersion.
// - Any process can be killed or stopped between any two instructions, so nothing here is a lock,
//   and no update needs two words to change together. In particular there is no stored total: a
//   job's use is the sum of its live slots.
// - Whether a slot's process lives is for the kernel to say, through the file locks in locks.h.
// - Every field can hold anything. Readers bound what they index with.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "ledger/suspension.h"
#include "ledger/terms.h"

namespace gpuslice::ledger {

inline constexpr std::uint64_t kVersion = 1;

// A slice's ledger is made by the agent and holds terms. A standalone one is for processes that
// take their limits from the environment. It starts as a file full of zeros, and its first terms,
// unsealed, have the limits of the latest process that came with any.
enum class Format : std::uint64_t {
  kSlice = 0x65'63'69'6c'73'67 | kVersion << 48,       // "gslice"
  kStandalone = 0x65'6e'6f'6c'61'67 | kVersion << 48,  // "galone"
};

// No GPU has this much memory, so a larger figure is damage.
inline constexpr std::uint64_t kMaxBytes = (std::uint64_t{1} << 48) - 1;

// Set in Slot::held while the figure includes a reservation that may yet be withdrawn.
inline constexpr std::uint64_t kUndecided = std::uint64_t{1} << 63;

// To the driver a gVisor sandbox is one process, which NVML lists under this PID, once for each of
// the sandbox's own. As Slot::nvml_pid it is only the claim of a container's first process.
inline constexpr std::uint32_t kSandboxPid = 1;

inline constexpr std::size_t kPacingSize = 256;

struct SealedTerms {
  Terms terms;
  std::uint64_t seal;
};

// How long launches have waited for credit or a turn, while the job had nothing on the GPU.
struct HeldTime {
  std::atomic<std::uint64_t> total_ns;
  std::atomic<std::int64_t> counted_to;  // on the monotonic clock
};

struct alignas(64) GpuRecord {
  // The sum of all charges ever made, modulo 2^64. Advancing it is what commits a reservation, and
  // how far it has moved bounds what the other processes can have taken since one last looked.
  std::atomic<std::uint64_t> turnover;
  std::atomic<std::uint64_t> peak_memory;
  std::atomic<std::uint64_t> refusals;
  std::atomic<std::uint64_t> context_size;  // 1 + the bytes of the last context measured, or 0
  // Standalone only: a hash of the GPU's UUID, or 0 if the record is free; and its latest limit.
  std::atomic<std::uint64_t> key;
  std::atomic<std::uint64_t> memory_limit;
  // The last refused allocation, and the cap under which it would have fitted. They are in what was
  // padding, so a ledger from before they were kept has zeros.
  std::atomic<std::uint64_t> refused_memory;
  std::atomic<std::uint64_t> needed_memory;
  alignas(64) std::atomic<std::uint64_t> busy_ns;
  HeldTime held;  // in what was padding, so a ledger from before it was kept has zeros
  alignas(64) std::array<std::byte, kPacingSize> pacing;  // the pacer's; starts as zeros
};

// One process. Only that process writes here, except that anyone may end a dead one's tenancy.
struct alignas(64) Slot {
  std::atomic<std::uint32_t> tenancy;  // odd while the slot counts; each tenant has a new value
  std::atomic<std::uint32_t> pulse;    // see pulse.h
  std::atomic<std::uint32_t> nvml_pid;
  std::atomic<std::uint32_t> context_mask;
  std::array<std::atomic<std::uint64_t>, kMaxGpus> held;
  // The estimate for a context that is being created. The agent counts it; the cap does not, since
  // a guess must not cost another process a legal allocation.
  std::array<std::atomic<std::uint32_t>, kMaxGpus> expected_mib;
  Presence presence;  // in what was padding
};

struct Head {
  std::atomic<Format> format;
  std::atomic<std::uint32_t> generation;  // the terms in force are terms[generation % 2]
  std::atomic<std::uint32_t> closed;
  std::atomic<std::uint32_t> slots_used;  // no slot from here on has ever had a tenant
  std::atomic<std::uint32_t> mps_failures;
  std::atomic<std::int32_t> last_mps_failure;
  std::atomic<std::uint32_t> order;  // an Order's word, and a futex; in what was padding
  std::array<SealedTerms, 2> terms;
  std::array<GpuRecord, kMaxGpus> gpus;
};

struct Layout {
  Head head;
  std::array<Slot, kMaxProcesses> slots;
};

static_assert(sizeof(GpuRecord) == 384 && sizeof(Slot) == 256 && sizeof(Head) == 9280);
static_assert(sizeof(Layout) == 271'424);
static_assert(std::atomic<std::uint64_t>::is_always_lock_free);

constexpr bool is_tenanted(std::uint32_t tenancy) { return tenancy % 2 == 1; }

constexpr std::size_t slot_offset(std::size_t slot) { return sizeof(Head) + slot * sizeof(Slot); }

// Whether the terms are within their bounds: counts, enumerations and terminated text.
bool is_well_formed(const Terms& terms);

SealedTerms seal(const Terms& terms, std::uint32_t generation);

// Whether these are the whole, well-formed terms that were written for that generation.
bool is_intact(const SealedTerms& sealed, std::uint32_t generation);

// A GpuRecord::key; never 0.
std::uint64_t key_of(const char* uuid);

}  // namespace gpuslice::ledger
