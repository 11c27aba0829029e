// The ledger between real processes, with no driver.

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <functional>
#include <random>
#include <vector>

#include "ledger/account.h"
#include "ledger/agent_side.h"
#include "ledger/locks.h"

namespace gpuslice::ledger {
namespace {

constexpr std::uint64_t kLimit = 1000;

Terms terms_with(std::uint64_t limit) {
  return {
      .name = {"test"}, .mode = Mode::kIsolated, .gpu_count = 1, .gpus = {{{{"GPU-0"}, limit}}}};
}

class LedgerTest : public testing::Test {
 protected:
  void SetUp() override {
    fd_ = mkstemp(path_.data());
    ASSERT_EQ(create(fd_, terms_with(kLimit)), 0);
  }

  void TearDown() override {
    while (!children_.empty()) end(children_.back());
    close(fd_);
    unlink(path_.c_str());
  }

  // A process that joins, runs `work`, and stops itself.
  pid_t start(const std::function<void(View&, Account&)>& work) {
    const pid_t child = fork();
    if (child == 0) {
      View view;
      if (view.open(path_.c_str(), Format::kSlice) != Status::kOk) _exit(100);
      if (const Status status = view.join(); status != Status::kOk) _exit(static_cast<int>(status));
      view.settle();
      Account account(view, 0);
      work(view, account);
      for (;;) raise(SIGSTOP);
    }
    children_.push_back(child);
    return child;
  }

  pid_t start_holding(std::uint64_t bytes) {
    const pid_t child = start([=](View&, Account& account) { account.force(bytes); });
    EXPECT_TRUE(WIFSTOPPED(await(child)));
    return child;
  }

  int await(pid_t child) {
    int status = 0;
    waitpid(child, &status, WUNTRACED);
    if (!WIFSTOPPED(status)) std::erase(children_, child);
    return status;
  }

  void end(pid_t child) {
    kill(child, SIGKILL);
    while (WIFSTOPPED(await(child))) {
    }
  }

  Status joining() {
    const pid_t child = start([](View&, Account&) { _exit(0); });
    return static_cast<Status>(WEXITSTATUS(await(child)));
  }

  // What a newcomer is told when it asks for that much.
  Verdict asking(std::uint64_t bytes) {
    const pid_t child = start(
        [=](View&, Account& account) { _exit(static_cast<int>(account.reserve(bytes, kLimit))); });
    return static_cast<Verdict>(WEXITSTATUS(await(child)));
  }

  Usage usage() { return read(fd_, std::span<ProcessUsage, kMaxProcesses>(processes_)); }

  std::string path_ = testing::TempDir() + "ledger-XXXXXX";
  int fd_ = -1;
  std::vector<pid_t> children_;
  std::vector<ProcessUsage> processes_{kMaxProcesses};
};

TEST_F(LedgerTest, OneLimitCoversAllProcesses) {
  start_holding(600);
  EXPECT_EQ(asking(401), Verdict::kRefused);
  EXPECT_EQ(asking(400), Verdict::kGranted);
  EXPECT_EQ(asking(UINT64_MAX), Verdict::kRefused);
}

TEST_F(LedgerTest, TheKernelNamesEachProcessAndItsChargeEndsWithIt) {
  const pid_t first = start_holding(600);
  const pid_t second = start_holding(100);
  EXPECT_EQ(usage().gpus[0].memory, 700);
  EXPECT_EQ(processes_[0].pid, first);
  EXPECT_EQ(processes_[1].pid, second);
  end(first);
  EXPECT_EQ(usage().process_count, 1);
  EXPECT_EQ(usage().gpus[0].memory, 100);
  EXPECT_EQ(asking(900), Verdict::kGranted);
}

TEST_F(LedgerTest, AChargeEndsAtExec) {
  const pid_t child = start([](View&, Account& account) {
    account.force(kLimit);
    execlp("sh", "sh", "-c", "kill -STOP $$", nullptr);
  });
  ASSERT_TRUE(WIFSTOPPED(await(child)));
  EXPECT_EQ(usage().process_count, 0);
  EXPECT_EQ(asking(kLimit), Verdict::kGranted);
}

TEST_F(LedgerTest, AForkedChildDoesNotKeepItsParentsCharge) {
  std::array<int, 2> lifeline{};
  ASSERT_EQ(pipe(lifeline.data()), 0);
  const pid_t parent = start([&](View&, Account& account) {
    account.force(kLimit);
    close(lifeline[1]);
    char nothing = 0;
    if (fork() == 0) _exit(static_cast<int>(::read(lifeline[0], &nothing, 1)));
  });
  await(parent);
  end(parent);
  EXPECT_EQ(asking(kLimit), Verdict::kGranted);
  close(lifeline[0]);
  close(lifeline[1]);
}

TEST_F(LedgerTest, AProcessThatClosesItsDescriptorsStillSeesTheOthers) {
  start_holding(600);
  const pid_t child = start([](View&, Account& account) {
    const int other = open("/dev/null", O_RDWR);
    if (other < 0) _exit(1);
    for (int fd = 3; fd < 64; ++fd) dup2(other, fd);
    account.force(100);
    if (account.reserve(301, kLimit) != Verdict::kRefused) _exit(1);
  });
  ASSERT_TRUE(WIFSTOPPED(await(child)));
  EXPECT_EQ(usage().gpus[0].memory, 700);
  EXPECT_EQ(processes_[1].pid, child);
}

// Steps a process through a reservation and a refund, and stops and kills it at each instruction.
TEST_F(LedgerTest, NoInstructionIsABadOneToStopOrDieAt) {
  start_holding(100);
  bool has_finished = false;
  int steps = 0;
  for (; !has_finished; ++steps) {
    const pid_t victim = start([](View&, Account& account) {
      std::ignore = account.reserve(0, kLimit);
      if (ptrace(PTRACE_TRACEME, 0, nullptr, nullptr) != 0) _exit(1);
      const pid_t self = getpid();
      kill(self, SIGUSR1);
      if (account.reserve(500, kLimit) == Verdict::kGranted) account.refund(500);
      kill(self, SIGUSR1);
    });
    if (!WIFSTOPPED(await(victim))) GTEST_SKIP() << "ptrace is not allowed here";
    for (int step = 0; step < steps && !has_finished; ++step) {
      ptrace(PTRACE_SINGLESTEP, victim, nullptr, nullptr);
      siginfo_t stop{};
      await(victim);
      ptrace(PTRACE_GETSIGINFO, victim, nullptr, &stop);
      has_finished = stop.si_signo != SIGTRAP;
    }
    ASSERT_EQ(asking(400), Verdict::kGranted) << "stopped after " << steps;
    end(victim);
    ASSERT_EQ(asking(900), Verdict::kGranted) << "killed after " << steps;
    ASSERT_EQ(asking(901), Verdict::kRefused) << "killed after " << steps;
  }
  EXPECT_GT(steps, 20);
}

TEST_F(LedgerTest, AProcessStoppedAsItJoinsDoesNotReviveTheSlotsLastTenant) {
  start_holding(100);
  for (int stops = 0, status = 0; stops == 0 || WSTOPSIG(status) != SIGUSR1; ++stops) {
    end(start_holding(900));
    const pid_t joiner = fork();
    if (joiner == 0) {
      View view;
      std::ignore = view.open(path_.c_str(), Format::kSlice);
      if (ptrace(PTRACE_TRACEME, 0, nullptr, nullptr) != 0) _exit(1);
      raise(SIGUSR2);
      std::ignore = view.join();
      raise(SIGUSR1);
    }
    children_.push_back(joiner);
    if (!WIFSTOPPED(await(joiner))) GTEST_SKIP() << "ptrace is not allowed here";
    for (int stop = 0; stop < stops; ++stop) {
      ptrace(PTRACE_SYSCALL, joiner, nullptr, nullptr);
      status = await(joiner);
    }
    ASSERT_EQ(usage().gpus[0].memory, 100) << "at system call stop " << stops;
    end(joiner);
  }
}

TEST_F(LedgerTest, RacingProcessesNeverHoldMoreThanTheLimit) {
  struct Shared {
    std::atomic<std::uint64_t> held, grants, refusals;
  };
  auto* shared = static_cast<Shared*>(
      mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  for (unsigned seed = 0; seed < 4; ++seed) {
    start([=](View&, Account& account) {
      std::minstd_rand random(seed + 1);
      while (shared->grants < 100'000 || shared->refusals < 1000) {
        const std::uint64_t bytes = 1 + random() % 700;
        if (account.reserve(bytes, kLimit) != Verdict::kGranted) {
          ++shared->refusals;
          continue;
        }
        if (shared->held.fetch_add(bytes) + bytes > kLimit) _exit(1);
        ++shared->grants;
        shared->held -= bytes;
        account.refund(bytes);
      }
    });
  }
  for (const pid_t child : std::vector(children_)) EXPECT_TRUE(WIFSTOPPED(await(child)));
  EXPECT_EQ(usage().gpus[0].memory, 0);
  munmap(shared, sizeof(Shared));
}

TEST_F(LedgerTest, AJobCanHave1024ProcessesAndNoMore) {
  for (std::size_t count = 0; count < kMaxProcesses; ++count) {
    start_holding(count == 1023 ? 600 : 0);
  }
  EXPECT_EQ(usage().process_count, kMaxProcesses);
  EXPECT_EQ(joining(), Status::kFull);
  end(children_[7]);
  EXPECT_EQ(asking(401), Verdict::kRefused);
  EXPECT_EQ(asking(400), Verdict::kGranted);
}

TEST_F(LedgerTest, ClosingWaitsForTheLastProcessAndThenKeepsOthersOut) {
  const pid_t child = start_holding(1);
  EXPECT_FALSE(close_if_unused(fd_));
  EXPECT_EQ(joining(), Status::kOk);
  end(child);
  EXPECT_TRUE(close_if_unused(fd_));
  EXPECT_EQ(joining(), Status::kClosed);
  EXPECT_TRUE(close_if_unused(fd_));
}

TEST_F(LedgerTest, AProcessThatArrivesDuringTheClosingIsToldSo) {
  ASSERT_TRUE(set_lock(fd_, F_SETLK, F_WRLCK, slot_bytes(0, kClosingSlot + 1)));
  EXPECT_EQ(joining(), Status::kClosed);
}

TEST_F(LedgerTest, PulsesLeftByARebootDoNotCount) {
  const Slot ghost{.tenancy = 1, .pulse = 1234, .held = {kLimit}};
  const std::uint32_t slots_used = 6;
  ASSERT_GT(pwrite(fd_, &ghost, sizeof ghost, slot_offset(5)), 0);
  ASSERT_GT(pwrite(fd_, &slots_used, sizeof slots_used, offsetof(Head, slots_used)), 0);
  const pid_t child = start([](View&, Account& account) { _exit(account.job_total() != 0); });
  EXPECT_EQ(await(child), 0);
}

TEST_F(LedgerTest, AReaderSeesWholeTermsWhileTheyChangeAndTheWriterIsKilled) {
  View view;
  ASSERT_EQ(view.open(path_.c_str(), Format::kSlice), Status::kOk);
  for (int round = 0; round < 20; ++round) {
    const std::uint32_t first = view.head().generation;
    const pid_t writer = start([&](View&, Account&) {
      for (std::uint64_t limit = 1; update(fd_, terms_with(limit)) == 0; ++limit) {
      }
    });
    Terms terms;
    while (view.head().generation - first < 50) ASSERT_TRUE(view.read_terms(terms));
    end(writer);
    ASSERT_TRUE(view.read_terms(terms));
  }
}

TEST_F(LedgerTest, BadTermsAreNotWritten) {
  Terms other_gpu = terms_with(1);
  other_gpu.gpus[0].uuid = {"GPU-1"};
  EXPECT_EQ(update(fd_, other_gpu), EINVAL);
  Terms endless_name = terms_with(1);
  endless_name.name.fill('x');
  EXPECT_EQ(update(fd_, endless_name), EINVAL);
}

TEST_F(LedgerTest, EveryByteOfTheTermsIsSealed) {
  View view;
  ASSERT_EQ(view.open(path_.c_str(), Format::kSlice), Status::kOk);
  auto* bytes = reinterpret_cast<unsigned char*>(view.head().terms.data());
  Terms terms;
  for (std::size_t offset = 0; offset < sizeof(SealedTerms); ++offset) {
    bytes[offset] ^= 1;
    ASSERT_FALSE(view.read_terms(terms)) << offset;
    ASSERT_FALSE(usage().intact) << offset;
    bytes[offset] ^= 1;
  }
  EXPECT_TRUE(usage().intact);
}

TEST_F(LedgerTest, NoDamageCrashesAnybodyOrGrantsMoreThanTheLimit) {
  const pid_t holder = start_holding(600);
  std::vector<unsigned char> good(slot_offset(4));
  ASSERT_GT(pread(fd_, good.data(), good.size(), 0), 0);
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    std::vector bad = good;
    const std::size_t begin = round % 2 == 0   ? random() % bad.size()
                              : round % 4 == 1 ? random() % 32
                                               : slot_offset(0);
    const std::size_t size = std::min<std::size_t>(bad.size() - begin, 1 + random() % 600);
    std::generate_n(&bad[begin], size, [&] { return round % 3 == 0 ? 0 : random(); });
    ASSERT_GT(pwrite(fd_, bad.data(), bad.size(), 0), 0);

    const int status = await(start([](View& view, Account& account) {
      Terms terms;
      if (!view.read_terms(terms)) _exit(0);
      std::uint64_t granted = 0;
      while (account.reserve(100, terms.gpus[0].memory_limit) == Verdict::kGranted &&
             granted <= kLimit) {
        granted += 100;
      }
      _exit(granted > kLimit ? 200 : 0);
    }));
    ASSERT_TRUE(WIFEXITED(status) && WEXITSTATUS(status) != 200) << round;
    ASSERT_EQ(usage().process_count, 1);
    ASSERT_EQ(processes_[0].pid, holder);
  }
}

TEST_F(LedgerTest, TheAgentSurvivesTruncationAndCanStillClose) {
  const pid_t child = start_holding(600);
  ASSERT_EQ(ftruncate(fd_, 0), 0);
  const Usage found = usage();
  EXPECT_FALSE(found.intact);
  EXPECT_EQ(found.process_count, 1);
  EXPECT_NE(update(fd_, terms_with(1)), 0);
  EXPECT_FALSE(close_if_unused(fd_));
  end(child);
  EXPECT_TRUE(close_if_unused(fd_));
}

}  // namespace
}  // namespace gpuslice::ledger
