#include <memory>

#include "base/text.h"
#include "cli/commands.h"
#include "cli/top/screen.h"
#include "cli/top/view.h"
#include "client/client.h"

namespace gpuslice::cli {
namespace {

using Event = Screen::Event;

constexpr Milliseconds kShortestInterval = 100ms;

struct Top {
  bool once = false;
  Milliseconds interval = 1s;
};

Timestamp now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

class LiveView {
 public:
  explicit LiveView(Status first) : status_(std::move(first)), taken_(now()) {}

  void run(Milliseconds interval) {
    for (Deadline next(interval);;) {
      draw();
      const Event event = screen_.wait(next);
      if (event == Event::kQuit) return;
      scroll(event);
      if (!next.passed()) continue;
      refresh();
      next = Deadline(interval);
    }
  }

 private:
  // An agent that restarts must not end the view. The last picture stays, marked as old.
  void refresh() {
    try {
      status_ = Client().status();
      taken_ = now();
      trouble_.clear();
    } catch (const Error& error) {
      trouble_ = printable(fmt::format("Not up to date: {}", error.what()));
    }
  }

  void scroll(Event event) {
    if (event == Event::kUp) --first_;
    if (event == Event::kDown) ++first_;
    if (event == Event::kPageUp) first_ -= page_;
    if (event == Event::kPageDown) first_ += page_;
    if (event == Event::kHome) first_ = 0;
    if (event == Event::kEnd) first_ = INT32_MAX;
  }

  void draw() {
    const Terminal terminal = Terminal::at(STDOUT_FILENO);
    std::vector<std::string> lines = draw_status(status_, terminal, taken_);
    const std::ptrdiff_t total = std::ssize(lines);
    page_ = static_cast<std::ptrdiff_t>(terminal.rows) - 1;
    first_ = std::max<std::ptrdiff_t>(0, std::min(first_, total - page_));
    lines.erase(lines.begin(), lines.begin() + first_);
    lines.resize(page_);

    const std::string help = total <= page_
                                 ? "q quits"
                                 : fmt::format("Lines {}-{} of {}: arrows scroll, q quits",
                                               first_ + 1, first_ + page_, total);
    lines.push_back(
        terminal.styled(terminal.cut(trouble_.empty() ? help : trouble_, terminal.columns),
                        trouble_.empty() ? "2" : "1;31"));
    screen_.show(lines);
  }

  Status status_;
  Timestamp taken_;
  std::string trouble_;
  Screen screen_;
  std::ptrdiff_t first_ = 0;  // the line at the top
  std::ptrdiff_t page_ = 0;
};

int show_top(const Top& top) {
  Status status = Client().status();
  const Terminal terminal = Terminal::at(STDOUT_FILENO);
  if (top.once || !terminal.interactive) {
    fmt::print("{}\n", join(draw_status(status, terminal, now()), "\n"));
  } else {
    LiveView(std::move(status)).run(top.interval);
  }
  return 0;
}

}  // namespace

void add_top_command(Parser& program) {
  const auto top = std::make_shared<Top>();
  Parser command = program.subcommand("top", "Watch the GPUs, the slices and the queue");
  command.flag("--once", top->once, "Print one picture and exit, as into a pipe");
  command.option(
      "--interval", "TIME",
      [top](const std::string& text) {
        top->interval = parse_duration(text);
        if (top->interval < kShortestInterval) {
          throw Error(Code::kInvalid, fmt::format("'{}' is too short", text), "give 100ms or more");
        }
      },
      "Between updates (default 1s)");
  command.action([top] { return show_top(*top); });
}

}  // namespace gpuslice::cli
