#include <CLI/CLI.hpp>
#include <charconv>
#include <cstdio>

#include "base/error.h"
#include "load/workload.h"

namespace gpuslice::load {
namespace {

constexpr int kUsageError = 2;

// Finer than the product's durations, since kernels last microseconds.
std::chrono::nanoseconds parse_time(std::string_view text) {
  static const std::map<std::string_view, double> kUnits = {{"ns", 1},  {"us", 1e3}, {"ms", 1e6},
                                                            {"s", 1e9}, {"m", 60e9}, {"h", 3600e9}};
  if (text == "0") return {};
  double number = 0;
  const auto [rest, error] = std::from_chars(text.begin(), text.end(), number);
  const auto unit = kUnits.find({rest, text.end()});
  const bool in_range = unit != kUnits.end() && number >= 0 && number * unit->second < 1e18;
  if (error != std::errc() || !in_range) {
    throw Error(Code::kInvalid, fmt::format("'{}' is not a time", text),
                "give a number and one of ns, us, ms, s, m or h");
  }
  return std::chrono::nanoseconds(std::llround(number * unit->second));
}

int run_command(int argc, char** argv) {
  Workload workload;
  CLI::App app("Holds GPU memory and runs kernels of a set length.", "gpuslice-load");
  const auto add = [&](const char* flag, const char* kind, auto& target, auto parse,
                       const char* help) {
    const auto store = [&target, parse](const std::string& text) { target = parse(text); };
    app.add_option_function<std::string>(flag, store, help)->option_text(kind);
  };
  const std::map<std::string, Launch> paths = {{"plain", Launch::kPlain},
                                               {"ex", Launch::kExtended},
                                               {"cooperative", Launch::kCooperative},
                                               {"graph", Launch::kGraph}};
  std::string path = "plain";
  const CLI::Range counts(int64_t{0}, INT64_MAX);
  const CLI::Range sizes(1, INT32_MAX);

  add("--memory", "SIZE", workload.memory, parse_size, "allocate this much");
  app.add_option("--kernels", workload.kernels, "launch so many [100, or no limit with --duration]")
      ->check(counts)
      ->option_text("N");
  add("--kernel-time", "TIME", workload.kernel_time, parse_time, "the length of each [1ms]");
  app.add_option("--launch", path, "the call to launch with")
      ->check(CLI::IsMember(paths))
      ->option_text("plain|ex|cooperative|graph");
  add("--duration", "TIME", workload.duration, parse_time, "stop launching after this long");
  add("--pause", "TIME", workload.pause, parse_time,
      "leave the GPU idle for this long after each batch");
  add("--host-time", "TIME", workload.host_time, parse_time,
      "keep the CPU busy for this long before each launch");
  add("--period", "TIME", workload.period, parse_time,
      "start batches at random, about this far apart, as requests arrive");
  app.add_option("--batch", workload.batch, "kernels between pauses, or in a step [1]")
      ->check(sizes)
      ->option_text("N");
  app.add_option("--blocks", workload.blocks, "the size of each kernel's grid [1]")
      ->check(sizes)
      ->option_text("N");
  app.add_option("--device", workload.device, "the CUDA device [0]")->option_text("N");
  app.add_flag("--per-thread-stream", workload.per_thread_stream,
               "use the per-thread default stream");
  app.add_flag("--progress", workload.progress,
               "keep printing the monotonic clock's seconds and the kernels finished");
  app.add_flag("--steps", workload.steps,
               "wait for each batch, and print the monotonic clock's seconds at its start and end");
  app.add_flag("--verify", workload.verifies,
               "fill the memory, wait for SIGUSR1, and fail unless it holds the same bytes");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  workload.launch = paths.at(path);
  if (!workload.kernels && !workload.duration) workload.kernels = 100;
  run(workload);
  return 0;
}

}  // namespace
}  // namespace gpuslice::load

int main(int argc, char** argv) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  try {
    return gpuslice::load::run_command(argc, argv);
  } catch (const gpuslice::Error& error) {
    std::fprintf(stderr, "gpuslice-load: %s\n", error.what());
    return error.code() == gpuslice::Code::kInvalid ? gpuslice::load::kUsageError : 1;
  }
}
