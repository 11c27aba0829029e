#include "cli/batch/file.h"

#include <fcntl.h>

#include <algorithm>
#include <array>

#include "base/deadline.h"
#include "base/error.h"
#include "base/files.h"
#include "base/text.h"

namespace gpuslice::cli {
namespace {

constexpr std::size_t kLongestFile = 64 << 20;
constexpr std::size_t kLongestCommand = (128 << 10) - 1;  // Linux's limit on one argument

// A loop that echoes its commands is soon done, and then a mistake in any of them keeps all from
// being run.
constexpr Milliseconds kTimeToGather = 200ms;
constexpr std::size_t kMostGathered = 1 << 20;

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

BatchInput::BatchInput(const std::string& path)
    : name_(path == "-" ? "standard input" : path),
      file_(path == "-" ? Fd(fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)) : open_file(path, O_RDONLY)) {
  if (!file_) throw_errno("read", name_);
  const std::optional<FileStatus> status = status_of("", AT_EMPTY_PATH, file_.get());
  is_a_stream_ = status && !S_ISREG(status->st_mode);
}

std::vector<BatchLine> BatchInput::read_start() {
  std::vector<BatchLine> lines;
  while (file_ && (lines.empty() || !is_a_stream_)) {
    Deadline::never().wait_for(file_.get(), POLLIN);
    read_more(lines);
  }
  const Deadline deadline(kTimeToGather);
  while (file_ && bytes_read_ < kMostGathered && deadline.wait_for(file_.get(), POLLIN))
    read_more(lines);
  if (lines.empty())
    throw Error(Code::kInvalid, name_ + " has no commands", "put one on each line");
  return lines;
}

void BatchInput::read_more(std::vector<BatchLine>& lines) {
  Fd file = std::move(file_);
  std::array<char, 65536> buffer;
  const ssize_t count = read(file.get(), buffer.data(), buffer.size());
  if (count < 0 && errno != EINTR && errno != EAGAIN) throw_errno("read", name_);
  if (count == 0) {
    take(unended_, lines);
    if (!continued_.command.empty()) check(continued_, name_);
    return;
  }
  const std::string_view chunk(buffer.data(), std::max<ssize_t>(count, 0));
  require_text(chunk, name_);
  bytes_read_ += chunk.size();
  if ((is_a_stream_ ? unended_.size() : bytes_read_) > kLongestFile) {
    throw Error(Code::kInvalid, fmt::format("{} is longer than {} MiB", name_, kLongestFile >> 20),
                "split it into several batches");
  }
  const std::size_t ended = chunk.rfind('\n') + 1;
  if (ended > 0) take(std::exchange(unended_, {}).append(chunk.substr(0, ended)), lines);
  unended_ += chunk.substr(ended);
  file_ = std::move(file);
}

void BatchInput::take(std::string_view text, std::vector<BatchLine>& lines) {
  while (!text.empty()) {
    const std::string_view next = take_line(text);
    ++lines_read_;
    if (continued_.command.empty()) {
      if (without_blanks(next).empty() || without_blanks(next).starts_with('#')) continue;
      continued_ = {lines_read_, std::string(without_blanks(next))};
    } else {
      const std::string_view indent = next.starts_with(' ') || next.starts_with('\t') ? " " : "";
      continued_.command += fmt::format("\n{}{}", indent, without_blanks(next));
    }
    if (is_continued(continued_.command)) continue;
    check(continued_, name_);
    lines.push_back(std::exchange(continued_, {}));
  }
}

}  // namespace gpuslice::cli
