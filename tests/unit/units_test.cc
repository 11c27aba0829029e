#include "base/units.h"

#include <gtest/gtest.h>

#include <random>

#include "base/deadline.h"
#include "base/error.h"
#include "base/text.h"

namespace gpuslice {
namespace {

TEST(Sizes, AreBinaryInEverySpelling) {
  for (const char* text :
       {"20G", "20g", "20GB", "20gb", "20Gi", "20GiB", "20 G", " 20480M ", "020G"}) {
    EXPECT_EQ(parse_size(text), 20 * kGiB) << text;
  }
  EXPECT_EQ(parse_size("1.5 G"), 1536 * kMiB);
  EXPECT_EQ(parse_size(".5g"), 512 * kMiB);
  EXPECT_EQ(parse_size("0.1250000000000000000001T"), 128 * kGiB);
}

TEST(Sizes, AreRefusedUnlessTheyAreOne) {
  for (const char* text : {"", "G", ".G", "20", "0G", "-1G", "+1G", "1,5G", "1.2.3G", "1e3M",
                           "0x10G", "1GG", "1 G B", "0.1B", "inf", "99999999999999999999G"}) {
    EXPECT_THROW(parse_size(text), Error) << text;
  }
}

TEST(Sizes, ThatAreShownAsFreeCanBeAskedFor) {
  std::mt19937_64 random(1);
  for (int i = 0; i < 5000; ++i) {
    const auto size = static_cast<Bytes>(random() >> (20 + random() % 43)) + 1;
    const Bytes shown = parse_size(format_size(size));
    EXPECT_LE(shown, size);
    EXPECT_GE(shown, size - size / 100 - 1);
  }
}

TEST(Sizes, ThatAreShownAsNeededAreEnough) {
  std::mt19937_64 random(1);
  for (int i = 0; i < 5000; ++i) {
    const auto size = static_cast<Bytes>(random() >> (20 + random() % 43)) + 1;
    EXPECT_GE(parse_size(format_need(size)), size);
    EXPECT_LE(parse_size(format_need(size)), size + size / 100);
    EXPECT_EQ(parse_size(spell_need(size)), parse_size(format_need(size)));
  }
}

TEST(Sizes, AreShownAsTheyWereTyped) {
  EXPECT_EQ(format_size(parse_size("2.3G")), "2.3 GiB");
  EXPECT_EQ(format_need(parse_size("2.3G")), "2.3 GiB");
}

TEST(Fractions, AreExactInEverySpelling) {
  for (const char* text : {"1/4", "2 / 8", "0.25", ".25", "25%", "25.0 %"}) {
    EXPECT_EQ(parse_fraction(text), (Fraction{1, 4})) << text;
  }
  EXPECT_TRUE(parse_fraction("1").is_whole());
  EXPECT_EQ(parse_fraction("1/3").of(3 * kGiB), kGiB);
  for (const char* text : {"", "0", "0/4", "1/0", "5/4", "-1/-4", "25", "101%", "1/2/3", "half"}) {
    EXPECT_THROW(parse_fraction(text), Error) << text;
  }
}

TEST(ComputeAndTimes, ReadAndPrintAsPeopleWriteThem) {
  EXPECT_EQ(format_compute(parse_compute("12.5%")), "12.5%");
  EXPECT_EQ(format_compute(parse_compute("100")), "100%");
  EXPECT_THROW(parse_compute("0.25"), Error);  // surely meant as a quarter, so not taken as 0.25%
  EXPECT_EQ(parse_duration("1.5"), 1500ms);
  EXPECT_EQ(format_duration(parse_duration("65m")), "1h05m");
  EXPECT_EQ(format_duration(parse_duration("10s")), "10s");
}

TEST(Printable, KeepsTextAndSpellsOutWhatCouldDriveATerminal) {
  EXPECT_EQ(printable("naïve 模型 🚀"), "naïve 模型 🚀");
  EXPECT_EQ(printable("\x1b[2J\n\x7f"), R"(\x1b[2J\x0a\x7f)");
  EXPECT_EQ(printable("\xc2\x9b \xc0\x80 \xe6\xa8"), R"(\xc2\x9b \xc0\x80 \xe6\xa8)");
}

}  // namespace
}  // namespace gpuslice
