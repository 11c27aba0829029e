#include "cli/top/screen.h"

#include <termios.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "base/files.h"
#include "base/text.h"

namespace gpuslice::cli {
namespace {

using Event = Screen::Event;

// The alternate screen, with no cursor and no wrapping.
constexpr std::string_view kEnter = "\x1b[?1049h\x1b[?25l\x1b[?7l";
constexpr std::string_view kLeave = "\x1b[?7h\x1b[?25h\x1b[?1049l";

constexpr std::pair<std::string_view, Event> kKeys[] = {{"q", Event::kQuit},
                                                        {"Q", Event::kQuit},
                                                        {"\x04", Event::kQuit},
                                                        {"k", Event::kUp},
                                                        {"\x1b[A", Event::kUp},
                                                        {"\x1bOA", Event::kUp},
                                                        {"j", Event::kDown},
                                                        {"\x1b[B", Event::kDown},
                                                        {"\x1bOB", Event::kDown},
                                                        {"b", Event::kPageUp},
                                                        {"\x1b[5~", Event::kPageUp},
                                                        {" ", Event::kPageDown},
                                                        {"\x1b[6~", Event::kPageDown},
                                                        {"g", Event::kHome},
                                                        {"\x1b[H", Event::kHome},
                                                        {"\x1b[1~", Event::kHome},
                                                        {"G", Event::kEnd},
                                                        {"\x1b[F", Event::kEnd},
                                                        {"\x1b[4~", Event::kEnd}};

// Handlers give the terminal back, so that Ctrl-C works even while the agent is slow to answer.
// They share these, and may call only what is safe in a handler.
termios original;
volatile sig_atomic_t has_keyboard = 0;
volatile sig_atomic_t is_entered = 0;

void put(std::string_view codes) {
  [[maybe_unused]] const ssize_t count = write(STDOUT_FILENO, codes.data(), codes.size());
}

void enter() {
  has_keyboard = tcgetattr(STDIN_FILENO, &original) == 0;
  if (has_keyboard) {
    termios keys = original;
    keys.c_lflag &= ~tcflag_t{ICANON | ECHO};
    keys.c_cc[VMIN] = 1;
    keys.c_cc[VTIME] = 0;
    tcsetattr(STDIN_FILENO, TCSANOW, &keys);
  }
  is_entered = 1;
  put(kEnter);
}

void leave() {
  if (is_entered) put(kLeave);
  if (has_keyboard) tcsetattr(STDIN_FILENO, TCSAFLUSH, &original);
  is_entered = 0;
  has_keyboard = 0;
}

void handle(int number, void (*handler)(int)) {
  struct sigaction action {};
  sigaction(number, nullptr, &action);
  if (action.sa_handler == SIG_IGN) return;
  action.sa_handler = handler;
  sigaction(number, &action, nullptr);
}

void mask(int how, int number) {
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, number);
  sigprocmask(how, &only, nullptr);
}

// Does what the signal would have done, without the screen. Only a suspension comes back. It is
// raised first, while still blocked, so that a SIGCONT that arrives meanwhile cancels it.
void pass_on(int number) {
  const int saved = errno;
  handle(number, SIG_DFL);
  raise(number);
  leave();
  mask(SIG_UNBLOCK, number);
  handle(number, pass_on);
  enter();
  errno = saved;
}

constexpr int kPassedOn[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP};

}  // namespace

Screen::Screen() {
  for (const int number : kPassedOn) handle(number, pass_on);
  // Held back except in wait(), so that a resize during drawing is not missed.
  mask(SIG_BLOCK, SIGWINCH);
  signal(SIGWINCH, [](int) {});
  enter();
}

Screen::~Screen() {
  leave();
  for (const int number : kPassedOn) handle(number, SIG_DFL);
}

// Each line is written over the last, since clearing the screen first would flicker.
void Screen::show(const std::vector<std::string>& lines) const {
  write_all(STDOUT_FILENO, "\x1b[H\x1b[K" + join(lines, "\r\n\x1b[K"), "the terminal");
}

Event Screen::wait(Deadline deadline) {
  if (typed_.empty()) {
    pollfd keyboard{has_keyboard ? STDIN_FILENO : -1, POLLIN, 0};
    const Milliseconds left = deadline.left();
    const timespec timeout{left / 1s, (left % 1s) / 1ns};
    sigset_t none;
    sigemptyset(&none);
    const int ready = ppoll(&keyboard, 1, &timeout, &none);
    if (ready <= 0) return ready == 0 ? Event::kTimeout : Event::kRedraw;
    std::array<char, 256> bytes;
    const ssize_t count = read(STDIN_FILENO, bytes.data(), bytes.size());
    if (count <= 0) return count < 0 && errno == EINTR ? Event::kRedraw : Event::kQuit;
    typed_.assign(bytes.data(), count);
  }
  for (const auto& [key, event] : kKeys) {
    if (!typed_.starts_with(key)) continue;
    typed_.erase(0, key.size());
    return event;
  }
  // The letters in an unknown escape sequence are not keys.
  typed_.erase(0, typed_.starts_with('\x1b') ? typed_.find('\x1b', 1) : 1);
  return Event::kRedraw;
}

}  // namespace gpuslice::cli
