// Text from users, on its way to a terminal.
#include "base/utf8.h"

#include <gtest/gtest.h>

#include "base/text.h"
#include "ui/table.h"
#include "ui/terminal.h"

namespace gpuslice {
namespace {

TEST(Printable, KeepsTextInAnyScript) {
  for (const char* text : {"", "a b~", "café", "e\u0301", "\u00a0", "学習", "שלום", "👩\u200d🔬",
                           "\ufffd", "\U0010ffff"}) {
    EXPECT_EQ(printable(text), text);
  }
}

TEST(Printable, SpellsOutWhatWouldControlTheTerminalOrReorderTheLine) {
  EXPECT_EQ(printable({"\0\t\n\x1b[2J\x7f", 8}), R"(\x00\x09\x0a\x1b[2J\x7f)");
  EXPECT_EQ(printable("\u0080\u009b\u009f"), R"(\xc2\x80\xc2\x9b\xc2\x9f)");
  for (char last = '\xa8'; last <= '\xae'; ++last) {  // U+2028 to U+202E
    EXPECT_TRUE(printable(std::string("\xe2\x80") + last).starts_with(R"(\xe2\x80\xa)"));
  }
  for (char last = '\xa6'; last <= '\xa9'; ++last) {  // U+2066 to U+2069
    EXPECT_TRUE(printable(std::string("\xe2\x81") + last).starts_with(R"(\xe2\x81\xa)"));
  }
}

TEST(Printable, SpellsOutInvalidBytesAndKeepsWhatFollows) {
  EXPECT_EQ(printable("caf\xe9 é"), R"(caf\xe9 é)");
  EXPECT_EQ(printable("\xe5\xad"), R"(\xe5\xad)");                  // cut short
  EXPECT_EQ(printable("\xc0\x9b"), R"(\xc0\x9b)");                  // an overlong escape
  EXPECT_EQ(printable("\xed\xa0\x80"), R"(\xed\xa0\x80)");          // a surrogate
  EXPECT_EQ(printable("\xf4\x90\x80\x80"), R"(\xf4\x90\x80\x80)");  // beyond Unicode
}

TEST(Width, CountsColumnsAndNotCharacters) {
  EXPECT_EQ(display_width("café"), 4U);
  EXPECT_EQ(display_width("cafe\u0301"), 4U);
  EXPECT_EQ(display_width("学習"), 4U);
  EXPECT_EQ(display_width("🚀"), 2U);
  EXPECT_EQ(display_width("a\u200bb"), 2U);
}

TEST(Width, ATablesColumnsLineUp) {
  EXPECT_EQ(cli::format_table({{"学習", "1"}, {"e\u0301", "2"}, {"\x1b", "3"}}),
            "学習  1\ne\u0301     2\n\\x1b  3\n");
}

TEST(Cutting, NeverSplitsACharacter) {
  EXPECT_EQ(first_bytes("a学習", 3), "a");
  EXPECT_EQ(first_bytes("a学習", 4), "a学");
  EXPECT_EQ(first_bytes("\x80\x80\x80", 2), "\x80\x80");
  EXPECT_EQ(abbreviate("学習学", 9), "学習学");
  EXPECT_EQ(abbreviate("学習学", 8), "学...");
}

TEST(Cutting, FitsTheTerminalAndKeepsAnAccentWithItsLetter) {
  const cli::Terminal terminal{.unicode = true};
  EXPECT_EQ(terminal.cut("学習学", 6), "学習学");
  EXPECT_EQ(terminal.cut("学習学", 4), "学…");
  EXPECT_EQ(terminal.cut("e\u0301e\u0301e\u0301", 2), "e\u0301…");
  EXPECT_EQ(terminal.cut("ab", 0), "");
}

}  // namespace
}  // namespace gpuslice
