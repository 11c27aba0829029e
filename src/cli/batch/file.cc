#include "cli/batch/file.h"

#include <fcntl.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/files.h"
#include "base/text.h"

namespace gpuslice::cli {
namespace {

constexpr std::size_t kLongestFile = 64 << 20;
constexpr std::size_t kLongestCommand = (128 << 10) - 1;  // Linux's limit on one argument

// Unlike read_file, this waits for a pipe's writer.
std::string read_to_end(int fd, const std::string& name) {
  std::string text;
  for (std::array<char, 65536> chunk; text.size() <= kLongestFile;) {
    const ssize_t count = read(fd, chunk.data(), chunk.size());
    if (count == 0) return text;
    if (count < 0 && errno != EINTR) throw_errno("read", name);
    text.append(chunk.data(), std::max<ssize_t>(count, 0));
  }
  throw Error(Code::kInvalid, fmt::format("{} is longer than {} MiB", name, kLongestFile >> 20),
              "split it into several batches");
}

// A command goes to the shell as bytes, so any encoding that extends ASCII will do. UTF-16 and
// UTF-32 do not: they pad every ASCII character with zeros, which no command can hold.
void require_text(std::string_view text, const std::string& name) {
  if (text.find('\0') == std::string_view::npos) return;
  throw Error(Code::kInvalid,
              fmt::format("{} has zero bytes, so it is UTF-16, UTF-32 or not text", name),
              "save it as UTF-8; 'iconv -f UTF-16 -t UTF-8' converts it from UTF-16");
}

std::string_view take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
  text.remove_prefix(line.size());
  for (const std::string_view ending : {"\r\r\n", "\r\n", "\r", "\n"}) {
    if (!text.starts_with(ending)) continue;
    text.remove_prefix(ending.size());
    break;
  }
  return line;
}

// Without the characters that show as nothing in an editor, but that a shell takes for a word.
std::string_view without_blanks(std::string_view line) {
  constexpr std::string_view kBlanks[] = {" ",    "\t",     "\f",     "\v",
                                          "\x1a", "\ufeff", "\u00a0", "\u200b"};
  for (std::size_t before = 0; std::exchange(before, line.size()) != line.size();) {
    for (const std::string_view blank : kBlanks) {
      if (line.starts_with(blank)) line.remove_prefix(blank.size());
      if (line.ends_with(blank)) line.remove_suffix(blank.size());
    }
  }
  return line;
}

bool is_continued(std::string_view line) {
  const std::size_t backslashes = line.size() - (line.find_last_not_of('\\') + 1);
  return backslashes % 2 == 1;
}

// What a shell sees as the command's own words and operators: without a comment or a last ';', and
// with one '_' for all that is quoted, escaped or in $(...).
std::string outline_of(std::string_view command) {
  std::string outline;
  std::string closers;
  for (std::size_t i = 0; i < command.size(); ++i) {
    const char c = command[i];
    const char awaited = closers.empty() ? '\0' : closers.back();
    if (c == awaited) {
      closers.pop_back();
    } else if (awaited == '\'') {
      continue;
    } else if (c == '\\') {
      ++i;
      if (i < command.size() && command[i] == '\n') continue;
    } else if (command.substr(i).starts_with("$(") || (c == '(' && awaited == ')')) {
      i += c == '$' ? 1 : 0;
      closers += ')';
    } else if (c == '"' || c == '`' || (c == '\'' && awaited != '"')) {
      closers += c;
    } else if (closers.empty()) {
      if (c == '#' && (outline.ends_with(' ') || outline.ends_with('\t'))) break;
      outline += c;
      continue;
    }
    if (closers.empty()) outline += '_';
  }
  outline.erase(outline.find_last_not_of(" \t;") + 1);
  return outline;
}

bool is_among(std::string_view word, std::initializer_list<std::string_view> known) {
  return std::ranges::count(known, word) > 0;
}

// A script's "cd DIR" would succeed, and the lines after it would then run in the wrong place.
bool only_changes_its_shell(const std::string& outline) {
  const std::vector<std::string> parts = words(outline);
  if (parts.empty() || outline.find_first_of(";&|") != std::string::npos) return false;
  const auto assigns = [](const std::string& word) {
    return word.find('=') < word.find_first_of("/.-<>");
  };
  return std::ranges::all_of(parts, assigns) ||
         is_among(parts[0], {"cd", "export", "set", "unset", "source", ".", "pushd", "module"}) ||
         (parts.size() > 1 && parts[1] == "activate" &&
          is_among(parts[0], {"conda", "mamba", "micromamba"}));
}

// The lines inside a loop would each run once, with its variable unset.
bool is_part_of_a_compound(const std::string& outline) {
  const std::vector<std::string> parts = words(outline, " \t;");
  return outline.ends_with("&&") || outline.ends_with('|') ||
         (!parts.empty() && is_among(parts[0], {"done", "fi", "esac", "}"}));
}

void check(const BatchLine& line, const std::string& name) {
  const std::string place = fmt::format("{}, line {}", name, line.number);
  if (is_continued(line.command)) {
    throw Error(Code::kInvalid, place + ": the command ends in a backslash, but nothing follows",
                "finish it, or remove the backslash");
  }
  if (line.command.size() > kLongestCommand) {
    throw Error(Code::kInvalid, place + ": the command is 128 KiB or longer", "put it in a script");
  }
  const std::string outline = outline_of(line.command);
  if (is_part_of_a_compound(outline)) {
    throw Error(Code::kInvalid,
                fmt::format("{}: '{}' is only part of a command", place, line.command),
                "put each command on one line; for a loop, have it echo them into "
                "'gpuslice batch -'");
  }
  if (outline.ends_with('&')) {
    throw Error(Code::kInvalid,
                place + ": the command ends in &, so its slice would end as soon as it started",
                "remove the &, since lines run at the same time anyway");
  }
  if (only_changes_its_shell(outline)) {
    throw Error(Code::kInvalid,
                fmt::format("{}: '{}' would not affect the other lines, since each has a shell of "
                            "its own",
                            place, line.command),
                "run it before gpuslice batch, or join it to each command with &&");
  }
}

}  // namespace

std::vector<BatchLine> read_batch_file(const std::string& path) {
  const std::string name = path == "-" ? "standard input" : path;
  const std::string contents =
      read_to_end(path == "-" ? STDIN_FILENO : open_file(path, O_RDONLY).get(), name);
  require_text(contents, name);

  std::vector<BatchLine> lines;
  std::string_view text = contents;
  for (std::size_t number = 1; !text.empty(); ++number) {
    BatchLine line{number, std::string(without_blanks(take_line(text)))};
    if (line.command.empty() || line.command.starts_with('#')) continue;
    for (; is_continued(line.command) && !text.empty(); ++number) {
      const std::string_view next = take_line(text);
      const std::string_view indent = next.starts_with(' ') || next.starts_with('\t') ? " " : "";
      line.command += fmt::format("\n{}{}", indent, without_blanks(next));
    }
    check(line, name);
    lines.push_back(std::move(line));
  }
  if (lines.empty()) {
    throw Error(Code::kInvalid, name + " has no commands", "put one on each line");
  }
  return lines;
}

}  // namespace gpuslice::cli
