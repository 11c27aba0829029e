// The files that a running job shares stay readable, as release 0.1.0 wrote them.
//
// tests/upgrade/write_samples.py says what the job had done. The times and PIDs are the samples'.
#include <gtest/gtest.h>

#include <cstring>

#include "base/error.h"
#include "base/units.h"
#include "ledger/account.h"
#include "ledger/agent_side.h"
#include "ledger/locks.h"
#include "quota/pace/account.h"
#include "quota/pace/turn_page.h"
#include "samples.h"

namespace gpuslice {
namespace {

namespace pace = quota::pace;

constexpr const char* kGpu = "GPU-6c82a562-cb80-8d10-d632-be89c8513ebf";
constexpr std::uint64_t kContext = 300 * kMiB;
constexpr std::uint64_t kHeld = kContext + kGiB;

// A copy of a ledger, in which the one process that it lists still seems to live.
class OldLedger {
 public:
  explicit OldLedger(const std::string& name) {
    write_all(file_.get(), sample(name), name);
    EXPECT_EQ(ftruncate(file_.get(), 271'424), 0);  // The samples lack the zeros at their ends.
    EXPECT_TRUE(ledger::set_lock(process_.get(), F_OFD_SETLK, F_WRLCK, {0, 2}));
  }

  ~OldLedger() { unlink(path_.c_str()); }

  int fd() const { return file_.get(); }
  const char* path() const { return path_.c_str(); }

 private:
  std::string path_ = testing::TempDir() + "ledger.XXXXXX";
  Fd file_{mkstemp(path_.data())};
  Fd process_ = open_file(path_, O_RDWR);
};

void expect_room_for_exactly(ledger::View& view, std::uint64_t limit) {
  ASSERT_EQ(view.join(), ledger::Status::kOk);
  ledger::Account account(view, 0);
  EXPECT_EQ(account.reserve(limit - kHeld + 1, limit), ledger::Verdict::kRefused);
  EXPECT_EQ(account.reserve(limit - kHeld, limit), ledger::Verdict::kGranted);
}

TEST(OldLedger, TheAgentReadsWhatTheJobUsed) {
  const OldLedger file("0.1.0/ledger");
  static std::array<ledger::ProcessUsage, ledger::kMaxProcesses> processes;
  const ledger::Usage usage = ledger::read(file.fd(), processes);
  ASSERT_TRUE(usage.intact);
  ASSERT_EQ(usage.process_count, 1U);
  EXPECT_EQ(usage.mps_failures, 0U);
  EXPECT_EQ(usage.gpus[0].memory, kHeld);
  EXPECT_EQ(usage.gpus[0].peak_memory, kContext + 2 * kGiB);
  EXPECT_EQ(usage.gpus[0].refusals, 1U);
  EXPECT_EQ(usage.gpus[0].busy_ns, 95'616'000U);
  EXPECT_EQ(processes[0].nvml_pid, 10'278U);
  EXPECT_EQ(processes[0].context_mask, 1U);
  EXPECT_EQ(processes[0].memory[0], kHeld);
}

TEST(OldLedger, ANewProcessReadsTheLatestTermsAndCountsTheOldProcess) {
  const OldLedger file("0.1.0/ledger");
  ledger::View view;
  ASSERT_EQ(view.open(file.path(), ledger::Format::kSlice), ledger::Status::kOk);
  ledger::Terms terms{};
  ASSERT_EQ(view.read_terms(terms), 1U);
  EXPECT_STREQ(terms.name.data(), "train");
  EXPECT_EQ(terms.mode, ledger::Mode::kIsolated);
  EXPECT_EQ(terms.burst, 1U);
  EXPECT_EQ(terms.processes, 1U);
  EXPECT_EQ(terms.launch_percentage, 0U);
  EXPECT_STREQ(terms.mps_pipe_directory.data(), "");
  EXPECT_STREQ(terms.turns_directory.data(), "/tmp/gpuslice.30IOvv/turns");
  EXPECT_FALSE(terms.is_whole());
  ASSERT_EQ(terms.gpu_count, 1U);
  EXPECT_STREQ(terms.gpus[0].uuid.data(), kGpu);
  EXPECT_EQ(terms.gpus[0].memory_limit, 3U * kGiB);
  EXPECT_EQ(terms.gpus[0].compute, 3000U);
  EXPECT_EQ(view.head().gpus[0].context_size, 1 + kContext);
  expect_room_for_exactly(view, terms.gpus[0].memory_limit);
}

TEST(OldLedger, ThePacerFindsTheJobsAccount) {
  const OldLedger file("0.1.0/ledger");
  ledger::View view;
  ASSERT_EQ(view.open(file.path(), ledger::Format::kSlice), ledger::Status::kOk);
  auto& account = reinterpret_cast<pace::Account&>(view.head().gpus[0].pacing);
  EXPECT_EQ(account.job, 676'881'117U);
  EXPECT_EQ(account.measured_ns, 95'616'000U);
  EXPECT_EQ(account.credit.balance(), 25 * pace::kMillisecond);

  // The job was last credited at this moment, and its GPU had been busy until shortly before.
  constexpr pace::Nanos kThen = 2'253'058'492'120;
  account.credit.spend(25 * pace::kMillisecond);
  account.credit.earn(kThen + 10 * pace::kMillisecond, {.compute = 3000}, 0);
  EXPECT_EQ(account.credit.balance(), 3 * pace::kMillisecond);
  const pace::Nanos earlier = kThen - 30 * pace::kMillisecond;
  EXPECT_EQ(account.timeline.claim(earlier, earlier + 10 * pace::kMillisecond, kThen), 0);
}

TEST(OldLedger, OneWithNoAgentGivesTheGpusRecordAndLimit) {
  const OldLedger file("0.1.0/standalone-ledger");
  ledger::View view;
  ASSERT_EQ(view.open(file.path(), ledger::Format::kStandalone), ledger::Status::kOk);
  ASSERT_EQ(view.find_record(kGpu), 0U);
  EXPECT_EQ(view.head().gpus[0].memory_limit, 4U * kGiB);
  EXPECT_EQ(view.head().gpus[0].peak_memory, kHeld);
  expect_room_for_exactly(view, 4 * kGiB);
}

// A job with a guarantee has the turn and kernels running. A job with no limit waits to borrow.
class OldTurnPage : public testing::Test, public pace::PageStore {
 protected:
  static constexpr std::uint32_t kHolder = 3'923'120'054;
  static constexpr std::uint32_t kWaiter = 3'857'998'620;
  static constexpr pace::Nanos kTurnBegan = 2'253'285'288'840;
  static constexpr pace::Nanos kNow = kTurnBegan + 2 * pace::kMillisecond;

  OldTurnPage() { bytes_.resize(16'384); }

  void read(std::span<std::byte> from_start) override {
    ASSERT_LE(from_start.size(), bytes_.size());
    std::memcpy(from_start.data(), bytes_.data(), from_start.size());
  }
  void write(std::size_t, std::span<const std::byte>) override {}
  void wake(std::uint32_t) override {}

 private:
  std::string bytes_ = sample("0.1.0/turn-page");
};

TEST_F(OldTurnPage, ANewJobSeesWhoHasTheTurnAndWhoWaits) {
  pace::TurnPage page(*this, 1, 1);
  const pace::Company company = page.look(kNow);
  EXPECT_EQ(page.bell(), 775'295'681U);
  EXPECT_EQ(company.rivals, 2);
  EXPECT_EQ(company.busy_rivals, 1);
  EXPECT_EQ(company.holding_rival, kHolder);
  EXPECT_TRUE(company.has_elder);
  const pace::Precedence waiter{
      .urgency = pace::Urgency::kBorrowing, .owed_since = 0, .job = kWaiter};
  EXPECT_EQ(company.first_rival, waiter);
}

TEST_F(OldTurnPage, ANewProcessOfTheJobSharesItsTurn) {
  const pace::Company company = pace::TurnPage(*this, kHolder, 1).look(kNow);
  EXPECT_EQ(company.sibling_turn_began, kTurnBegan);
  EXPECT_EQ(company.busy_siblings, 1);
  EXPECT_EQ(company.holding_rival, std::nullopt);
}

TEST_F(OldTurnPage, ANewJobTakesTurnsWhileTheOldOnesAreAnnounced) {
  for (const pace::Share share : {pace::Share{.compute = 0}, {.compute = ledger::kWholeCompute}}) {
    EXPECT_TRUE(pace::TurnPage(*this, 1, 1).announce(share, kNow));
    EXPECT_FALSE(pace::TurnPage(*this, 1, 1).announce(share, kNow + 10 * pace::kSecond));
  }
}

}  // namespace
}  // namespace gpuslice
