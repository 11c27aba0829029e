#include "cli/top/view.h"

#include <fmt/core.h>

#include <cmath>
#include <numeric>

#include "base/text.h"
#include "base/utf8.h"
#include "cli/slice_options.h"
#include "cli/suspension_note.h"
#include "ui/table.h"

namespace gpuslice::cli {
namespace {

constexpr std::string_view kBold = "1";
constexpr std::string_view kDim = "2";
constexpr std::string_view kAlarm = "31";
constexpr std::string_view kSliceColours[] = {"36", "33", "35", "32", "34"};
constexpr std::string_view kSliceKeys = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
constexpr char kUnmanagedKey = '!';
constexpr std::size_t kWidthInAPipe = 80;

// A slice on one GPU. Its key, and its colour, tie its row to its part of the bar.
struct Part {
  const SliceStatus* slice;
  const GrantStatus* grant;
  char key;
  std::string_view colour;
};

std::vector<Part> parts_on(const GpuStatus& gpu, const Status& status) {
  std::vector<Part> parts;
  for (const SliceStatus& slice : status.slices) {
    for (const GrantStatus& grant : slice.gpus) {
      if (grant.uuid != gpu.uuid) continue;
      const std::size_t i = parts.size();
      parts.push_back({&slice, &grant, kSliceKeys[i % kSliceKeys.size()],
                       kSliceColours[i % std::size(kSliceColours)]});
    }
  }
  return parts;
}

// Divides `width` cells in proportion. While there is room, nothing above zero is left unseen.
std::vector<std::size_t> apportion(const std::vector<Bytes>& sizes, std::size_t width) {
  const auto total = static_cast<double>(std::reduce(sizes.begin(), sizes.end()));
  std::vector<std::size_t> cells(sizes.size());
  const bool all_fit = sizes.size() <= width;
  auto unplaced = static_cast<std::size_t>(std::ranges::count_if(sizes, std::identity()));
  Bytes sum = 0;
  for (std::size_t i = 0, start = 0; i < sizes.size(); start += cells[i++]) {
    if (sizes[i] == 0) continue;
    sum += sizes[i];
    auto end = static_cast<std::size_t>(std::lround(double(sum) / total * double(width)));
    if (all_fit) end = std::clamp(end, start + 1, width - --unplaced);
    cells[i] = end - start;
  }
  return cells;
}

std::string whole_percent(const std::optional<Percent>& percent) {
  return percent ? fmt::format("{}%", (percent->compute + 50) / 100) : "-";
}

// "1.5 / 4 GiB", or "300 MiB / 4 GiB"
std::string memory_of(const GrantStatus& grant) {
  std::string used = format_size(grant.memory_used);
  const std::string limit = format_size(grant.memory_limit);
  if (const std::size_t unit = used.find(' '); limit.ends_with(used.substr(unit))) used.erase(unit);
  return fmt::format("{} / {}", used, limit);
}

std::string counted(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

struct Column {
  std::string_view heading;
  int worth;              // When room is short, the least is dropped first.
  std::size_t least = 0;  // If set, the column is cut as far as this before any is dropped.
};

struct StyledRow {
  Row cells;
  std::string_view style;  // of the first cell
};

class Picture {
 public:
  Picture(const Status& status, const Terminal& terminal, Timestamp now)
      : status_(status), terminal_(terminal), now_(now) {}

  std::vector<std::string> draw() && {
    add(fmt::format("gpuslice: {}, {}, {} queued", counted(std::ssize(status_.gpus), "GPU"),
                    counted(std::ssize(status_.slices), "slice"), status_.queued),
        kBold);
    add("");
    for (const GpuStatus& gpu : status_.gpus) {
      add_heading(gpu);
      add_bar(gpu);
    }
    add(fmt::format("{} in use  {} granted, not in use  {} free", used(), unused(), free()), kDim);
    add_slices();
    add_queue();
    add_suspension_notes();
    add_problems();
    return std::move(lines_);
  }

 private:
  std::string_view used() const { return terminal_.unicode ? "█" : "#"; }
  std::string_view unused() const { return terminal_.unicode ? "░" : "-"; }
  std::string_view free() const { return terminal_.unicode ? "·" : "."; }

  void add(std::string_view text, std::string_view style = {}) {
    lines_.push_back(terminal_.styled(terminal_.cut(printable(text), terminal_.columns), style));
  }

  std::string age(Timestamp since) const {
    const std::chrono::seconds length(static_cast<std::int64_t>(now_ - since));
    return length > 0s ? format_duration(length) : "0s";
  }

  // The facts come in falling order of worth, and as many are shown as fit.
  void add_heading(const GpuStatus& gpu) {
    std::vector<std::string> facts{gpu.healthy
                                       ? fmt::format("{} free of {}", format_size(gpu.memory_free),
                                                     format_size(gpu.memory_usable))
                                       : "unhealthy"};
    if (gpu.healthy && gpu.drained) facts = {"drained"};
    facts.push_back(format_compute(gpu.compute_granted.compute) + " of compute granted");
    if (gpu.healthy && gpu.time_busy) {
      facts.push_back(fmt::format("busy {}", whole_percent(gpu.time_busy)));
    }
    if (gpu.mps) facts.push_back("MPS " + printable(gpu.mps->state));
    facts.push_back(printable(gpu.name));

    const std::string title = terminal_.cut(fmt::format("GPU {}  ", gpu.index), terminal_.columns);
    const std::size_t width_left = terminal_.columns - display_width(title);
    while (facts.size() > 1 && display_width(join(facts, ", ")) > width_left) facts.pop_back();
    lines_.push_back(
        terminal_.styled(title, kBold) +
        terminal_.styled(terminal_.cut(join(facts, ", "), width_left), gpu.healthy ? "" : kAlarm));
  }

  std::string segment(char key, std::string_view colour, std::size_t width, double fullness) const {
    if (width == 0) return "";
    const double rest = static_cast<double>(width - 1);
    const auto full = static_cast<std::size_t>(std::lround(std::clamp(fullness, 0.0, 1.0) * rest));
    return terminal_.styled({&key, 1}, fmt::format("7;{}", colour)) +
           terminal_.styled(repeat(used(), full) + repeat(unused(), width - 1 - full), colour);
  }

  void add_bar(const GpuStatus& gpu) {
    const std::vector<Part> parts = parts_on(gpu, status_);
    std::vector<Bytes> sizes;
    sizes.reserve(parts.size() + 2);
    for (const Part& part : parts) {
      const bool has_room = part.slice->state != SliceState::kSuspended;
      sizes.push_back(has_room ? std::max<Bytes>(part.grant->memory_limit, 1) : 0);
    }
    sizes.push_back(std::max<Bytes>(gpu.memory_unmanaged, 0));
    const Bytes ungranted = gpu.drained ? gpu.memory_usable - gpu.memory_granted : gpu.memory_free;
    sizes.push_back(std::max<Bytes>(ungranted, 0));
    const std::vector<std::size_t> cells = apportion(
        sizes, terminal_.columns == Terminal::kUnbounded ? kWidthInAPipe : terminal_.columns);

    std::string bar;
    for (std::size_t i = 0; i < parts.size(); ++i) {
      bar += segment(parts[i].key, parts[i].colour, cells[i],
                     double(parts[i].grant->memory_used) / double(std::max<Bytes>(sizes[i], 1)));
    }
    bar += segment(kUnmanagedKey, kAlarm, cells[parts.size()], 1);
    lines_.push_back(bar +
                     terminal_.styled(repeat(gpu.drained ? "x" : free(), cells.back()), kDim));
  }

  static std::string compute_granted(const SliceStatus& slice, const GrantStatus& grant) {
    if (!grant.compute_limit) return "no limit";
    const std::optional<Compute> other = grant.other_compute_in_force();
    return fmt::format("{}{} {}{}", format_compute(other.value_or(grant.compute_limit->compute)),
                       slice.burst ? "+" : "", shared_under(slice.mode),
                       other ? ", not " + format_compute(grant.compute_limit->compute) : "");
  }

  void add_slices() {
    std::vector<StyledRow> rows;
    for (const GpuStatus& gpu : status_.gpus) {
      const auto place = [&](char key) { return fmt::format("{} {}", gpu.index, key); };
      for (const auto& [slice, grant, key, colour] : parts_on(gpu, status_)) {
        rows.push_back({{place(key), slice->name, slice->user, memory_of(*grant),
                         compute_granted(*slice, *grant), whole_percent(grant->compute_used),
                         grant->was_held() ? format_duration(grant->held()) : "-",
                         std::string(name_of(slice->mode)),
                         slice->state == SliceState::kRunning ? age(slice->started)
                                                              : std::string(name_of(slice->state)),
                         slice->command},
                        colour});
      }
      for (const ProgramStatus& program : gpu.unmanaged) {
        rows.push_back({{place(kUnmanagedKey), fmt::format("PID {}", program.pid),
                         program.user.value_or("?"), format_size(program.memory_used), "no limit",
                         "-", "-", "outside", "-", program.command.value_or("?")},
                        kAlarm});
      }
    }
    std::vector<Column> columns{{"GPU", 8},     {"NAME", 10, 12},  {"USER", 7, 8}, {"MEMORY", 9},
                                {"COMPUTE", 6}, {"BUSY", 5},       {"HELD", 4},    {"MODE", 3},
                                {"TIME", 2},    {"COMMAND", 1, 10}};
    if (std::ranges::none_of(status_.slices, &SliceStatus::has_been_held)) {
      const auto held = std::ranges::find(columns, "HELD", &Column::heading) - columns.begin();
      columns.erase(columns.begin() + held);
      for (StyledRow& row : rows) row.cells.erase(row.cells.begin() + held);
    }
    add_table(columns, std::move(rows));
  }

  void add_queue() {
    std::vector<StyledRow> rows;
    rows.reserve(status_.queue.size());
    for (const QueuedStatus& entry : status_.queue) {
      rows.push_back({{entry.name, entry.user, entry.wants, age(entry.since), entry.reason}});
    }
    add_table({{"QUEUED", 5, 12}, {"USER", 3, 8}, {"WANTS", 4, 16}, {"TIME", 2}, {"WHY", 1, 10}},
              std::move(rows));
    if (const std::int64_t unlisted = status_.queued - std::ssize(status_.queue); unlisted > 0) {
      add(fmt::format("and {} more", unlisted));
    }
  }

  void add_suspension_notes() {
    const std::size_t before = lines_.size();
    for (const SliceStatus& slice : status_.slices) {
      const std::string note = suspension_note(slice);
      if (note.empty()) continue;
      if (lines_.size() == before) add("");
      add(fmt::format("{}: {}", status_.unique_name(slice), note));
    }
  }

  void add_problems() {
    const std::size_t before = lines_.size();
    const auto problem = [&](const std::string& subject, const std::string& text) {
      if (lines_.size() == before) add("");
      add(fmt::format("{}: {}", subject, text), kAlarm);
    };
    for (const int index : status_.missing_gpus) {
      problem(fmt::format("GPU {}", index), Status::kWhyMissing);
    }
    for (const GpuStatus& gpu : status_.gpus) {
      const std::string subject = fmt::format("GPU {}", gpu.index);
      if (gpu.drained) problem(subject, "drained: " + *gpu.drained);
      if (gpu.problem) problem(subject, *gpu.problem);
      if (gpu.mps && gpu.mps->problem) problem(subject, *gpu.mps->problem);
    }
    for (const SliceStatus& slice : status_.slices) {
      for (const std::string& warning : slice.warnings)
        problem(status_.unique_name(slice), warning);
    }
  }

  // The width of each column, which is 0 for one that has been dropped.
  std::vector<std::size_t> fit(const std::vector<Column>& columns,
                               std::vector<std::size_t> natural) const {
    std::vector<std::size_t> order(columns.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](std::size_t i) { return columns[i].worth; });
    for (const std::size_t next_to_go : order) {
      std::vector<std::size_t> widths = natural;
      std::size_t total = 0;
      for (const std::size_t width : widths) total += width == 0 ? 0 : width + (total == 0 ? 0 : 2);
      for (const std::size_t i : order) {
        const std::size_t least = i == order.back() && i == next_to_go ? 1 : columns[i].least;
        if (least == 0 || widths[i] <= least || total <= terminal_.columns) continue;
        const std::size_t taken = std::min(widths[i] - least, total - terminal_.columns);
        widths[i] -= taken;
        total -= taken;
      }
      if (total <= terminal_.columns) return widths;
      natural[next_to_go] = 0;
    }
    return natural;
  }

  void add_table(const std::vector<Column>& columns, std::vector<StyledRow> rows) {
    if (rows.empty()) return;
    Row& headings = rows.emplace(rows.begin())->cells;
    for (const Column& column : columns) headings.emplace_back(column.heading);
    std::vector<std::size_t> widths(columns.size());
    for (auto& [cells, style] : rows) {
      for (std::size_t i = 0; i < cells.size(); ++i) {
        cells[i] = printable(cells[i]);
        widths[i] = std::max(widths[i], display_width(cells[i]));
      }
    }
    widths = fit(columns, widths);

    add("");
    for (const auto& [cells, style] : rows) {
      std::string line;
      for (std::size_t i = 0; i < cells.size(); ++i) {
        if (widths[i] == 0) continue;
        const std::string cell = terminal_.cut(cells[i], widths[i]);
        line += terminal_.styled(cell, i == 0 ? style : "");
        line.append(widths[i] - display_width(cell) + 2, ' ');
      }
      line.erase(line.find_last_not_of(' ') + 1);
      lines_.push_back(terminal_.styled(line, &cells == &headings ? kBold : ""));
    }
  }

  const Status& status_;
  const Terminal& terminal_;
  Timestamp now_;
  std::vector<std::string> lines_;
};

}  // namespace

std::vector<std::string> draw_status(const Status& status, const Terminal& terminal,
                                     Timestamp now) {
  return Picture(status, terminal, now).draw();
}

}  // namespace gpuslice::cli
