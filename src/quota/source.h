// Where this process's limits come from, and the ledger that goes with them.
#pragma once

#include "abi/cuda.h"
#include "ledger/view.h"
#include "quota/runtime.h"

namespace gpuslice::quota {

enum class Origin {
  kNone,  // nothing limits this process
  kSlice,
  kHami,
};

// The directory of the slice that this process is in, or null. That slice may have ended.
const char* slice_directory();

// There is one, and a forked child inherits it without the slot. Failures are explained on stderr.
class Source {
 public:
  // Looks for limits and opens their ledger, unless that has been done. Only success is remembered.
  [[nodiscard]] CUresult open();

  [[nodiscard]] CUresult join();
  void leave();

  // For HAMi's variables, the GPUs are not filled in.
  [[nodiscard]] CUresult read_terms(ledger::Terms& terms);

  // Says on stderr what is wrong with the ledger, and returns the error that goes with it.
  CUresult explain(ledger::Status status) const;

  // Whether the process is in a slice that may be suspended. It needs no open ledger and reports
  // nothing, and its first answer stands. That must come before join().
  bool is_suspendable();

  Origin origin() const { return origin_; }
  ledger::View& view() { return view_; }

  // The path of an entry in the slice's directory.
  ledger::Text<PATH_MAX> path_in_slice(const char* name) const;

 private:
  CUresult explain(ledger::Status status, const char* path) const;
  void follow_forks();

  Lock lock_;  // also held across fork()
  bool follows_forks_ = false;
  std::atomic<bool> has_peeked_ = false;
  bool is_suspendable_ = false;
  std::atomic<Origin> origin_ = Origin::kNone;
  ledger::View view_;
};

extern constinit Source source;

// The cap on a GPU. A job that has its GPUs whole has none: the driver refuses it what the card
// cannot give, and lets it page managed memory.
inline std::uint64_t cap_on(const ledger::Terms& terms, std::size_t gpu) {
  return terms.is_whole() ? ledger::kUncapped : terms.gpus[gpu].memory_limit;
}

// The terms in force, kept up to date with the agent's changes. Thread-safe.
class LiveTerms {
 public:
  explicit LiveTerms(const ledger::Terms& first) : first_(first) {}

  // The reference stays good, and what it refers to never changes.
  const ledger::Terms& get() {
    if (generation_.load(std::memory_order_relaxed) != seen_.load(std::memory_order_acquire)) {
      [[unlikely]] { reread(); }
    }
    return *current_.load(std::memory_order_acquire);
  }

  // Whether the last get() found damage, and returned the last good terms instead.
  bool is_damaged() const { return damaged_.load(std::memory_order_relaxed); }

 private:
  [[gnu::cold]] void reread();

  const std::atomic<std::uint32_t>& generation_ = source.view().head().generation;
  std::atomic<std::uint64_t> seen_ = UINT64_MAX;
  std::atomic<const ledger::Terms*> current_ = &first_;
  std::atomic<bool> damaged_ = false;
  Lock lock_;
  ledger::Terms first_;
};

}  // namespace gpuslice::quota
