#include "agent/lifecycle/stopper.h"

#include "entry/container.h"

namespace gpuslice {
namespace {

constexpr Milliseconds kTimeToKill = 5s;  // after the grace

const char* remedy_for(const Escape& escape, const Slice& slice) {
  if (escape.has_lost_the_library) return "see that the library in its LD_PRELOAD can be loaded";
  if (slice.any_user())
    return "use a program whose loader reads /etc/ld.so.preload, as glibc's does";
  return "keep LD_PRELOAD and GPUSLICE_SLICE in its environment";
}

}  // namespace

Stopper::Stopper(Loop& loop, RunningSlices& slices, Enforcer& enforcer, const Configurator& config,
                 Callback wake)
    : loop_(loop), slices_(slices), enforcer_(enforcer), config_(config), wake_(std::move(wake)) {}

StopOrder Stopper::order_for(RunningSlice& running, const protocol::StopTerms& terms) {
  const Milliseconds grace = terms.grace.value_or(config_.governing().stop_grace);
  return {.slice = running.slice(),
          .known = running.known_processes(),
          .drain = enforcer_.drain_for(running.slice(), grace + kTimeToKill),
          .grace = grace,
          .main_only = terms.main_only};
}

void Stopper::stop(RunningSlice& running, OnStopped done, const protocol::StopTerms& terms) {
  const Slice& slice = running.slice();
  if (under_way_.contains(slice.id) && terms.grace && terms != running.stop_terms()) {
    // The first sees the processes go, and answers for both.
    loop_.in_background([order = order_for(running, terms)] { stop_processes(order); },
                        log_failure);
    running.note_stopping(true, terms);
  } else if (!under_way_.contains(slice.id)) {
    const StopOrder order = order_for(running, terms);
    if (slice.is_a_containers) running.note_incident(kContainerStopped);
    running.note_stopping(true, terms);
    const auto notes = std::make_shared<std::vector<std::string>>();
    const auto work = [order, notes] {
      if (!stop_processes(order)) return;
      notes->push_back(fmt::format("{} did not end within {} of SIGTERM, and was killed",
                                   order.slice.name, format_duration(order.grace)));
    };
    loop_.in_background(work, [this, id = slice.id, notes](const Failure& failure) {
      log_failure(failure);
      if (RunningSlice* stopped = slices_.find(id)) stopped->note_stopping(false);
      const auto entry = under_way_.extract(id);
      for (const OnStopped& waiting : entry.mapped()) waiting(failure, *notes);
      wake_();
    });
  }
  std::vector<OnStopped>& waiting = under_way_[slice.id];
  if (done) waiting.push_back(std::move(done));
}

void Stopper::maintain() {
  std::erase_if(escapes_handled_, [](const Process& process) { return !process.alive(); });
  for (RunningSlice& running : slices_) {
    if (running.state() == SliceState::kStopping) stop(running, {}, running.stop_terms());
    if (running.seconds_left() == 0.0) enforce_run_time(running);
    for (const Escape& escape : running.escapes) {
      if (escape.confirmed && running.slice().enforced()) deal_with(running, escape);
    }
  }
}

// Once only, since a process that is not its owner's to signal would outlast every stop.
void Stopper::enforce_run_time(RunningSlice& running) {
  const std::string what = fmt::format("it was stopped at its user's limit on run time, {}",
                                       format_duration(running.slice().run_time.value_or(0ms)));
  if (running.slice().incident == what) return;
  log("{}: {}", running.slice().name, what);
  if (const std::optional<Process>& leader = running.slice().leader) {
    loop_.in_background(
        [slice = running.slice(), process = *leader] {
          tell_job(slice, process, "this job has had its run time, and is being stopped");
        },
        log_failure);
  }
  stop(running, [this, id = running.slice().id](const Failure& failure, const auto&) {
    RunningSlice* spared = failure && failure->code() == Code::kSystem ? slices_.find(id) : nullptr;
    if (spared != nullptr) spared->note_incident("");  // to be tried again
  });
  running.note_incident(what);
}

void Stopper::deal_with(RunningSlice& running, const Escape& escape) {
  if (!escapes_handled_.insert(escape.process).second) return;
  const Config& config = config_.governing();
  // The loader only warns when it cannot load a library, so the refusal is left to us.
  const bool must_stop = config.stop_escapes || escape.has_lost_the_library;
  const std::string what = fmt::format("process {} used a GPU without the quota library{}",
                                       escape.process.pid, must_stop ? ", and was stopped" : "");
  log("{}: {}", running.slice().name, what);
  const std::string notice = fmt::format(
      "process {} has escaped from the slice '{}': it uses a GPU without the quota library, {}; {}",
      escape.process.pid, running.slice().name,
      must_stop ? "and is being stopped" : "so the slice's limits do not hold for it",
      remedy_for(escape, running.slice()));
  const auto tell = [slice = running.slice(), process = escape.process, notice] {
    tell_job(slice, process, notice);
  };
  if (!must_stop) return loop_.in_background(tell, log_failure);
  running.note_incident(what);
  const StopOrder order{
      .slice = running.slice(),
      .known = {escape.process},
      .whole_job = false,
      .drain = enforcer_.drain_for(running.slice(), config.stop_grace + kTimeToKill),
      .grace = config.stop_grace};
  loop_.in_background(
      [tell, order] {
        tell();
        stop_processes(order);
      },
      [this, process = escape.process](const Failure& failure) {
        log_failure(failure);
        if (failure) escapes_handled_.erase(process);  // to be tried again
      });
}

void Stopper::stop_what_it_left(const RunningSlice& running) {
  if (!running.may_have_own_mps()) return;
  loop_.in_background([slice = running.slice(),
                       servers = running.own_mps_servers] { stop_own_mps(slice, servers); },
                      log_failure);
}

}  // namespace gpuslice
