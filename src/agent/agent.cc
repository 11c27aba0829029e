#include "agent/agent.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <csignal>

#include "agent/lifecycle/stop.h"
#include "agent/serve/report.h"
#include "base/files.h"
#include "base/log.h"

namespace gpuslice {
namespace {

constexpr Milliseconds kRoundInterval = 1s;
constexpr Milliseconds kIdleTime = 30s;
constexpr Milliseconds kSocketCheckInterval = 2s;
constexpr Milliseconds kShutdownPatience = 20s;

void log_failure(const std::optional<Error>& failure) {
  if (failure) log("{}", failure->what());
}

void set_mode(const std::string& path, mode_t mode) {
  if (chmod(path.c_str(), mode) != 0) throw_errno("set the mode of", path);
}

MonitoredGpus& find_gpus_and_lay_out(const AgentOptions& options) {
  MonitoredGpus& gpus = find_gpus();
  const StateDirectory& state = options.state;
  if (options.for_all_users) set_mode(state.path(), 0755);
  for (const std::string& path :
       {state.slice_records(), state.daemon_records(), state.slices(true)}) {
    make_directory(path, 0700);
  }
  for (const std::string& path : {state.slices(false), state.daemons(), state.turns()}) {
    make_directory(path, 0755);
  }
  for (const MonitoredGpu& gpu : gpus) {
    const std::string path = state.turn_page(gpu.identity().uuid);
    const Fd page = open_file(path, O_WRONLY | O_CREAT | O_NOFOLLOW);
    if (ftruncate(page.get(), ledger::kTurnPageSize) != 0) throw_errno("size", path);
    set_mode(path, options.for_all_users ? 0666 : 0600);
  }
  // Before anybody is served, or an agent that stands in after a crash would have no limits.
  if (options.for_all_users && !options.on_demand) {
    const auto& file = options.config_file;
    replace_file(state.system_marker(), file ? absolute_path(*file) : "");
  }
  return gpus;
}

}  // namespace

Agent::Agent(AgentOptions options)
    : options_(std::move(options)),
      config_(loop_, options_.config_file,
              [this] {
                mps_.configure(config_.target().mps);
                wake();
              }),
      gpus_(find_gpus_and_lay_out(options_)),
      jobs_(options_.state, loop_, [this] { wake(); }),
      mps_(options_.state, loop_, gpus_, jobs_, [this] { wake(); }),
      survey_(loop_, gpus_, jobs_, mps_, [this] { wake(); }),
      history_(options_.state.history()),
      admission_(loop_, jobs_, mps_, config_, options_.for_all_users, options_.descriptors,
                 [this] { wake(); }),
      server_(
          loop_, options_.state.socket(), options_.for_all_users,
          [this](const CallerPtr& caller, const protocol::Call& call) { dispatch(caller, call); },
          [this](uid_t uid) { return admission_.pending_for(uid); }, [this] { plan_idle_exit(); }) {
  mps_.configure(config_.target().mps);
  signals_ = {loop_.on_signal(SIGHUP, [this] { config_.reload(); }),
              loop_.on_signal(SIGINT, [this] { shut_down(); }),
              loop_.on_signal(SIGTERM, [this] { shut_down(); }), loop_.on_signal(SIGUSR2, [this] {
                restarting_ = true;
                shut_down();
              })};
  watch_for_xids(loop_, gpus_, [this](MonitoredGpu& gpu, const std::string& description) {
    gpu.note_xid(description);
    for (RunningSlice& job : jobs_) {
      if (job.position_of(gpu.identity().uuid)) job.note_incident(description);
    }
    wake();
  });
}

void Agent::run() {
  log("serving {} GPU(s) at {}", gpus_.size(), options_.state.path());
  wake();
  keep_socket();
  loop_.run();
  // While a system agent's socket stays, users wait for the next one and start none of their own.
  if (jobs_.empty() && !restarting_ && server_.has_its_socket()) {
    unlink(options_.state.socket().c_str());
    unlink(options_.state.system_marker().c_str());
  }
  log("exiting; {} slice(s) stay in force", jobs_.size());
}

void Agent::wake() {
  must_act_ = true;
  look_soon();
}

void Agent::look_soon() {
  if (std::exchange(look_is_due_, true)) return;
  loop_.post([this] {
    look_is_due_ = false;
    // First, so that a round that throws is not the last.
    if (must_act_ || !next_round_) next_round_ = loop_.after(kRoundInterval, [this] { wake(); });
    look();
    if (std::exchange(must_act_, false)) act();
  });
}

void Agent::look() {
  survey_.take(std::exchange(wants_utilization_, false));
  for (RunningSlice& job : jobs_) job.claim_own_mps_servers();
  jobs_.free_finished([this](RunningSlice& job) { on_freed(job); });
  for (const EventLoop::Callback& answer : std::exchange(awaiting_survey_, {})) answer();
}

void Agent::act() {
  std::vector<GpuState> gpu_states = survey_.gpu_states();
  if (!config_.is_applied()) {
    mps_.maintain(
        gpu_states);  // Whether the new settings hold up grants depends on what they set off.
    if (mps_.has_applied(gpu_states)) config_.mark_applied();
  }
  if (!shutting_down_) admission_.pass(gpu_states);
  resize_next(gpu_states);
  mps_.maintain(gpu_states);
  deal_with_escapes();

  bool recovering = false;
  for (MonitoredGpu& gpu : gpus_) {
    gpu.try_recovery(loop_, state_of(gpu.identity().uuid, gpu_states), [this] { wake(); });
    recovering = recovering || gpu.may_recover();
  }
  if (shutting_down_ && mps_.has_wound_down()) loop_.stop();
  if (is_idle() && survey_.is_settled() && !recovering && !config_.target().mps.keep_up) {
    next_round_.reset();
  }
  plan_idle_exit();
}

void Agent::on_freed(RunningSlice& job) {
  must_act_ = true;
  mps_.hear_from(job);
  if (job.may_have_own_mps()) {
    loop_.in_background(
        [slice = job.slice(), servers = job.own_mps_servers] { stop_own_mps(slice, servers); },
        log_failure);
  }
  for (std::size_t i = 0; i < job.occupancy.size(); ++i) {
    const GpuUuid& gpu = job.slice().grants[i].gpu;
    if (job.occupancy[i].peak > 0 || !job.usage().intact) survey_.expect_release(gpu);
    admission_.note_departure(gpu);
  }
  SliceStatus status = report_slice(job, gpus_);
  status.state = "ended";
  status.ended = timestamp_now();
  history_.add(std::move(status));
  log("{}: freed", job.slice().name);
}

void Agent::deal_with_escapes() {
  std::erase_if(escapes_handled_, [](const Process& process) { return !process.alive(); });
  for (RunningSlice& job : jobs_) {
    for (const Escape& escape : job.escapes) {
      if (!escape.confirmed || !job.slice().enforced() ||
          !escapes_handled_.insert(escape.process).second) {
        continue;
      }
      const Config& config = config_.governing();
      const std::string what =
          fmt::format("process {} used a GPU without the quota library{}", escape.process.pid,
                      config.stop_escapes ? ", and was stopped" : "");
      log("{}: {}", job.slice().name, what);
      if (!config.stop_escapes) continue;
      job.note_incident(what);
      const StopOrder order{job.slice(),
                            {escape.process},
                            false,
                            mps_.lend_for_stop(job.slice(), config.stop_grace + 5s),
                            config.stop_grace};
      loop_.in_background([order] { stop_processes(order); }, log_failure);
    }
  }
}

bool Agent::is_idle() const { return jobs_.empty() && admission_.empty() && mps_.empty(); }

void Agent::plan_idle_exit() {
  if (!options_.on_demand || shutting_down_) return;
  if (!is_idle() || !server_.is_idle()) return exit_timer_.reset();
  if (exit_timer_) return;
  exit_timer_ = loop_.after(kIdleTime, [this] {
    exit_timer_.reset();
    if (is_idle() && server_.is_idle()) shut_down();
  });
}

// Cleaners of /tmp, and tidy users, remove sockets. Without one, the agent would only be in the
// way.
void Agent::keep_socket() {
  socket_timer_ = loop_.after(kSocketCheckInterval, [this] { keep_socket(); });
  if (shutting_down_ || server_.has_its_socket()) return;
  if (identity_of(options_.state.path()) == directory_) {
    log("the socket was removed; listening again");
    server_.bind();
  } else {
    log("the state directory was removed");
    shut_down();
  }
}

// Jobs, and the daemons that they use, are left running for the next agent.
void Agent::shut_down() {
  if (std::exchange(shutting_down_, true)) return;
  server_.stop_listening();
  mps_.wind_down();
  exit_timer_ = loop_.after(kShutdownPatience, [this] { loop_.stop(); });
  wake();
}

}  // namespace gpuslice
