// The readers of untrusted input survive mutations of it.
// FUZZ_ROUNDS makes it a long run, best built with -fsanitize=address,undefined.
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <random>

#include "base/environment.h"
#include "base/files.h"
#include "base/text.h"
#include "gpu_states.h"
#include "ledger/agent_side.h"
#include "ledger/layout.h"
#include "ledger/locks.h"
#include "protocol/json.h"
#include "samples.h"

namespace gpuslice {
namespace {

using namespace protocol;

int rounds() { return std::stoi(variable("FUZZ_ROUNDS").value_or("5000")); }

std::string mutate(std::string text, std::mt19937& random) {
  static const std::vector<std::string> kTokens = split(
      R"(-1 0 9223372036854775807 18446744073709551616 1e999 0.5 null true "" [] {} [ { " \ , : . / % G \ud800)",
      ' ');
  for (unsigned edits = 1 + random() % 3; edits > 0 && !text.empty(); --edits) {
    std::size_t at = random() % text.size();
    std::size_t length = random() % 4;
    if (const std::size_t colon = text.find(':', at);
        colon != std::string::npos && random() % 4 != 0) {
      at = colon + 1;  // A whole value, so that the result is often still JSON.
      length = text.find_first_of(",}", at) - at;
    }
    text.replace(
        at, length,
        random() % 8 == 0 ? std::string(1, char(random())) : kTokens[random() % kTokens.size()]);
  }
  return text;
}

TEST(Fuzz, ACallIsRefusedOrPlacedSoundly) {
  std::mt19937 random(1);
  const std::vector<std::string> seeds = sample_lines("calls-1.jsonl");
  const std::vector<GpuState> gpu_states = make_rooms({16, 80});
  int placed = 0;
  for (int round = 0; round < rounds(); ++round) {
    try {
      const Call call =
          decode<Call>(mutate(seeds[random() % (round % 2 == 0 ? 2 : seeds.size())], random));
      ASSERT_EQ(encode(decode<Call>(encode(call))), encode(call));
      const auto* acquire = std::get_if<Acquire>(&call);
      if (acquire == nullptr) continue;
      validate(acquire->request);
      const Placement placement = place(acquire->request.demand, gpu_states, {});
      if (const auto* plan = std::get_if<Plan>(&placement)) {
        ++placed;
        const Grant& grant = plan->grants.front();
        ASSERT_TRUE(grant.memory > 0 && grant.memory <= 80 * kGiB && grant.compute >= 0 &&
                    grant.compute <= kWholeGpu);
      }
    } catch (const Error& error) {
      ASSERT_EQ(error.code(), Code::kInvalid);
    }
  }
  EXPECT_GT(placed, rounds() / 100);
}

TEST(Fuzz, AQuantityIsRefusedOrInRange) {
  std::mt19937 random(2);
  const char* seeds[] = {"20GiB", "1.5 G", "1/4", "25%", "10m"};
  int accepted = 0;
  const auto check = [&](const auto& is_in_range) {
    try {
      EXPECT_TRUE(is_in_range());
      ++accepted;
    } catch (const Error& error) {
      EXPECT_EQ(printable(error.what()), error.what());
    }
  };
  for (int round = 0; round < rounds(); ++round) {
    const std::string text = mutate(seeds[random() % std::size(seeds)], random);
    check([&] { return parse_size(text) > 0; });
    check([&] { return parse_fraction(text).is_valid(); });
    check([&] { return parse_compute(text) <= kWholeGpu; });
    check([&] { return parse_duration(text) >= 0ms; });
  }
  EXPECT_GT(accepted, rounds() / 100);
}

TEST(Fuzz, ALedgerIsCalledDamagedOrGivesBoundedFigures) {
  std::mt19937_64 random(3);
  ledger::Terms terms{
      .name = {"job"}, .mode = ledger::Mode::kIsolated, .processes = 1, .gpu_count = 1};
  terms.gpus[0] = {.uuid = {"GPU-00000000-0000-0000-0000-000000000000"}, .memory_limit = kGiB};
  const Fd file(memfd_create("ledger", 0));
  const Fd job = open_file(fmt::format("/proc/self/fd/{}", file.get()), O_RDWR);
  ASSERT_TRUE(ledger::set_lock(job.get(), F_OFD_SETLK, F_WRLCK, ledger::slot_bytes(0, 1)));
  std::vector<ledger::ProcessUsage> processes(ledger::kMaxProcesses);
  int damaged = 0;
  for (int round = 0; round < rounds(); ++round) {
    ASSERT_EQ(ftruncate(file.get(), 0), 0);
    ASSERT_EQ(ledger::create(file.get(), terms), 0);
    for (int edit = 0; edit < 12; ++edit) {
      const std::uint64_t noise = random() >> random() % 64;
      const std::size_t at = edit == 0
                                 ? random() % sizeof(ledger::Head)
                                 : ledger::slot_offset(0) + random() % sizeof(ledger::Slot) / 8 * 8;
      ASSERT_EQ(pwrite(job.get(), &noise, sizeof noise, static_cast<off_t>(at)), 8);
    }
    if (round % 8 == 0) {
      ASSERT_EQ(ftruncate(job.get(), static_cast<off_t>(random() % sizeof(ledger::Layout))), 0);
    }
    const ledger::Usage usage =
        ledger::read(file.get(), std::span<ledger::ProcessUsage, ledger::kMaxProcesses>(processes));
    damaged += int(!usage.intact);
    ASSERT_EQ(usage.process_count, 1U);
    ASSERT_TRUE(!usage.intact ||
                std::max(usage.gpus[0].memory, usage.gpus[0].peak_memory) <= ledger::kMaxBytes);
    ASSERT_FALSE(ledger::close_if_unused(file.get()));
  }
  EXPECT_TRUE(damaged > 0 && damaged < rounds());
}

}  // namespace
}  // namespace gpuslice
