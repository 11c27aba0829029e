// The turn page as a file, and sleeping until its bell is rung.
#pragma once

#include <sys/types.h>

#include "ledger/terms.h"
#include "quota/pace/turn_page.h"

namespace gpuslice::quota::pace {

// Sleeps until `deadline`, or a wake of the futex, unless it no longer holds `value`. False if the
// word cannot be read. `group` picks which wakes count.
bool sleep_on(const void* futex, std::uint32_t value, Nanos deadline, std::uint32_t group = 0);
void wake_all(const void* futex, std::uint32_t group = 0);

// Open for the life of the process. Without a file it acts as an empty page. Reads and writes are
// for one thread at a time; sleeping and waking are thread-safe.
class PageFile final : public PageStore {
 public:
  // Opens the agent's page or, with no agent, finds or makes one. Warns if it cannot.
  PageFile(const ledger::Terms& terms, const char* uuid);

  void read(std::span<std::byte> from_start) override;
  void write(std::size_t offset, std::span<const std::byte> bytes) override;
  void wake(std::uint32_t job) override {
    if (bell_ != nullptr) wake_all(bell_, job);
  }

  // Until `deadline` or, given the bell's last value, until it is rung for this job.
  void sleep(std::uint32_t bell, std::uint32_t job, Nanos deadline) const {
    if (bell_ != nullptr && sleep_on(bell_, bell, deadline, job)) return;
    const std::uint32_t silent = 0;
    sleep_on(&silent, silent, deadline);
  }

 private:
  bool is_still_open();

  int fd_ = -1;
  std::pair<dev_t, ino_t> identity_;
  // Only the kernel ever looks through this mapping: where we would get SIGBUS, it gets EFAULT.
  const void* bell_ = nullptr;
};

}  // namespace gpuslice::quota::pace
