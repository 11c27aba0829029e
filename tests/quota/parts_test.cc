// The library's parts that need no driver.

#include <gtest/gtest.h>
#include <unistd.h>

#include <map>
#include <random>

#include "quota/environment.h"
#include "quota/hami.h"
#include "quota/log.h"
#include "quota/table.h"

namespace gpuslice::quota {
namespace {

constexpr std::uint64_t kGiB = 1024 * kMiB;

TEST(HamiSize, MeansWhatItSays) {
  const std::map<std::string, std::uint64_t> sizes{{"0", 0},
                                                   {"4096", 4096},
                                                   {"4096B", 4096},
                                                   {"2k", 2048},
                                                   {"512m", 512 * kMiB},
                                                   {"0.5g", 512 * kMiB},
                                                   {".5G", 512 * kMiB},
                                                   {"1.5g", 1536 * kMiB},
                                                   {"1Gi", kGiB},
                                                   {"1GB", kGiB},
                                                   {"1 GiB", kGiB},
                                                   {"010g", 10 * kGiB},
                                                   {"1t", 1024 * kGiB}};
  for (const auto& [text, bytes] : sizes) EXPECT_EQ(hami::parse_size(text), bytes) << text;
}

TEST(HamiSize, IsRefusedIfItCouldMeanAnythingElse) {
  for (const char* text : {"", "g", ".", "-1g", "+1g", "1.5", "1e3m", "0x10", "1gg", "1i", "1,5g",
                           "1.2.3g", "1g ", "0.0000001k", "99999999999g", "18446744073709551617"}) {
    EXPECT_EQ(hami::parse_size(text), std::nullopt) << text;
  }
}

TEST(SizeText, IsShortAndNeverRoundsUp) {
  const std::map<std::uint64_t, std::string> texts{{0, "0 B"},
                                                   {600 * kMiB, "600 MiB"},
                                                   {1536 * kMiB, "1.5 GiB"},
                                                   {1100 * kMiB, "1.07 GiB"},
                                                   {UINT64_MAX, "15.99 EiB"}};
  for (const auto& [bytes, text] : texts) EXPECT_EQ(size_text(bytes).data(), text);
}

TEST(Table, BehavesAsAMapDoes) {
  std::mt19937_64 random(7);
  Table<std::uint64_t> table;
  std::map<std::uint64_t, std::uint64_t> model;
  for (int step = 1; step <= 100'000; ++step) {
    const std::uint64_t key = (random() % 3000) << 21;
    std::uint64_t value = random();
    if (step % 5000 == 0) {
      table.erase_if([](std::uint64_t, std::uint64_t found) { return found % 3 == 0; });
      std::erase_if(model, [](const auto& entry) { return entry.second % 3 == 0; });
    } else if (value % 5 < 3) {
      ASSERT_EQ(std::exchange(*table.obtain(key), value), std::exchange(model[key], value));
    } else if (const auto entry = model.extract(key)) {
      ASSERT_TRUE(table.take(key, value));
      ASSERT_EQ(value, entry.mapped());
    } else {
      ASSERT_EQ(table.find(key), nullptr);
    }
    ASSERT_EQ(table.size(), model.size());
  }
}

constexpr ledger::Terms kTerms{
    .mode = ledger::Mode::kOverlap,
    .processes = 3,
    .launch_percentage = 8,
    .mps_pipe_directory = {"/pipes"},
    .gpu_count = 3,
    .gpus = {{{{"GPU-aa1"}, 0, 5000}, {{"GPU-aa2"}, 0, 5000}, {{"GPU-b"}, 0, 200}}}};

Selection select(const char* text) {
  return select_gpus(text, {kTerms.gpus.data(), kTerms.gpu_count});
}

TEST(VisibleDevices, CanNarrowAndReorderASliceButNeverLeaveIt) {
  const auto selected = [](const char* text) {
    const Selection selection = select(text);
    return std::vector(selection.indices.begin(), selection.indices.begin() + selection.count);
  };
  const std::map<std::string, std::vector<std::size_t>> cases{{"2,0", {2, 0}},
                                                              {"1, 2", {1, 2}},
                                                              {"GPU-b,0", {2, 0}},
                                                              {"GPU-aa2", {1}},
                                                              {"", {}},
                                                              {"3", {}},
                                                              {"11", {}},
                                                              {"-1", {}},
                                                              {"0,3,1", {0}},
                                                              {"0,0,1", {0}},
                                                              {"0,", {0}},
                                                              {"GPU-aa", {}},
                                                              {"GPU-c", {}},
                                                              {"18446744073709551616", {}}};
  for (const auto& [text, indices] : cases) EXPECT_EQ(selected(text.c_str()), indices) << text;
  EXPECT_EQ(selected(nullptr), (std::vector<std::size_t>{0, 1, 2}));
}

TEST(ThreadPercentage, FollowsTheTermsAndCanOnlyBeLoweredByTheJob) {
  EXPECT_EQ(thread_percentage(kTerms, select("0"), nullptr), 16);
  EXPECT_EQ(thread_percentage(kTerms, select("0"), "8"), 16);  // What it was launched with.
  EXPECT_EQ(thread_percentage(kTerms, select("0"), "10.5"), 10);
  EXPECT_EQ(thread_percentage(kTerms, select("0"), "100"), 16);
  EXPECT_EQ(thread_percentage(kTerms, select("0"), "junk"), 16);
  EXPECT_EQ(thread_percentage(kTerms, select("2"), nullptr), 1);
}

TEST(DriverEnvironment, IsUndoneWithoutLosingAChangeMadeMeanwhile) {
  for (const char* meanwhile : {"", "GPUSLICE_TEST_NEW", "GPUSLICE_TEST_OLD"}) {
    setenv("CUDA_VISIBLE_DEVICES", "1", 1);
    setenv("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "0=1G", 1);
    setenv("GPUSLICE_TEST_OLD", "old", 1);
    unsetenv("CUDA_MPS_PIPE_DIRECTORY");
    {
      const DriverEnvironment environment(kTerms, select("1,0"), "/pipes");
      EXPECT_STREQ(getenv("CUDA_VISIBLE_DEVICES"), "GPU-aa2,GPU-aa1");
      EXPECT_STREQ(getenv("CUDA_MPS_PIPE_DIRECTORY"), "/pipes");
      EXPECT_STREQ(getenv("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"), nullptr);
      setenv(meanwhile, "changed", 1);
    }
    EXPECT_STREQ(getenv("CUDA_VISIBLE_DEVICES"), "1");
    EXPECT_STREQ(getenv("CUDA_MPS_PIPE_DIRECTORY"), nullptr);
    EXPECT_STREQ(getenv("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"), "0=1G");
    EXPECT_STREQ(getenv(meanwhile), *meanwhile != '\0' ? "changed" : nullptr);
  }
}

}  // namespace
}  // namespace gpuslice::quota
