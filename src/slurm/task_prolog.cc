// TaskProlog. It runs in the user's environment, which is therefore trusted only to lower a task's
// share.
#include "base/text.h"
#include "entry/enclosing.h"
#include "entry/entry.h"
#include "slurm/facts.h"
#include "slurm/hooks.h"
#include "slurm/leases.h"

namespace gpuslice::slurm {
namespace {

constexpr Milliseconds kLeaseTimeout = 15s;

struct TaskStart {
  Entry entry;
  std::string notice;  // for the user, if there is anything to say
};

// A GPUSLICE_STATE_DIR that came with the job must not hide what Prolog decided.
StateDirectory state_directory() {
  const StateDirectory usual(StateDirectory::kSystemPath);
  return access(usual.standing_leases().c_str(), F_OK) == 0 ? usual : StateDirectory::for_system();
}

// sbatch copies its environment, so a job that was submitted from a slice arrives with that slice.
TaskStart start_with_no_slice(const Environment& inherited) {
  return {.entry = slice_named_in(inherited) ? exit_entry(inherited) : Entry{}};
}

// MPS's percentage is for each process, so the step's is divided among its tasks on this node.
int task_percentage(const JobFacts& job, const Slice& slice) {
  const int granted = slice.thread_percentage();
  const int step = parse_integer<int>(job.percentage.value_or("")).value_or(granted);
  return std::max(1, std::min(granted, step) / job.tasks);
}

TaskStart start_in(Slice slice, const JobFacts& job, const Environment& inherited) {
  if (slice.launch_percentage > 0) slice.launch_percentage = task_percentage(job, slice);
  return {.entry = process_entry(slice, inherited),
          .notice = slice.incident.empty() ? "" : slice.name + ": " + slice.incident};
}

TaskStart prepare_task(const JobFacts& job, const Environment& inherited) {
  if (!job.step_has_gpu) return start_with_no_slice(inherited);
  const Leases leases(state_directory(), kLeaseTimeout);
  const std::optional<Request> request = leases.decision(job.id);
  if (!request && job.seems_to_have_share && Node(find_slurm_conf(), job.node).shares_gpus()) {
    throw Error(Code::kNotFound, "gpuslice-slurm has not run as its Prolog, so no limit would hold",
                "an administrator should run 'gpuslice doctor --slurm'");
  }
  if (!request) return start_with_no_slice(inherited);
  if (request->demand.share) return start_in(leases.attach(job.id, *request), job, inherited);
  try {
    Leases(state_directory(), 0ms).attach(job.id, *request);
  } catch (const Error& error) {
    // A whole GPU has no limit that could be missing, so the job can do without the agent.
    if (error.code() != Code::kUnavailable && error.code() != Code::kTimeout) throw;
  }
  return start_with_no_slice(inherited);
}

// Of a TaskProlog's output, only these lines reach the user.
void tell_user(const std::string& text) { fmt::print("print gpuslice: {}\n", printable(text)); }

void render(const TaskStart& start) {
  for (const auto& [name, value] : start.entry.variables) {
    value ? fmt::print("export {}={}\n", name, *value) : fmt::print("unset {}\n", name);
  }
  if (!start.notice.empty()) tell_user(start.notice);
}

}  // namespace

int task_prolog() {
  const JobFacts job = facts_of_task();
  try {
    render(prepare_task(job, Environment::current()));
    return 0;
  } catch (const Error& error) {
    tell_user(fmt::format("job {} cannot have its GPU: {}", job.id, error.what()));
    return 1;
  }
}

int step_prolog() {
  std::string block;
  for (int byte = 0; (byte = std::getchar()) != EOF;) block += static_cast<char>(byte);
  for (const std::string& entry : split(block, '\0')) {
    const std::size_t equals = entry.find('=');
    if (equals != entry.npos) setenv(entry.substr(0, equals).c_str(), &entry[equals + 1], 1);
  }
  return task_prolog();
}

}  // namespace gpuslice::slurm
