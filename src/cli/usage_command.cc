#include <ctime>
#include <memory>

#include "base/text.h"
#include "cli/commands.h"
#include "cli/slice_options.h"
#include "client/client.h"
#include "protocol/json.h"
#include "ui/remark.h"
#include "ui/table.h"

namespace gpuslice::cli {
namespace {

struct UsageOptions {
  protocol::AskUsage question;
  bool json = false;
  bool csv = false;
};

// "30d" ago, or the start of "2026-03-01" here.
Timestamp parse_since(const std::string& text) {
  if (text.find_first_of("-/") == std::string::npos) {
    const auto then =
        std::chrono::system_clock::now().time_since_epoch() / 1ms - parse_duration(text).count();
    return static_cast<double>(then) / 1e3;
  }
  std::tm date{.tm_isdst = -1};
  const char* end = strptime(text.c_str(), "%Y-%m-%d", &date);
  const int day = date.tm_mday;
  const std::time_t start = std::mktime(&date);
  if (end == nullptr || *end != '\0' || text.find('-') != 4 || date.tm_mday != day) {
    throw Error(Code::kInvalid, fmt::format("'{}' is not a date", text),
                "write it as 2026-03-01, or give a time such as 30d");
  }
  return static_cast<double>(start);
}

std::string parse_grouping(const std::string& text) {
  if (text == "user" || text == "gpu" || text == "name") return text;
  throw Error(Code::kInvalid, fmt::format("usage is not summed by '{}'", text),
              "use user, gpu or name");
}

Row key_headings(const std::string& by) {
  if (by == "gpu") return {"GPU", "UUID"};
  return by == "name" ? Row{"USER", "NAME"} : Row{"USER"};
}

Row key_cells(const UsageRow& row, const std::string& by) {
  if (by == "gpu") {
    const int index = row.gpu.value_or(-1);
    return {index >= 0 ? std::to_string(index) : "", row.uuid.value_or(GpuUuid()).text};
  }
  return by == "name" ? Row{row.user.value_or(""), row.name.value_or("")}
                      : Row{row.user.value_or("")};
}

// With enough digits that a few seconds do not read as nothing.
std::string hours(double seconds) {
  return fmt::format("{:.{}f}", seconds / 3600, seconds >= 360 || seconds == 0 ? 2 : 4);
}

std::string usage_table(const UsageReport& report, const std::string& by) {
  if (report.rows.empty()) return "No jobs.\n";
  std::vector<Row> rows{key_headings(by)};
  rows[0].insert(rows[0].end(), {"JOBS", "FAILED", "GRANTED", "USED", "USED%", "BUSY", "PEAK"});
  for (const UsageRow& sum : report.rows) {
    Row& row = rows.emplace_back(key_cells(sum, by));
    if (by == "gpu") row[1].resize(std::min<std::size_t>(row[1].size(), 12));  // as in ls
    row.insert(
        row.end(),
        {std::to_string(sum.jobs), std::to_string(sum.failed), hours(sum.gpu_seconds),
         hours(sum.used_gpu_seconds),
         sum.gpu_seconds > 0 ? fmt::format("{:.0f}%", 100 * sum.used_gpu_seconds / sum.gpu_seconds)
                             : "-",
         sum.busy_seconds ? hours(*sum.busy_seconds) : "-", format_need(sum.memory_peak)});
  }
  return format_table(std::move(rows)) +
         "\nGRANTED, USED (at each job's peak) and BUSY are GPU-hours.\n"
         "BUSY is known only for jobs in mode isolated.\n";
}

std::string usage_csv(const UsageReport& report, const std::string& by) {
  std::string text =
      lower_case(join(key_headings(by), ",")) +
      ",jobs,failed,out_of_memory,gpu_seconds,used_gpu_seconds,busy_seconds,memory_peak\r\n";
  for (const UsageRow& row : report.rows) {
    for (const std::string& cell : key_cells(row, by)) text += csv_text(cell) + ",";
    const std::optional<double> busy = row.busy_seconds;
    text += fmt::format("{},{},{},{:.3f},{:.3f},{},{}\r\n", row.jobs, row.failed, row.out_of_memory,
                        row.gpu_seconds, row.used_gpu_seconds,
                        busy ? fmt::format("{:.3f}", *busy) : "", row.memory_peak);
  }
  return text;
}

int show_usage(const UsageOptions& options) {
  const UsageReport report = Client().usage(options.question);
  fmt::print("{}", options.json  ? protocol::encode(report)
                   : options.csv ? usage_csv(report, options.question.by)
                                 : usage_table(report, options.question.by));
  for (const std::string& note : report.notes) remark("gpuslice: " + note);
  return 0;
}

}  // namespace

void add_usage_command(Parser& program) {
  const auto options = std::make_shared<UsageOptions>();
  Parser command = program.subcommand("usage", "Sum the GPU-hours that were granted and used");
  command.option(
      "--since", "TIME",
      [options](const std::string& text) { options->question.since = parse_since(text); },
      "So long ago, such as 30d, or a date: 2026-03-01");
  command.option(
      "--by", "user|gpu|name",
      [options](const std::string& text) { options->question.by = parse_grouping(text); },
      "What each row is for (default user)");
  command.flag("--json", options->json, "As JSON, in seconds and bytes");
  command.flag("--csv", options->csv, "As CSV, in seconds and bytes");
  add_coded_errors_option(command);
  command.check([options] {
    if (options->json && options->csv)
      throw Error(Code::kInvalid, "--json and --csv cannot be used together", "give one");
  });
  command.action([options] { return show_usage(*options); });
}

}  // namespace gpuslice::cli
