#include "mps/logs.h"

#include <fcntl.h>

#include <algorithm>

#include "base/text.h"
#include "base/units.h"
#include "mps/directory.h"

namespace gpuslice::mps {
namespace {

constexpr const char* kControlLog = "control.log";
constexpr const char* kServerLog = "server.log";

// The lines after `position`, which moves to the end of the last whole one.
std::vector<std::string> read_on(const Fd& file, std::int64_t& position) {
  constexpr std::int64_t kMost = std::int64_t{256} << 10;
  if (!file) return {};  // It may be back, and what it holds would not be news.
  const std::int64_t size = lseek(file.get(), 0, SEEK_END);
  if (size < position) position = 0;  // It was rotated or emptied.
  position = std::max(position, size - kMost);
  std::string text(std::max<std::int64_t>(size - position, 0), '\0');
  text.resize(std::max<ssize_t>(pread(file.get(), text.data(), text.size(), position), 0));
  text.resize(text.rfind('\n') + 1);
  position += static_cast<std::int64_t>(text.size());
  return words(text, std::string_view("\r\n\0", 3));
}

// A line without its "[date time source pid]", in lower case.
std::string message_of(std::string_view line) {
  return lower_case(trim(line.starts_with('[') ? line.substr(line.find(']') + 1) : line));
}

bool mentions(std::string_view message, std::initializer_list<std::string_view> phrases) {
  return std::any_of(phrases.begin(), phrases.end(), [&](std::string_view phrase) {
    return message.find(phrase) != std::string_view::npos;
  });
}

bool is_failed_server(std::string_view message) {
  return message.starts_with("server ") && mentions(message, {" exited ", " killed "}) &&
         !message.ends_with(" status 0");
}

// Lines that come with every command, every client, or every orderly exit.
bool is_routine(std::string_view message) {
  return mentions(message,
                  {"accepting connection", "new ui", "cmd:", "ui closed", "assuming client",
                   "valid credentials", "invalid command", "invalid process"});
}

// A cause ranks above the report of a death, and that above other complaints. 0 is no trouble.
int rank(std::string_view message) {
  // These end in the pipe directory, which may be called anything.
  if (is_routine(message) || mentions(message, {"using socket", "on socket", "set env"})) return 0;
  if (mentions(message, {"failed to start", "fatal gpu", "teardown in progress"})) return 3;
  if (is_failed_server(message) || mentions(message, {"fatal"})) return 2;
  return mentions(message, {"fail", "error", "cannot", "unable", "denied", " fault"}) ? 1 : 0;
}

bool is_order_to_leave(std::string_view message) {
  if (!message.starts_with("cmd:")) return false;
  const std::vector<std::string> command = words(message.substr(4));
  return !command.empty() && (command[0] == "quit" || command[0] == "shutdown_server");
}

// The daemon logs each command, and then its reply.
void note_commands(const std::vector<std::string>& lines, LogReport& report) {
  for (std::size_t i = 0; i < lines.size(); ++i) {
    const std::string message = message_of(lines[i]);
    if (message.starts_with("starting control daemon")) {
      report.told_to_set = report.told_to_leave = false;
    }
    if (message.starts_with("cmd:") && mentions(message, {"set_"})) report.told_to_set = true;
    const std::string reply = i + 1 < lines.size() ? message_of(lines[i + 1]) : "";
    if (is_order_to_leave(message) && !mentions(reply, {"privilege", "denied", "not found"})) {
      report.told_to_leave = true;
    }
  }
}

std::string shown(std::string_view line) { return printable(trim(line).substr(0, 300)); }

}  // namespace

LogReport read_logs(const Directory& directory, LogPosition since) {
  LogReport report{.end = since};
  int best = 1;
  const auto weigh = [&](const std::string& line, const std::string& message) {
    report.gpu_fault = report.gpu_fault || mentions(message, {"fatal gpu"});
    if (const int weight = rank(message); weight >= best) {
      best = weight;
      report.trouble = shown(line);
    }
  };
  bool in_command = false;
  const auto control_lines = read_on(directory.open(kControlLog, O_RDONLY), report.end.control);
  note_commands(control_lines, report);
  for (const auto& line : control_lines) {
    const std::string message = message_of(line);
    if (is_failed_server(message)) ++report.failed_servers;
    if (message.starts_with("new server ") && message.ends_with(": ready")) {
      report.ready_server = parse_integer<pid_t>(words(message, " :").at(2)).value_or(0);
    }
    if (message.starts_with("cmd:")) in_command = true;
    if (message == "ui closed") in_command = false;
    if (!in_command && !is_routine(message)) report.last_line = shown(line);
    weigh(line, message);
  }
  for (const auto& line : read_on(directory.open(kServerLog, O_RDONLY), report.end.server)) {
    weigh(line, message_of(line));
  }
  return report;
}

void trim_logs(const Directory& directory) {
  for (const char* name : {kControlLog, kServerLog}) {
    const Fd file = directory.open(name, O_WRONLY);
    // A hole, unlike truncation, moves neither the daemon's place in the file nor a reader's.
    const off_t old = file ? (lseek(file.get(), 0, SEEK_END) / kMiB - 1) * kMiB : 0;
    if (old > 0) fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, old);
  }
}

}  // namespace gpuslice::mps
