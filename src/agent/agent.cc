#include "agent/agent.h"

#include "agent/serve/report.h"

namespace gpuslice {
namespace {

constexpr Milliseconds kRoundInterval = 1s;
constexpr Milliseconds kIdleTime = 30s;
constexpr Milliseconds kFilesInterval = 2s;
constexpr Milliseconds kShutdownTimeout = 20s;

// So that trouble which lasts is logged once.
void log_change(const std::string& before, const Failure& failure, const char* what) {
  if (failure && failure->cause() != before) log("cannot {}: {}", what, failure->cause());
}

}  // namespace

Agent::Agent(AgentOptions options, Fd lock, Loop& loop, DeviceSource& devices,
             const std::function<Enforcers::List(const Node&)>& make_enforcers)
    : options_(std::move(options)),
      loop_(loop),
      files_(options_, std::move(lock), loop_, [this] { keep_files(); }),
      config_(loop_, options_.config_file,
              [this] {
                enforcers_.configure(config_.target());
                wake();
              }),
      gpus_(loop_, devices, std::bind_front(&Agent::on_fault, this), wake_),
      server_(loop_, options_.state.socket(), options_.for_all_users,
              std::bind_front(&Agent::dispatch, this),
              std::bind_front(&Admission::pending_for, &admission_), [this] { plan_idle_exit(); }) {
  enforcers_.enlist(make_enforcers(node_));
  enforcers_.configure(config_.target());
  enforcers_.catch_up();
  slices_.adopt();
  for (const RunningSlice& running : slices_) names_.look_up(running.slice().uid);
  for (const Vacancy& vacancy : slices_.vacancies()) names_.look_up(vacancy.slice.uid);
  server_.restore();
  log("serving {} GPU(s) at {}", gpus_.size(), options_.state.path());
  files_timer_ = loop_.after(kFilesInterval, [this] { keep_files(); });
  wake();
}

void Agent::wake() {
  next_.must_act = true;
  ask_for_round();
}

void Agent::ask_for_round() {
  if (!std::exchange(round_is_due_, true) && !is_in_round_) loop_.post([this] { begin_round(); });
}

// The loop goes on while the survey waits. What is asked meanwhile is left for the next round.
void Agent::begin_round() {
  round_is_due_ = false;
  is_in_round_ = true;
  Round round = std::exchange(next_, {});
  round.wants_utilization = round.wants_utilization || accounts_.wants_utilization();
  if (round.must_act || !regular_round_) regular_round_ = loop_.after(kRoundInterval, wake_);
  const Failure failure = failure_of([&] {
    admission_.begin_round();
    resizer_.begin_round();
    gpus_.catch_up();
    enforcers_.catch_up();
    survey_.set_host_reserve(config_.target().host_reserve);
    slices_.close_ended();
    suspender_.begin_round();
    survey_.take(round.wants_utilization, std::bind_front(&Agent::end_round, this, round));
  });
  if (failure) end_round(std::move(round), failure);
}

void Agent::end_round(Round round, const Failure& survey_failure) {
  if (!survey_failure &&
      gpus_.is_behind()) {  // The survey found other devices than it set out with.
    next_.must_act = true;
    next_.wants_utilization |= round.wants_utilization;
    next_.questions.insert(next_.questions.begin(), round.questions.begin(), round.questions.end());
    return begin_round();
  }
  const std::string last_problem = round_failure_ ? round_failure_->cause() : "";
  round_failure_ = survey_failure;
  log_failure(failure_of([&] { accounts_.read_meters(round.wants_utilization); }));
  // Even after a failure: a slice that is freed gives back descriptors and space.
  slices_.free_finished([&](RunningSlice& running) {
    round.must_act = true;
    on_freed(running);
  });
  for (const Completion& answer : round.questions) answer(survey_failure);
  if (round.must_act && !round_failure_) round_failure_ = failure_of([this] { act(); });
  if (round_failure_ && !exit_) {
    log_failure(failure_of([this] {
      admission_.refuse_all(*round_failure_);
      resizer_.refuse_all(*round_failure_);
    }));
  }
  log_change(last_problem, round_failure_, "grant");
  is_in_round_ = false;
  if (std::exchange(round_is_due_, false)) ask_for_round();
}

void Agent::act() {
  suspender_.take_answers();
  if (!exit_ && !admission_.empty()) files_.restore();
  std::vector<GpuState> gpu_states = survey_.gpu_states();
  if (!config_.is_applied()) {
    // Whether the new settings hold up grants depends on what they set off. But until the pass, the
    // states lack the requests that are being got ready, and the enforcers would undo that work.
    if (!admission_.is_preparing()) enforcers_.maintain(gpu_states);
    if (enforcers_.has_applied(gpu_states)) config_.mark_applied();
  }
  if (!exit_) admission_.pass(gpu_states);
  suspender_.bring_back(gpu_states, /*is_room_wanted=*/!admission_.empty());
  if (!admission_.is_resuming()) {
    resizer_.pass(gpu_states);
    for (const Callback& callback : std::exchange(after_resuming_, {})) callback();
  }
  enforcers_.maintain(gpu_states);
  log_failure(failure_of([this] { stopper_.maintain(); }));

  bool recovering = false;
  for (MonitoredGpu& gpu : gpus_) {
    gpu.try_recovery(state_of(gpu.device().uuid, gpu_states));
    recovering = recovering || gpu.may_recover();
  }
  if (exit_ && enforcers_.has_wound_down() && accounts_.wind_down()) return exit();
  if (is_idle() && survey_.is_settled() && !recovering && !config_.target().mps.keep_up) {
    regular_round_.reset();
  }
  plan_idle_exit();
}

void Agent::on_freed(RunningSlice& running) {
  for (std::size_t i = 0; i < running.occupancy.size(); ++i) {
    const GpuUuid& gpu = running.slice().grants[i].gpu;
    if (running.occupancy[i].peak > 0 || !running.usage().intact) survey_.expect_release(gpu);
    if (running.holds_room()) admission_.note_departure(gpu);
  }
  stopper_.stop_what_it_left(running);
  SliceStatus status = report_slice(running, gpus_, names_);
  status.state = SliceState::kEnded;
  status.ended = timestamp_now();
  status.seconds_left.reset();
  accounts_.close(status);
  history_.add(std::move(status));
  log("{}: freed", running.slice().name);
}

void Agent::on_suspended(const RunningSlice& running) {
  for (const Grant& grant : running.slice().grants) {
    survey_.expect_release(grant.gpu);
    admission_.note_departure(grant.gpu);
  }
}

void Agent::on_fault(const GpuUuid& gpu, const std::string& description) {
  for (RunningSlice& running : slices_) {
    if (running.position_of(gpu) && running.holds_room()) running.note_incident(description);
  }
}

void Agent::keep_files() {
  files_timer_ = loop_.after(kFilesInterval, [this] { keep_files(); });
  const Failure failure = failure_of([this] {
    // With nothing to keep, an agent that anybody can start again would only be in the way.
    if (options_.on_demand && is_idle() && !files_.has_its_directory()) {
      throw Error(Code::kExists, "the state directory was removed");
    }
    restore_files();
  });
  log_change(std::exchange(files_problem_, failure ? failure->cause() : ""), failure,
             "keep its files");
  if (failure && failure->code() == Code::kExists) loop_.stop();
}

// The socket comes first, so that whoever asks is told what is wrong with the rest.
void Agent::restore_files() {
  files_.restore();
  if (!exit_) server_.restore();
  slices_.restore();
  enforcers_.restore();
  admission_.restore();
  history_.restore();
  drains_.restore();
}

bool Agent::is_idle() const {
  return slices_.empty() && admission_.empty() && enforcers_.is_idle() && stopper_.is_idle();
}

void Agent::plan_idle_exit() {
  if (!options_.on_demand || exit_) return;
  if (!is_idle() || !server_.is_idle()) return exit_timer_.reset();
  if (exit_timer_) return;
  exit_timer_ = loop_.after(kIdleTime, [this] {
    exit_timer_.reset();
    if (is_idle() && server_.is_idle()) shut_down(Exit::kForGood);
  });
}

void Agent::shut_down(Exit how) {
  if (exit_) return;
  exit_ = how;
  server_.stop_listening();
  enforcers_.wind_down();
  exit_timer_ = loop_.after(kShutdownTimeout, [this] { exit(); });
  wake();
}

void Agent::exit() {
  loop_.stop();
  log("exiting; {} slice(s) stay in force", slices_.size());
  if (!slices_.empty() || !admission_.empty()) return restore_files();
  if (!drains_.empty()) log_failure(failure_of([this] { restore_files(); }));
  // While a system agent's socket stays, users wait for the next one and start none of their own.
  if (exit_ == Exit::kForGood && files_.has_its_directory()) {
    unlink(options_.state.socket().c_str());
    unlink(options_.state.system_marker().c_str());
  }
}

}  // namespace gpuslice
