#include <array>
#include <csignal>
#include <memory>

#include "base/text.h"
#include "cli/commands.h"
#include "cli/exit_status.h"
#include "client/client.h"
#include "client/visibility.h"
#include "entry/enclosing.h"
#include "policy/selection.h"
#include "selftest/checks.h"
#include "selftest/load.h"
#include "ui/remark.h"
#include "ui/terminal.h"

namespace gpuslice::cli {
namespace {

using namespace selftest;

constexpr int kSomeSkipped = 3;

struct Selftest {
  std::vector<std::string> checks;
  std::vector<std::string> gpus;
  Milliseconds duration = 5s;
  bool json = false;
  bool nvml_view = false;
};

std::vector<Check> choose_checks(const std::vector<std::string>& names) {
  std::vector<std::string> known;
  std::vector<Check> chosen;
  for (const Check& check : all_checks()) {
    known.emplace_back(check.name);
    if (names.empty() || std::ranges::count(names, check.name) > 0) chosen.push_back(check);
  }
  for (const std::string& name : names) {
    if (std::ranges::count(known, name) > 0) continue;
    throw Error(Code::kInvalid, fmt::format("there is no check named '{}'", name),
                "choose from " + join(known, ", "));
  }
  return chosen;
}

// Unless they are named, the emptiest of each model.
std::vector<GpuStatus> choose_gpus(const std::vector<std::string>& ids) {
  const std::vector<GpuStatus> present = Client().status().gpus;
  const std::vector<GpuState> gpu_states = identities_of(present);
  std::vector<GpuStatus> gpus;
  for (const GpuState* gpu_state :
       select_gpus({.gpus = ids, .visible_gpus = visible_gpus()}, gpu_states)) {
    gpus.push_back(present[gpu_state - gpu_states.data()]);
  }
  if (!ids.empty()) return gpus;

  std::vector<GpuStatus> chosen;
  const auto taken = [](const GpuStatus& gpu) {
    return std::pair(!gpu.healthy, gpu.memory_granted + gpu.memory_unmanaged);
  };
  for (const GpuStatus& gpu : gpus) {
    const auto rival = std::ranges::find(chosen, gpu.name, &GpuStatus::name);
    if (rival == chosen.end()) {
      chosen.push_back(gpu);
    } else if (taken(gpu) < taken(*rival)) {
      *rival = gpu;
    }
  }
  return chosen;
}

// Findings are shown as they come. With --json that is on stderr.
class Commentary {
 public:
  explicit Commentary(int stream) : stream_(stream), terminal_(Terminal::at(stream)) {}

  void say(const std::string& line) const {
    write_remark(stream_, fmt::format("{}{}\n", terminal_.interactive ? "\r\x1b[K" : "", line));
  }

  void begin(const Check& check) const {
    if (!terminal_.interactive) return;
    const std::string line = fmt::format("  ....  {:<11}  {}", check.name, check.claim);
    write_remark(stream_, terminal_.cut(line, terminal_.columns - 1));
  }

  void end(const Finding& finding, bool may_be_skipped) {
    constexpr std::string_view kStyles[] = {"32", "1;31", "33"};
    const auto verdict = static_cast<std::size_t>(finding.verdict);
    ++counts_.at(verdict);
    is_incomplete_ = is_incomplete_ || (finding.verdict == Verdict::kSkip && !may_be_skipped);
    const std::size_t tries = finding.earlier_tries.size() + 1;
    say(fmt::format("  {}  {:<11}  {}{}",
                    terminal_.styled(name_of(finding.verdict), kStyles[verdict]), finding.check,
                    printable(finding.detail), tries > 1 ? fmt::format(" (try {})", tries) : ""));
  }

  int conclude() const {
    const auto [passed, failed, skipped] = counts_;
    say(fmt::format("{} passed, {} failed, {} skipped.", passed, failed, skipped));
    if (failed > 0 && stream_ == STDOUT_FILENO) {
      say("Try 'gpuslice doctor'. For a bug report, attach the output of 'gpuslice selftest "
          "--json'.");
    }
    return failed > 0 ? kSomeFailed : is_incomplete_ ? kSomeSkipped : 0;
  }

 private:
  int stream_;
  Terminal terminal_;
  std::array<int, 3> counts_{};
  bool is_incomplete_ = false;
};

int run_selftest(const Selftest& options) {
  if (options.nvml_view) {
    fmt::print("{}", describe_nvml_view());
    return 0;
  }
  const std::vector<Check> checks = choose_checks(options.checks);
  refuse_to_nest();
  const std::vector<GpuStatus> gpus = choose_gpus(options.gpus);
  Commentary commentary(options.json ? STDERR_FILENO : STDOUT_FILENO);
  std::vector<GpuReport> reports;
  catch_interrupts();
  try {
    for (const GpuStatus& gpu : gpus) {
      commentary.say(printable(fmt::format("GPU {}: {}, {}", gpu.index, gpu.name, gpu.uuid.text)));
      Examination examination(gpu, options.duration);
      for (const Check& check : checks) {
        commentary.begin(check);
        commentary.end(examination.run(check), check.is_opt_in && options.checks.empty());
      }
      reports.push_back(examination.report());
    }
  } catch (const Interrupted& interrupted) {
    commentary.say("Interrupted. The test's jobs have been ended.");
    signal(interrupted.signal, SIG_DFL);
    raise(interrupted.signal);
    return 128 + interrupted.signal;
  }
  if (options.json) fmt::print("{}", to_json(reports));
  return commentary.conclude();
}

}  // namespace

void add_selftest_command(Parser& program) {
  const auto options = std::make_shared<Selftest>();
  Parser command = program.subcommand("selftest", "Prove that the limits hold on these GPUs");
  command.option(
      "--only", "CHECK,...",
      [options](const std::string& text) { options->checks = words(text, ", "); },
      "Which checks (default: all)");
  command.option(
      "--gpu", "ID,...", [options](const std::string& text) { options->gpus = words(text, ", "); },
      "Which GPUs (default: the emptiest of each model)");
  command.option(
      "--duration", "TIME",
      [options](const std::string& text) {
        options->duration = parse_duration(text);
        if (options->duration < 1s || options->duration > 1h) {
          throw Error(Code::kInvalid, fmt::format("'{}' is not from 1s to 1h", text));
        }
      },
      "Of each measurement (default 5s)");
  command.flag("--json", options->json, "Print a report for a bug, with what MPS replied");
  command.flag("--nvml-view", options->nvml_view, "");
  std::string footer = "Checks:\n";
  for (const Check& check : all_checks()) {
    footer += fmt::format("  {:<13}{}\n", check.name, check.claim);
  }
  command.footer(footer +
                 "The exit status is 0 if all pass, 1 if any fails, or else 3 if any is skipped.");
  command.action([options] { return run_selftest(*options); }, kOwnFailure);
}

}  // namespace gpuslice::cli
