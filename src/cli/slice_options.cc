#include "cli/slice_options.h"

#include "base/error.h"
#include "base/text.h"
#include "cli/suggestions.h"
#include "ui/remark.h"

namespace gpuslice::cli {
namespace {

std::optional<Mode> parse_mode(const std::string& text) {
  const auto mode = mode_named(text);
  if (!mode && text != "auto") {
    throw Error(Code::kInvalid, fmt::format("'{}' is not a mode", text),
                "use auto, overlap or isolated");
  }
  return mode;
}

Priority parse_priority(const std::string& text) {
  if (const auto priority = priority_named(text)) return *priority;
  throw Error(Code::kInvalid, fmt::format("'{}' is not a priority", text),
              "use low, normal or high");
}

Packing parse_placement(const std::string& text) {
  if (text == "pack" || text == "spread") return text == "pack" ? Packing::kPack : Packing::kSpread;
  throw Error(Code::kInvalid, fmt::format("'{}' is not a placement", text), "use pack or spread");
}

std::vector<std::string> parse_gpu_list(const std::string& text) {
  std::vector<std::string> ids = split(text, ',');
  for (std::string& id : ids) id = trim(id);
  return ids;
}

}  // namespace

int parse_count(const std::string& text) {
  const auto count = parse_integer<int>(text);
  if (!count || *count < 1) {
    throw Error(Code::kInvalid, fmt::format("'{}' is not a count", text),
                "give a whole number from 1");
  }
  return *count;
}

void add_demand_options(Parser& command, Demand& demand) {
  const auto add = [&](const char* name, const char* value_name, auto& field, auto parse,
                       const char* help) {
    command.option(
        name, value_name, [&field, parse](const std::string& text) { field = parse(text); }, help);
  };
  add("--memory", "SIZE", demand.memory, parse_size, "Memory on each GPU, such as 6G or 512M");
  add("--compute", "PCT", demand.compute, parse_compute,
      "Percent of each GPU's compute; needs --memory");
  add("--share", "FRACTION", demand.share, parse_fraction,
      "Memory and compute together: 1/4, 0.25 or 25%");
  add("--gpus", "COUNT", demand.gpu_count, parse_count, "How many GPUs (default 1)");
  add("--gpu", "ID,...", demand.gpus, parse_gpu_list, "Which GPUs: index, UUID or a UUID's prefix");
  add("--mode", "MODE", demand.mode, parse_mode,
      "auto (default), overlap (MPS) or isolated (take turns)");
  add("--processes", "N", demand.processes, parse_count,
      "In mode overlap, divide compute among N processes");
  command.flag("--burst", demand.burst, "Use idle compute beyond the share");
  add("--priority", "LEVEL", demand.priority, parse_priority,
      "low, normal (default) or high, for room and spare time");
  command.flag("--suspendable", demand.suspendable,
               "May be suspended, on request or for a higher priority");
  add("--suspend-idle", "TIME", demand.suspend_idle, parse_duration,
      "Give up its room when idle so long, and wake on demand");
  add("--placement", "HOW", demand.placement, parse_placement,
      "pack (the fullest GPU) or spread (the least busy)");
  command.suggest("--placement", [] { return words("pack spread"); });
  command.suggest("--priority", [] { return words("low normal high"); });
  command.suggest("--gpu", gpu_ids);
  command.suggest("--mode", [] { return words("auto overlap isolated"); });
}

void add_coded_errors_option(Parser& command) {
  const auto divert = [command](const std::string&) mutable {
    command.divert_failures([](const Error& error) {
      remark(fmt::format("failed {} {}", static_cast<int>(error.code()), error.what()));
    });
  };
  command.flag_with_value("--coded-errors", divert, "");
}

void add_request_options(Parser& command, Request& request) {
  add_demand_options(command, request.demand);
  command.option(
      "--name", "NAME", [&request](const std::string& name) { request.name = name; },
      "What ls, set and stop call it");
  add_wait_option(command, request.wait, "Queue for room; --wait=TIME gives up after TIME");
  command.option(
      "--keep", "TIME",
      [&request](const std::string& text) { request.keep = parse_duration(text); },
      "When it ends, hold its room so long for the same --name");
}

void add_wait_option(Parser& command, std::optional<Milliseconds>& wait, const std::string& help) {
  command.flag_with_value(
      "--wait",
      [&wait](const std::string& text) {
        wait = text.empty() ? Deadline::never().left() : parse_duration(text);
      },
      help);
}

}  // namespace gpuslice::cli
