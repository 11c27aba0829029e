#include "slices/request.h"

#include "base/error.h"
#include "base/text.h"
#include "base/utf8.h"

namespace gpuslice {
namespace {

void require(bool condition, const std::string& cause, const std::string& next_step = {}) {
  if (!condition) throw Error(Code::kInvalid, cause, next_step);
}

void validate_size(const Demand& demand) {
  require(!demand.share || (!demand.memory && !demand.compute),
          "--share sets memory and compute together",
          "give either --share, or --memory with --compute");
  require(!demand.compute || demand.memory, "--compute needs --memory",
          "add --memory SIZE, or use --share to set both");
  require(demand.memory.value_or(1) > 0, "the memory must be above zero");
  require(demand.share.value_or(Fraction{}).is_valid(), "the share must be above 0 and up to 1");
  require(!demand.compute || (*demand.compute > 0 && *demand.compute <= kWholeGpu),
          "the compute must be above 0% and up to 100%");
  for (const auto& [gpu, size] : demand.sizes) {
    require(std::ranges::count(demand.gpus, gpu) != 0 && size.memory > 0 &&
                size.memory <= demand.memory.value_or(0) && size.compute >= 0 &&
                size.compute <= demand.compute.value_or(0),
            "a GPU's own size must be for one that is named, and within the request's");
  }
}

void validate_gpu_list(const std::vector<std::string>& ids) {
  require(ids.size() <= 64, "a list of GPUs has at most 64 entries");
  for (const std::string& id : ids) require(id.size() <= 48, "a GPU's ID is at most 48 bytes long");
}

void validate_sharing(const Demand& demand) {
  require(demand.processes >= 1 && demand.processes <= kMaxProcessesInSlice,
          fmt::format("--processes must be from 1 to {}", kMaxProcessesInSlice));
  if (!demand.burst) return;
  require(demand.compute || demand.share, "--burst needs a share of compute to guarantee",
          "add --compute or --share");
  require(demand.mode != Mode::kOverlap,
          "mode overlap cannot burst, because MPS fixes a process's SMs when it starts",
          "use --mode isolated, or leave out --burst");
}

void validate_suspending(const Demand& demand) {
  require(!demand.may_be_suspended() || demand.mode != Mode::kOverlap,
          "a job in mode overlap cannot be suspended", "use --mode isolated, or leave out --mode");
  require(demand.suspend_idle.value_or(1ms) > 0ms, "--suspend-idle must be above zero",
          "give a time, such as 2m");
}

}  // namespace

void validate(const Demand& demand) {
  validate_size(demand);
  validate_sharing(demand);
  validate_suspending(demand);
  validate_gpu_list(demand.gpus);
  if (demand.visible_gpus) validate_gpu_list(*demand.visible_gpus);
  require(!demand.gpu_count || demand.gpus.empty(), "--gpus and --gpu cannot be used together",
          "give a count or a list");
  require(demand.count() >= 1 && demand.count() <= kMaxGpusInSlice,
          fmt::format("a slice has from 1 to {} GPUs, not {}", kMaxGpusInSlice, demand.count()),
          "change --gpus or --gpu");
}

void validate(const Request& request) {
  validate(request.demand);
  require(printable(request.name).size() <= kMaxNameLength,
          fmt::format("the name is longer than {} bytes", kMaxNameLength), "choose a shorter one");
  require(request.name.empty() || !trim(request.name).empty(), "the name is blank",
          "choose one that can be seen");
  require(!request.key.empty() && request.key.size() <= kMaxNameLength,
          fmt::format("a request's key has from 1 to {} bytes", kMaxNameLength));
  require(request.command.size() <= kMaxCommandLength,
          fmt::format("a request's command has at most {} bytes", kMaxCommandLength));
  require(request.wait.value_or(0ms) >= 0ms, "the time to wait is negative");
  require(!request.keep || (!request.name.empty() && !request.is_a_schedulers()),
          "--keep needs --name", "the room is kept for the next job of that name");
  require(request.keep.value_or(0ms) >= 0ms && request.keep <= kLongestKeep,
          "--keep takes an hour at most", "give a shorter time");
  require(request.lease || request.container || request.labels.empty(),
          "only a lease or a container's slice can have labels");
  require(!request.lease || !request.container, "a lease says for itself that it is a container's");
  require(!request.is_a_schedulers() || !request.demand.may_be_suspended(),
          "a scheduler's slice cannot be suspended", "use the scheduler's own pre-emption");
}

std::string describe(const Demand& demand) {
  const int count = demand.count();
  if (demand.is_whole_gpu()) {
    return count == 1 ? "a whole GPU" : fmt::format("{} whole GPUs", count);
  }
  if (demand.share) {
    return fmt::format("{}/{} of {}", demand.share->numerator, demand.share->denominator,
                       count == 1 ? "a GPU" : fmt::format("each of {} GPUs", count));
  }
  std::string text = format_size(demand.memory.value_or(0));
  if (demand.compute) text += fmt::format(" and {} of compute", format_compute(*demand.compute));
  if (!demand.sizes.empty()) text = "up to " + text;
  return count == 1 ? text : fmt::format("{} on each of {} GPUs", text, count);
}

std::string summarize_command(const std::vector<std::string>& command) {
  std::string line;
  for (const std::string& word : command) {
    if (line.size() > kMaxCommandLength) break;
    line += (line.empty() ? "" : " ") + printable(shell_quote(word.substr(0, kMaxCommandLength)));
  }
  return abbreviate(line, kMaxCommandLength);
}

// The line may be a shell's. Where it is not plain what the program is, nothing is shown.
std::string without_arguments(std::string_view command) {
  for (const std::string& word : words(command)) {
    const std::size_t end = word.find_first_of("\"$&'(;<>\\`|");
    if (word.find('=') != std::string::npos) {
      if (end == std::string::npos) continue;
      break;
    }
    if (end == 0) break;
    const std::string program = word.substr(0, end);
    return command == program ? program : program + " ...";
  }
  return command.empty() ? "" : "...";
}

}  // namespace gpuslice
