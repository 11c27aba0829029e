#include <memory>

#include "base/text.h"
#include "cli/commands.h"
#include "cli/slice_options.h"
#include "cli/suspension_note.h"
#include "client/client.h"
#include "protocol/json.h"
#include "ui/table.h"

namespace gpuslice::cli {
namespace {

struct Ls {
  bool json = false;
  bool all = false;
};

std::string age(Timestamp since, std::optional<Timestamp> until = std::nullopt) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  const std::chrono::duration<double> length(std::max(0.0, until.value_or(now.count()) - since));
  return format_duration(std::chrono::duration_cast<Milliseconds>(length));
}

std::string gpu_table(const std::vector<GpuStatus>& gpus) {
  constexpr std::size_t kShortUuid = 12;
  std::vector<Row> rows{{"GPU", "UUID", "MODEL", "USABLE", "GRANTED", "FREE", "COMPUTE", "MPS"}};
  for (const GpuStatus& gpu : gpus) {
    rows.push_back({gpu.index.text(), gpu.uuid.text.substr(0, kShortUuid), gpu.name,
                    format_size(gpu.memory_usable), format_size(gpu.memory_granted),
                    !gpu.healthy  ? "unhealthy"
                    : gpu.drained ? "drained"
                                  : format_size(gpu.memory_free),
                    format_compute(gpu.compute_granted.compute), gpu.mps ? gpu.mps->state : "-"});
  }
  return format_table(std::move(rows));
}

std::string compute_cell(const SliceStatus& slice, const GrantStatus& grant) {
  if (!grant.compute_limit) return "no limit";
  std::string cell = fmt::format("{} of {}{}", format_compute(grant.compute_limit->compute),
                                 shared_under(slice.mode), slice.burst ? ", burst" : "");
  if (const auto other = grant.other_compute_in_force())
    cell += fmt::format(" ({} in force)", format_compute(*other));
  return cell;
}

// A slice has a row for each of its GPUs.
std::string slice_table(const std::vector<SliceStatus>& slices, bool all) {
  std::vector<Row> rows{{"NAME", "USER", "GPU", "MEMORY", "COMPUTE", "MODE", "TIME"}};
  const bool shows_held = std::ranges::any_of(slices, &SliceStatus::has_been_held);
  if (shows_held) rows[0].emplace_back("HELD");
  if (all) rows[0].insert(rows[0].end(), {"STATE", "PEAK", "REFUSED", "EXIT"});
  rows[0].emplace_back("COMMAND");
  for (const SliceStatus& slice : slices) {
    for (const GrantStatus& grant : slice.gpus) {
      const auto once = [&](const std::string& cell) {
        return &grant == slice.gpus.data() ? cell : "";
      };
      Row& row = rows.emplace_back(
          Row{once(slice.name), once(slice.user), grant.index < 0 ? "?" : grant.index.text(),
              fmt::format("{} / {}", slice.ended ? "-" : format_size(grant.memory_used),
                          format_size(grant.memory_limit)),
              compute_cell(slice, grant), once(std::string(name_of(slice.mode))),
              once(slice.state == SliceState::kKept ? "kept" : age(slice.started, slice.ended))});
      if (shows_held) row.push_back(grant.was_held() ? format_duration(grant.held()) : "-");
      if (all) {
        const std::optional<int> exit_status = slice.exit_status;
        row.insert(row.end(), {once(std::string(name_of(slice.state))),
                               format_need(grant.memory_peak), std::to_string(grant.refusals),
                               once(exit_status ? std::to_string(*exit_status) : "-")});
      }
      row.push_back(once(slice.command));
    }
  }
  return format_table(std::move(rows));
}

std::string unmanaged_table(const std::vector<GpuStatus>& gpus) {
  std::vector<Row> rows{{"OUTSIDE GPUSLICE", "USER", "GPU", "MEMORY", "COMMAND"}};
  for (const GpuStatus& gpu : gpus) {
    for (const ProgramStatus& program : gpu.unmanaged) {
      rows.push_back({fmt::format("PID {}", program.pid), program.user.value_or("?"),
                      gpu.index.text(), format_size(program.memory_used),
                      program.command.value_or("?")});
    }
  }
  return rows.size() > 1 ? format_table(std::move(rows)) : "";
}

std::string queue_table(const Status& status) {
  if (status.queue.empty()) return "";
  std::vector<Row> rows{{"QUEUED", "USER", "WANTS", "TIME", "WHY"}};
  for (const QueuedStatus& entry : status.queue) {
    rows.push_back({entry.name, entry.user, entry.wants, age(entry.since), entry.reason});
  }
  const std::int64_t unlisted = status.queued - std::ssize(status.queue);
  return format_table(std::move(rows)) +
         (unlisted > 0 ? fmt::format("and {} more\n", unlisted) : "");
}

std::vector<std::string> notes_on(const SliceStatus& slice) {
  std::vector<std::string> notes;
  notes.reserve(slice.warnings.size());
  for (const std::string& warning : slice.warnings) notes.push_back("warning: " + warning);
  if (std::string note = suspension_note(slice); !note.empty()) notes.push_back(std::move(note));
  if (slice.seconds_left) {
    const std::string left =
        format_duration(Milliseconds(static_cast<std::int64_t>(*slice.seconds_left * 1e3)));
    notes.push_back(slice.state == SliceState::kKept
                        ? fmt::format("has ended, and its room is kept for {} more", left)
                        : fmt::format("has {} of its run time left", left));
  }
  const auto neediest = std::ranges::max_element(slice.gpus, {}, &GrantStatus::memory_needed);
  if (slice.ended && slice.exit_status != 0 && neediest != slice.gpus.end() &&
      neediest->memory_needed) {
    notes.push_back(fmt::format(
        "was refused {}, for which it needs at least --memory {}",
        format_need(neediest->memory_refused.value_or(0)),
        spell_need(std::max(neediest->memory_peak, neediest->memory_needed.value_or(0)))));
  }
  return notes;
}

// Problems, and the reason for each mode. Slices that have the same reason share a line.
std::string notes(const Status& status) {
  std::string text;
  const auto add = [&](const std::string& subject, const std::string& note) {
    text += printable(fmt::format("{}: {}", subject, note)) + "\n";
  };
  std::map<std::string, std::vector<std::string>> names_by_reason;
  for (const SliceStatus& slice : status.slices) {
    if (slice.ended || slice.state == SliceState::kKept) continue;
    names_by_reason[fmt::format("{} ({})", name_of(slice.mode), slice.mode_reason)].push_back(
        status.unique_name(slice));
  }
  for (auto& [reason, names] : names_by_reason) {
    constexpr std::size_t kMostNames = 6;
    const std::size_t count = names.size();
    names.resize(std::min(count, kMostNames));
    add(join(names, ", ") +
            (count > kMostNames ? fmt::format(" and {} more", count - kMostNames) : ""),
        reason);
  }
  for (const int index : status.missing_gpus)
    add(fmt::format("GPU {}", index), Status::kWhyMissing);
  for (const GpuStatus& gpu : status.gpus) {
    const std::string subject = fmt::format("GPU {}", gpu.index);
    if (gpu.drained) add(subject, "drained: " + *gpu.drained);
    if (gpu.problem) {
      add(subject, "unhealthy: " + *gpu.problem);
    } else if (gpu.mps && gpu.mps->problem) {
      add(subject, "unhealthy for mode overlap: " + *gpu.mps->problem);
    }
  }
  for (const SliceStatus& slice : status.slices) {
    for (const std::string& note : notes_on(slice)) add(status.unique_name(slice), note);
  }
  return text;
}

int list(const Ls& ls) {
  const Status status = Client().status({.ended_too = ls.all});
  if (ls.json) {
    fmt::print("{}", protocol::encode(status));
    return 0;
  }
  std::vector<std::string> sections{
      gpu_table(status.gpus),
      status.slices.empty() ? "No slices.\n" : slice_table(status.slices, ls.all),
      unmanaged_table(status.gpus), queue_table(status), notes(status)};
  std::erase(sections, "");
  fmt::print("{}", join(sections, "\n"));
  return 0;
}

}  // namespace

void add_ls_command(Parser& program) {
  const auto ls = std::make_shared<Ls>();
  Parser command = program.subcommand("ls", "List the GPUs, the slices and the queue");
  command.flag("--json", ls->json, "As JSON, with sizes in bytes");
  command.flag("--all", ls->all, "Recent jobs too, with their peak memory and refused allocations");
  command.action([ls] { return list(*ls); });
}

}  // namespace gpuslice::cli
