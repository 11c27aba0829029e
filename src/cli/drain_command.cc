// Taking a GPU out of service, and putting it back.
#include <memory>

#include "base/text.h"
#include "cli/commands.h"
#include "cli/slice_options.h"
#include "cli/suggestions.h"
#include "client/client.h"
#include "policy/selection.h"
#include "ui/remark.h"

namespace gpuslice::cli {
namespace {

struct DrainOptions {
  std::string gpu;
  std::optional<std::string> reason;
  std::optional<Milliseconds> wait;
};

std::vector<GpuUuid> devices_of(const std::string& id, const Status& status) {
  const std::vector<GpuState> gpus = identities_of(status.gpus);
  std::vector<const GpuState*> named = instances_of(id, gpus);
  if (named.empty()) named = select_gpus({.gpus = {id}}, gpus);
  std::vector<GpuUuid> uuids(named.size());
  std::ranges::transform(named, uuids.begin(), &GpuState::gpu);
  return uuids;
}

// Kept room does not count, since nothing more can start in it.
std::vector<std::string> jobs_on(const std::string& id, const Status& status) {
  std::vector<std::string> names;
  for (const GpuUuid& gpu : devices_of(id, status)) {
    for (const SliceStatus& slice : status.slices) {
      if (slice.state != SliceState::kKept &&
          std::ranges::count(slice.gpus, gpu, &GrantStatus::uuid) > 0) {
        names.push_back(status.unique_name(slice));
      }
    }
  }
  return names;
}

// Its server holds the GPU as a job does, against a reset or a change of MIG instances.
bool has_mps(const std::string& id, const Status& status) {
  const std::vector<GpuUuid> devices = devices_of(id, status);
  return std::ranges::any_of(status.gpus, [&](const GpuStatus& gpu) {
    return gpu.mps && gpu.mps->state != "failed" && std::ranges::count(devices, gpu.uuid) != 0;
  });
}

int drain_gpu(const DrainOptions& options) {
  const Client agent;
  const std::string reason(trim(options.reason.value_or("")));
  for (const std::string& note :
       agent.set_drained({options.gpu, reason.empty() ? "no reason given" : reason})) {
    remark(note, STDOUT_FILENO);
  }
  std::vector<std::string> jobs = jobs_on(options.gpu, agent.status());
  if (!jobs.empty()) {
    remark(fmt::format("{}: {}", options.wait ? "waiting for" : "still on it", join(jobs, ", ")),
           STDOUT_FILENO);
  }
  if (!options.wait) return 0;

  const Deadline deadline(*options.wait);
  const auto is_empty = [&] {
    const Status status = when_available(deadline, [&] { return agent.status(); });
    jobs = jobs_on(options.gpu, status);
    if (jobs.empty() && has_mps(options.gpu, status)) jobs = {"its MPS daemon"};
    return jobs.empty();
  };
  if (deadline.ask_until(is_empty, 1s)) return 0;
  throw Error(Code::kTimeout,
              fmt::format("after {} the GPU still has {}", format_duration(*options.wait),
                          join(jobs, ", ")),
              "it stays drained; wait longer, or use 'gpuslice stop'");
}

}  // namespace

void add_drain_commands(Parser& program) {
  constexpr const char* kGpuHelp = "Its index, UUID or a UUID's prefix";
  const auto options = std::make_shared<DrainOptions>();
  Parser drain = program.subcommand("drain", "Take a GPU out of service, and let its jobs finish");
  drain.argument("GPU", options->gpu, kGpuHelp);
  drain.suggest("GPU", gpu_ids);
  drain.option("--reason", "TEXT", options->reason, "What ls, and each refusal, say of it");
  add_wait_option(drain, options->wait, "Wait for its jobs; --wait=TIME gives up after TIME");
  add_coded_errors_option(drain);
  drain.action([options] { return drain_gpu(*options); });

  Parser undrain = program.subcommand("undrain", "Put a GPU back in service");
  undrain.argument("GPU", options->gpu, kGpuHelp);
  undrain.suggest("GPU", gpu_ids);
  add_coded_errors_option(undrain);
  undrain.action([options] {
    for (const std::string& note : Client().set_drained({options->gpu}))
      remark(note, STDOUT_FILENO);
    return 0;
  });
}

}  // namespace gpuslice::cli
