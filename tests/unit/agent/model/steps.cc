// All that can happen to a machine. Each step says what it did, for the transcript of a failure.
#include "model/model.h"

namespace gpuslice::rig {
namespace {

constexpr std::size_t kMostJobs = 24;
constexpr Milliseconds kLongestDrain = 1500ms;
constexpr Milliseconds kLongestAllocation = 100ms;

// Requests and calls.

Demand any_demand(Model& model) {
  Dice& dice = model.dice;
  Demand demand;
  if (dice.one_in(40)) return demand;  // a whole GPU
  if (dice.one_in(4)) {
    demand.share = Fraction{1, dice.between(2, 6)};
  } else {
    demand.memory = kGiB * dice.between(1, dice.one_in(4) ? 15 : 4);
    if (dice.one_in(4)) demand.compute = kWholeGpu / dice.between(3, 10);
  }
  if (dice.one_in(3)) demand.mode = dice.one_of<Mode>({Mode::kIsolated, Mode::kOverlap});
  if (dice.one_in(5)) {
    demand.gpus = {model.any_gpu().device().index.text()};
  } else if (dice.one_in(10)) {
    demand.gpu_count = dice.between(1, model.machine.gpus.size());
  }
  if (dice.one_in(5)) demand.priority = dice.one_of<Priority>({Priority::kLow, Priority::kHigh});
  return demand;
}

void opt_in(Demand& demand, Dice& dice) {
  if (demand.mode == Mode::kOverlap || !dice.one_in(3)) return;
  demand.suspendable = true;
  if (!dice.one_in(3)) demand.suspend_idle = 1ms + dice.up_to(500ms);
}

bool request(Model& model) {
  if (model.machine.jobs.size() >= kMostJobs) return false;
  Dice& dice = model.dice;
  JobOptions options{.uid = geteuid() + dice.between(0, 2), .is_lease = dice.one_in(6)};
  if (!dice.one_in(3)) options.wait = dice.one_in(3) ? dice.up_to(5s) : kForever;
  Demand demand = any_demand(model);
  if (!options.is_lease) opt_in(demand, dice);
  if (!options.is_lease && !demand.suspendable && dice.one_in(12)) options.keep = dice.up_to(2s);
  const Job& job = model.machine.submit(demand, options);
  log("* {} asks for {}", job.name(), describe(job.request().demand));
  return true;
}

bool give_up(Model& model) {
  Job* job = model.any_job(&Job::is_asking);
  if (job == nullptr) return false;
  log("* {} gives up", job->name());
  job->end();
  return true;
}

// The books learn a job's new limit from its ledger, so only one that has that open is resized.
// They take kept room to be as it was granted.
bool resize(Model& model) {
  const Job* job = model.any_job([](const Job& one) {
    return one.is_running() && one.cuda() && !one.cuda()->has_lost_its_ledger() &&
           !one.slice().keep;
  });
  if (job == nullptr) return false;
  const Bytes memory = kGiB * model.dice.between(1, 10);
  log("* {} asks to have {}", job->name(), format_size(memory));
  model.machine.call(protocol::Resize{job->name(), memory});
  return true;
}

// The processes are really the test's user's, so the agent would spare those of the others' jobs.
bool stop(Model& model) {
  Job* job = model.any_job([](const Job& one) { return one.uid() == geteuid() && !one.is_over(); });
  if (job == nullptr) return false;
  log("* {} is to be stopped", job->name());
  job->stop();
  return true;
}

bool may_be_suspended(const Job& job) { return job.is_running() && job.slice().suspendable; }

bool suspend(Model& model) {
  Job* job = model.any_job(may_be_suspended);
  if (job == nullptr) return false;
  log("* {} is to be suspended", job->name());
  job->suspend();
  return true;
}

bool resume(Model& model) {
  Job* job = model.any_job([](const Job& one) { return may_be_suspended(one) && !one.has_room(); });
  if (job == nullptr) return false;
  log("* {} is to be resumed", job->name());
  const FakeCallerPtr caller =
      job->resume(model.dice.one_of<std::optional<Milliseconds>>({{}, 1s, kForever}));
  if (model.dice.one_in(4))
    model.undo_within(1s, [&model, caller] { caller->hang_up(model.machine.loop); });
  return true;
}

bool drain_gpu(Model& model) { return model.drain_or_undrain(model.any_gpu()); }

bool restart_job(Model& model) { return model.restart_one(); }

bool ask(Model& model) {
  model.machine.call(
      model.dice.one_of<protocol::Call>({protocol::Query{}, protocol::AskConfiguration{}}));
  return true;
}

bool reconfigure(Model& model) {
  const std::string settings = model.any_settings();
  log("* the settings become {{{}}}", settings);
  model.machine.configure(settings);
  return true;
}

// A restart, or a caller who gives up, would hide a request that the agent had lost or stuck on.
bool run_dry(Model& model) {
  model.run_dry();
  return true;
}

// Jobs.

bool allocate(Model& model) {
  Job* job = model.any_job(&Job::is_running);
  if (job == nullptr) return false;
  const Bytes amount = kGiB * model.dice.between(1, 12);
  const Milliseconds delay = model.dice.up_to(kLongestAllocation);
  log("* {} allocates up to {}, in {} ms", job->name(), format_size(amount), delay.count());
  return job->allocate(amount, delay);
}

bool free_memory(Model& model) {
  const Job* job = model.any_job([](const Job& one) { return one.cuda() != nullptr; });
  if (job == nullptr || !job->cuda()->call()) return false;
  log("* {} frees its memory", job->name());
  job->cuda()->free_all_but_contexts();
  return true;
}

bool make_moving_awkward(Model& model) {
  const Job* job =
      model.any_job([](const Job& one) { return may_be_suspended(one) && one.cuda(); });
  if (job == nullptr) return false;
  CudaProcess& process = *job->cuda();
  process.move_time = model.dice.up_to(model.dice.one_in(4) ? 5s : 50ms);
  process.drain_time = model.dice.up_to(model.dice.one_in(4) ? kLongestDrain : 30ms);
  process.checkpoint_error = model.dice.one_in(4) ? 304 : 0;
  process.is_busy = model.dice.one_in(4);
  log("* {} moves in {} ms, drains for {} ms{}{}", job->name(), process.move_time.count(),
      process.drain_time.count(), process.checkpoint_error != 0 ? ", will fail to leave" : "",
      process.is_busy ? ", and is busy" : "");
  return true;
}

bool run_out_of_host_memory(Model& model) {
  log("* the host's memory runs low");
  model.machine.host_memory = 2 * kGiB;
  model.undo_within(3s, [&model] { model.machine.host_memory = 1024 * kGiB; });
  return true;
}

bool die(Model& model) {
  Job* job = model.any_job([](const Job& one) { return one.is_running() || one.cuda(); });
  if (job == nullptr) return false;
  const Milliseconds drain = model.dice.up_to(model.dice.one_in(8) ? kLongestDrain : 30ms);
  log("* {} ends, and drains for {} ms", job->name(), drain.count());
  if (job->is_running()) model.note_kept(*job);
  job->end(drain);
  return true;
}

bool leave_a_process_behind(Model& model) {
  Job* job = model.any_job([](const Job& one) { return one.is_running() && one.cuda(); });
  if (job == nullptr) return false;
  log("* {} ends, but for a process on the GPU", job->name());
  job->end_command_only();
  return true;
}

// The agent's life.

template <Ending kEnding>
bool end_agent(Model& model) {
  if (!model.machine.has_agent() || model.could_lose_files(kEnding)) return false;
  log("* the agent is {}", kEnding == Ending::kCrash ? "killed" : "told to exit");
  model.machine.end_agent(kEnding);
  return true;
}

bool crash_in_a_call(Model& model) {
  if (model.could_lose_files(Ending::kCrash)) return false;
  log("* the agent is about to be killed");
  system_calls().die_after(model.dice.between(0, 60));
  return true;
}

bool start_agent(Model& model) {
  if (model.machine.has_agent()) return false;
  log("* an agent starts");
  if (model.dice.one_in(3)) {
    system_calls().fail_one_after(model.dice.between(0, 100));
    model.forget_kept();
  }
  model.machine.start_agent();
  return true;
}

bool remove_files(Model& model) {
  if (!model.machine.has_agent() || system_calls().is_counting_down()) return false;
  std::string path = model.machine.state.path();
  for (int depth = model.dice.between(0, 3); depth > 0; --depth) {
    std::vector<std::string> names = list_directory(path);
    std::ranges::sort(names);
    if (!names.empty()) path += "/" + model.dice.one_of(names);
  }
  log("* {} is removed", path);
  remove_tree(path);
  model.note_removal();
  model.forget_kept();
  return true;
}

// Failed calls.

bool fail_a_call(Model& model) {
  log("* a call is about to fail");
  model.forget_kept();
  system_calls().fail_one_after(model.dice.between(0, 40));
  return true;
}

bool run_short(Model& model) {
  const auto resource =
      model.dice.one_of<Resource>({Resource::kDescriptors, Resource::kDisk, Resource::kMemory});
  log("* the machine runs out of {}", name_of(resource));
  system_calls().run_out_of(resource);
  model.forget_kept();
  model.undo_within(3s, [] { system_calls().heal(); });
  return true;
}

bool set_for_a_while(Model& model, bool& trouble, const char* what) {
  log("* {}", what);
  trouble = true;
  model.undo_within(3s, [&trouble] { trouble = false; });
  return true;
}

bool run_out_of_threads(Model& model) {
  return set_for_a_while(model, model.machine.loop.lacks_threads, "no thread can be started");
}

bool run_out_of_watches(Model& model) {
  return set_for_a_while(model, model.machine.loop.lacks_watches, "no descriptor can be watched");
}

// GPUs. The first never hangs, since an agent does not start without any.

bool hang_gpu(Model& model) {
  FakeGpu& gpu = model.any_gpu();
  if (gpu.device().index == 0) return false;
  log("* GPU {} hangs", gpu.device().index.gpu);
  gpu.hang();
  model.undo_within(10s, [&gpu] { gpu.wake(); });
  return true;
}

bool fail_reads(Model& model) {
  FakeGpu& gpu = model.any_gpu();
  log("* GPU {} cannot be read", gpu.device().index.gpu);
  gpu.read_failure = Error(Code::kGpuFault, "the GPU is lost");
  model.undo_within(2s, [&gpu] { gpu.read_failure.reset(); });
  return true;
}

bool slow_reads(Model& model) {
  FakeGpu& gpu = model.any_gpu();
  gpu.read_time = 1ms + model.dice.up_to(1s);
  log("* GPU {} takes {} ms to read", gpu.device().index, gpu.read_time.count());
  model.undo_within(3s, [&gpu] { gpu.read_time = 1ms; });
  return true;
}

bool report_xid(Model& model) {
  model.any_gpu().report_xid();
  return true;
}

// MPS.

bool break_daemon(Model& model) {
  using enum FakeDaemon::Health;
  const int gpu = model.any_gpu().device().index.gpu;
  FakeDaemon* daemon = model.machine.mps.on(gpu);
  if (daemon == nullptr || daemon->health != kWell) return false;
  log("* MPS on GPU {} breaks", gpu);
  daemon->health = model.dice.one_of<FakeDaemon::Health>({kServerDead, kHung, kUnreachable});
  return true;
}

bool report_mps_failure(Model& model) {
  const Job* job =
      model.any_job([](const Job& one) { return one.cuda() && one.mps_server() != 0; });
  FakeDaemon* daemon = job != nullptr ? model.machine.mps.on(job->gpu()) : nullptr;
  if (daemon == nullptr || daemon->health != FakeDaemon::Health::kWell) return false;
  log("* MPS turns {} away", job->name());
  daemon->health = FakeDaemon::Health::kTurnsClientsAway;
  job->cuda()->report_mps_failure(kMpsConnectionFailed);
  return true;
}

bool fail_daemon_starts(Model& model) {
  const int gpu = model.any_gpu().device().index.gpu;
  log("* MPS cannot start on GPU {}", gpu);
  model.machine.mps.cannot_start_on.insert(gpu);
  model.undo_within(5s, [&model, gpu] { model.machine.mps.cannot_start_on.erase(gpu); });
  return true;
}

bool fail_daemon_stops(Model& model) {
  return set_for_a_while(model, model.machine.mps.cannot_stop, "MPS cannot be stopped");
}

constexpr Step kSteps[] = {
    {"request", 600, request},
    {"give up", 60, give_up},
    {"resize", 80, resize},
    {"stop", 10, stop},
    {"suspend", 30, suspend},
    {"resume", 40, resume},
    {"ask", 40, ask},
    {"drain or undrain", 2, drain_gpu},
    {"restart a job", 30, restart_job},
    {"run dry", 5, run_dry},
    {"reconfigure", 3, reconfigure},

    {"allocate", 600, allocate},
    {"free memory", 40, free_memory},
    {"make moving awkward", 80, make_moving_awkward},
    {"run out of host memory", 3, run_out_of_host_memory},
    {"die", 400, die},
    {"leave a process behind", 30, leave_a_process_behind},

    {"crash", 8, end_agent<Ending::kCrash>},
    {"crash in a call", 10, crash_in_a_call},
    {"exit", 6, end_agent<Ending::kClean>},
    {"start", 600, start_agent},
    {"remove files", 15, remove_files},

    {"fail a call", 30, fail_a_call},
    {"run short", 4, run_short},
    {"run out of threads", 2, run_out_of_threads},
    {"run out of watches", 2, run_out_of_watches},

    {"hang a GPU", 2, hang_gpu},
    {"fail reads", 3, fail_reads},
    {"slow reads", 4, slow_reads},
    {"report an Xid", 1, report_xid},

    {"break a daemon", 3, break_daemon},
    {"turn a client away", 2, report_mps_failure},
    {"fail daemons' starts", 2, fail_daemon_starts},
    {"fail daemons' stops", 2, fail_daemon_stops},
};

}  // namespace

std::span<const Step> all_steps() { return kSteps; }

}  // namespace gpuslice::rig
