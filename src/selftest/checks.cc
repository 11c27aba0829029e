#include "selftest/checks.h"

#include <csignal>
#include <memory>

#include "base/text.h"
#include "client/client.h"
#include "config/config.h"
#include "mps/turn.h"
#include "nvidia/nvml.h"
#include "selftest/load.h"

namespace gpuslice::selftest {
namespace {

constexpr Bytes kCap = 2 * kGiB;

constexpr const char* kIdle = "--kernels 1 --pause 2m --progress";
constexpr const char* kBusy = "--kernel-time 20ms --duration 2m --progress";

bool has_run_a_kernel(const Load::Output& output) { return !output.samples.empty(); }

double seconds_now() {
  return std::chrono::duration<double>(Clock::now().time_since_epoch()).count();
}

// Only questions, and two that are wrong on purpose: how MPS words its errors is not documented.
std::vector<Transcript> question_mps(const mps::Site& site) {
  std::vector<Transcript> replies;
  const auto ask = [&](const std::string& question, const char* flag = nullptr) {
    if (!replies.empty() && !replies.back().status) return std::string();  // It has hung.
    Command control{{mps::control_program()}, mps::clean_environment()};
    if (flag != nullptr) control.arguments.emplace_back(flag);
    control.environment.set(mps::kPipeVariable, site.pipe_directory);
    const mps::Turn turn(site, Milliseconds(2s));
    const Outcome outcome =
        flag != nullptr ? run(control, Deadline(5s)) : turn->quote(question, Deadline(5s));
    replies.push_back(
        {flag != nullptr ? flag : question, outcome.status, outcome.out, outcome.err});
    return outcome.out;
  };
  ask("", "-v");
  for (const std::string& server : words(ask("get_server_list"))) {
    if (!parse_integer<pid_t>(server)) continue;
    for (const char* question : {"get_server_status", "get_client_list", "get_device_client_list",
                                 "get_active_thread_percentage"}) {
      ask(fmt::format("{} {}", question, server));
    }
    ask(fmt::format("get_device_pinned_mem_limit {} 0", server));
  }
  for (const char* question :
       {"ps", "get_default_active_thread_percentage", "get_default_device_pinned_mem_limit 0",
        "get_default_client_priority", "get_client_list 1", "get_nothing"}) {
    ask(question);
  }
  return replies;
}

}  // namespace

std::span<const Check> all_checks() {
  // They run in this order. The last one can leave MPS in need of a restart, so none may follow it.
  static constexpr Check kChecks[] = {
      {"cap", "a job's processes together cannot pass its cap", &Examination::check_cap},
      {"driver-cap", "the driver holds a job that has no quota library to its cap",
       &Examination::check_driver_cap, true},
      {"view", "CUDA and NVML show a job its slice as the GPU", &Examination::check_view},
      {"time-shares", "jobs in mode isolated get their shares of time",
       &Examination::check_time_shares},
      {"suspend", "a job's memory is the same after it is suspended and resumed",
       &Examination::check_suspend, true},
      {"mps", "a job in mode overlap attaches to MPS", &Examination::check_mps},
      {"sm-shares", "jobs in mode overlap get their shares of SMs", &Examination::check_sm_shares},
      {"throughput", "four small jobs do more overlapped than taking turns",
       &Examination::check_throughput},
      {"stop", "stopping a busy job spares its neighbour", &Examination::check_stop}};
  return kChecks;
}

const Finding& Examination::run(const Check& check) {
  finding_ = {std::string(check.name)};
  const auto began = Clock::now();
  const auto skip = [&](std::string reason) {
    finding_.verdict = Verdict::kSkip;
    finding_.detail = std::move(reason);
  };
  try {
    (this->*check.run)();
  } catch (const Skipped& skipped) {
    skip(skipped.reason);
  } catch (const Error& error) {
    error.code() == Code::kNoCapacity ? skip(error.cause()) : conclude(false, error.cause());
  }
  finding_.time = std::chrono::duration_cast<Milliseconds>(Clock::now() - began);
  if (check.run == &Examination::check_mps) mps_is_broken_ = finding_.verdict == Verdict::kFail;
  return report_.findings.emplace_back(std::move(finding_));
}

Demand Examination::demand(Mode mode, Bytes memory, int percent) const {
  return {.memory = memory,
          .compute = percent != 0 ? std::optional(percent * (kWholeGpu / 100)) : std::nullopt,
          .gpus = {report_.gpu.uuid.text},
          .mode = mode};
}

void Examination::conclude(bool passed, std::string detail) {
  finding_.verdict = passed ? Verdict::kPass : Verdict::kFail;
  finding_.detail = std::move(detail);
}

void Examination::require_mps() const {
  if (mps_is_broken_) throw Skipped{"it needs MPS"};
}

// Whether anything but this test is on the GPU, or with `mode`, any slice in that mode.
bool Examination::has_company(std::optional<Mode> mode) const {
  const Status status = Client().status();
  const GpuUuid& uuid = report_.gpu.uuid;
  const auto is_neighbour = [&](const SliceStatus& slice) {
    return slice.state == SliceState::kRunning && mode.value_or(slice.mode) == slice.mode &&
           std::ranges::count(slice.gpus, uuid, &GrantStatus::uuid) > 0;
  };
  const auto has_unmanaged = [&](const GpuStatus& gpu) {
    return !mode && gpu.uuid == uuid && !gpu.unmanaged.empty();
  };
  return std::ranges::any_of(status.slices, is_neighbour) ||
         std::ranges::any_of(status.gpus, has_unmanaged);
}

// Under MPS, its own memory limit would hide a broken quota library. So this uses mode isolated.
void Examination::check_cap() {
  const std::string over_half = fmt::format("--memory {}M", kCap / 2 / kMiB + 2);
  Load first(demand(Mode::kIsolated, kCap), fmt::format("{} {}", over_half, kIdle),
             finding_.programs);
  // The first process needs some memory to load its kernel. If the second started before that, its
  // context could take that memory, and the first would fail.
  first.wait_until(has_run_a_kernel, "get half of its slice");
  const Outcome second = first.run_beside("gpuslice-load", over_half + " --kernels 0");
  if (second.status == 0) {
    return conclude(
        false, fmt::format("two processes each got over half of a {} slice", format_size(kCap)));
  }
  // A GPU that was simply full would give the same error.
  const std::vector<SliceStatus> slices = Client().status({.name = first.slice().name}).slices;
  const bool by_the_cap = !slices.empty() && slices[0].gpus.at(0).refusals > 0;
  if (!by_the_cap || second.err.find("CUDA_ERROR_OUT_OF_MEMORY") == std::string::npos) {
    return conclude(false, fmt::format("a second process failed, but not because of the cap: {}",
                                       second.status ? trim(second.err) : "it hung"));
  }
  conclude(true, fmt::format("one process got half of a {} slice, and a second was refused as much",
                             format_size(kCap)));
}

void Examination::check_driver_cap() {
  if (config_of(Client().configuration(Deadline(kColdStart)).settings).driver_cap ==
      DriverCap::kOff) {
    throw Skipped{"gpuslice.driverCap is off"};
  }
  // This job's room is what the other would get, so a refusal cannot come from a full GPU.
  const Load spare(demand(Mode::kIsolated, kCap), kIdle, finding_.programs);
  const auto start = [&](Bytes memory) {
    return std::make_unique<Load>(demand(Mode::kIsolated, kCap),
                                  fmt::format("--memory {}M {}", memory / kMiB, kIdle),
                                  finding_.programs, Load::Library::kDropped);
  };
  {
    const auto modest = start(kCap / 2);
    modest->wait_until(has_run_a_kernel, "get half of its slice");
    const SliceStatus status = Client().status({.name = modest->slice().name}).slices.at(0);
    if (std::ranges::count(status.enforced_by, "driver") == 0)
      throw Skipped{join(status.warnings, "; ")};
  }
  const auto greedy = start(kCap);
  const auto was_refused = [](const Load::Output& output) {
    return output.words.find("CUDA_ERROR_OUT_OF_MEMORY") != std::string::npos;
  };
  const Load::Output output = greedy->wait_until(
      [&](const Load::Output& so_far) { return was_refused(so_far) || has_run_a_kernel(so_far); },
      "allocate or get refused");
  conclude(
      was_refused(output),
      fmt::format("with no quota library, a job in a {} slice {} that much beside its context",
                  format_size(kCap), was_refused(output) ? "got half, and was refused" : "got"));
}

std::string describe_nvml_view() {
  std::string lines;
  for (const nvidia::Gpu& gpu : nvidia::discover_gpus()) {
    lines += fmt::format("{} {}\n", gpu.uuid.text, nvidia::read_memory(gpu).total);
  }
  return lines;
}

void Examination::check_view() {
  Load job(demand(Mode::kIsolated, kCap), kIdle, finding_.programs);
  const Load::Output cuda = job.wait_until(has_run_a_kernel, "run a kernel");
  const Outcome nvml = job.run_beside("gpuslice", "selftest --nvml-view");
  const std::string cap = format_size(kCap);
  if (cuda.memory_total != kCap || cuda.memory_free > kCap) {
    return conclude(false,
                    fmt::format("in a {} slice, CUDA shows {} free of {}", cap,
                                format_size(cuda.memory_free), format_size(cuda.memory_total)));
  }
  if (nvml.out != fmt::format("{} {}\n", report_.gpu.uuid.text, kCap)) {
    return conclude(false, fmt::format("in a {} slice, NVML shows: {}", cap,
                                       join(words(nvml.out + nvml.err, "\n"), ", ")));
  }
  conclude(true, fmt::format("in a {0} slice, CUDA and NVML show a GPU of {0}", cap));
}

void Examination::check_suspend() {
  constexpr Bytes kFilled = 64 * kMiB;
  const auto has_said = [](const char* word) {
    return
        [word](const Load::Output& output) { return output.words.find(word) != std::string::npos; };
  };
  Demand wanted = demand(Mode::kIsolated, kRoomForAContext);
  wanted.suspendable = true;
  const auto skip_if_refused = [](const auto& step) {
    try {
      return step();
    } catch (const Error& error) {
      if (error.code() == Code::kInvalid) throw Skipped{error.cause()};  // by the GPU or the driver
      throw;
    }
  };
  Load job = skip_if_refused([&] {
    return Load(wanted, fmt::format("--memory {}M --verify --kernels 1", kFilled / kMiB),
                finding_.programs);
  });
  job.wait_until(has_said("filled"), "fill its memory");
  const double began = seconds_now();
  skip_if_refused([&] { Client().suspend(job.slice().name); });
  const double out = finding_.figures["seconds_out"] = seconds_now() - began;
  // Of a suspended job, that is NVML's figure.
  if (const Bytes left =
          Client().status({.name = job.slice().name}).slices.at(0).gpus.at(0).memory_used) {
    return conclude(false, fmt::format("a suspended job still holds {}", format_size(left)));
  }

  kill(job.pid(), SIGUSR1);
  job.wait_until(has_said("reading"), "run on the CPU while it was suspended");
  const double resumed = seconds_now();
  Client().resume({job.slice().name});
  const double in = finding_.figures["seconds_in"] = seconds_now() - resumed;
  job.wait_until(has_said("unchanged"), "find its memory as it had left it");
  job.wait_for_success(0s);
  conclude(true, fmt::format("{} of random bytes were the same after {:.2f} s out and {:.2f} s in",
                             format_size(kFilled), out, in));
}

void Examination::check_mps() {
  Load job(demand(Mode::kOverlap, kRoomForAContext, kShares[0]), kIdle, finding_.programs);
  const mps::Daemon daemon({job.slice().mps_pipe_directory});
  std::optional<Error> failure;
  try {
    job.wait_until(has_run_a_kernel, "run a kernel under MPS");
  } catch (const Error& error) {
    failure = error;  // It is thrown below, once the report has MPS's replies to explain it.
  }
  report_.mps_replies = question_mps(daemon.site());
  if (failure) throw Error(*failure);

  for (const mps::Server& server : daemon.servers(Deadline(10s))) {
    if (std::ranges::count(server.clients, job.pid()) > 0) {
      return conclude(true, fmt::format("MPS server {} lists the job as a client", server.pid));
    }
    if (!server.clients.empty() && !daemon.instance() && !in_host_pid_namespace()) {
      throw Skipped{"MPS has clients, but numbers them in another PID namespace"};
    }
  }
  conclude(false, "the job ran, but no MPS server lists it as a client");
}

void Examination::check_stop() {
  const Mode mode = mps_is_broken_ ? Mode::kIsolated : Mode::kOverlap;
  if (mode == Mode::kOverlap && has_company(mode)) {
    throw Skipped{"other jobs are under this GPU's MPS server, and a failure would harm them"};
  }
  Load neighbour(demand(mode, kRoomForAContext), kBusy, finding_.programs);
  Load victim(demand(mode, kRoomForAContext), kBusy, finding_.programs);
  for (Load* job : {&neighbour, &victim}) job->wait_until(has_run_a_kernel, "run a kernel");
  victim.stop();

  // Kernels that were in flight at the stop prove nothing, and there are fewer than eight of those.
  const auto has_gone_on = [stopped = seconds_now()](const Load::Output& output) {
    return std::ranges::count_if(output.samples, [&](auto& at) { return at.time > stopped; }) >= 8;
  };
  neighbour.wait_until(has_gone_on, "go on after its neighbour was stopped", 10s);
  Load(demand(mode, kRoomForAContext), "--kernels 1", finding_.programs).wait_for_success(0s);
  conclude(true, fmt::format("in mode {}, a busy job was stopped and its neighbour went on",
                             name_of(mode)));
}

}  // namespace gpuslice::selftest
