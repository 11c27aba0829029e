// Bringing suspended jobs back. Taking them off their GPUs is in suspender.cc.
#include "agent/lifecycle/answers.h"
#include "agent/lifecycle/suspender.h"
#include "policy/offer.h"
#include "policy/residue.h"

namespace gpuslice {
namespace {

using ledger::Goal, ledger::ProcessUsage, ledger::Stance;

// Why a restore might find too little memory. It could not be repeated, and the job would be lost.
std::optional<std::string> why_not_free(const RunningSlice& running,
                                        std::span<const GpuState> gpu_states) {
  const Slice& slice = running.slice();
  for (std::size_t i = 0; i < slice.grants.size(); ++i) {
    const auto gpu_state = std::ranges::find(gpu_states, slice.grants[i].gpu, &GpuState::gpu);
    if (gpu_state == gpu_states.end()) return slice.grants[i].gpu.text + " to be found";
    if (!gpu_state->fault.empty()) return fmt::format("GPU {} to be healthy", gpu_state->index);
    Bytes room = usable_memory(*gpu_state);
    for (const Tenant& tenant : gpu_state->tenants) {
      // A request that is being got ready has been promised nothing yet.
      if (tenant.id != slice.id && tenant.id != Tenant::kNoSliceYet) room -= tenant.memory;
    }
    // If a program outside gpuslice has taken some of the slice, what the job holds must do.
    const Bytes needed =
        std::max(running.occupancy[i].charged, std::min(running.memory_held(i), room - kNvmlNoise));
    if (room - gpu_state->draining < needed) {
      return fmt::format("{} to be free on GPU {}", format_size(needed), gpu_state->index);
    }
  }
  return std::nullopt;
}

}  // namespace

void Suspender::resume(RunningSlice& running, std::optional<Milliseconds> wait,
                       const CallerPtr& caller) {
  if (!running.suspension()) {
    return caller->reply(protocol::Done{{running.slice().name + " is not suspended"}});
  }
  move_of(running).resumers.push_back({caller, wait, loop_.in(wait.value_or(0ms))});
  caller->tell({.reason = "it is being brought back", .is_moving = true});
  caller->on_hang_up(wake_);
  wake_();
}

bool Suspender::wants_room(const RunningSlice& running) const {
  if (!running.is(SliceState::kSuspended)) return false;
  const auto move = moves_.find(running.slice().id);
  const auto is_there = [](const Resumer& resumer) { return resumer.caller->is_connected(); };
  if (move != moves_.end() && std::ranges::any_of(move->second.resumers, is_there)) return true;
  if (unheeding_process_of(running) != nullptr) return false;
  const bool is_calling = any_process(running, &ProcessUsage::is_calling) != nullptr;
  // A job that is told to end may need its GPU to save its work, or only to get through exit().
  if (running.state() == SliceState::kStopping) return is_calling;
  const auto& suspension = running.suspension();
  return suspension && !suspension->until_resumed && (is_calling || !running.slice().suspend_idle);
}

void Suspender::note_waiting(RunningSlice& running, const std::string& reason, bool is_blocked) {
  Move& move = move_of(running);
  move.waiting_for = reason;
  std::erase_if(move.resumers, [&](Resumer& resumer) {
    if (!is_blocked || !loop_.has_reached(resumer.give_up_at)) {
      const bool is_news = std::exchange(resumer.told, reason) != reason;
      if (is_news) resumer.caller->tell({.reason = reason, .is_moving = !is_blocked});
      return !resumer.caller->is_connected();
    }
    resumer.caller->fail(
        resumer.wait
            ? Error(Code::kNoCapacity,
                    fmt::format("gave up after {}: {}", format_duration(*resumer.wait), reason),
                    "it stays suspended; wait longer")
            : Error(Code::kNoCapacity, reason, "it stays suspended; add --wait to queue"));
    wake_();
    return true;
  });
}

void Suspender::admit(RunningSlice& running, const Plan& plan) {
  // A whole GPU is whatever is usable there now.
  if (running.slice().whole) {
    running.amend([&](Slice& slice) {
      for (std::size_t i = 0; i < slice.grants.size(); ++i)
        slice.grants[i].memory = plan.grants.at(i).memory;
    });
  }
  running.store_suspension(SliceState::kResuming, /*until_resumed=*/false);
  running.residence.note_admitted(loop_.now(), slices_.next_id());
  Move& move = move_of(running);
  move.waiting_for.clear();
  for (const Resumer& resumer : move.resumers) {
    resumer.caller->tell({.reason = "it is being brought back", .is_moving = true});
  }
  log("{}: resuming", running.slice().name);
}

void Suspender::bring_back(std::span<const GpuState> gpu_states, bool is_room_wanted) {
  std::optional<Moment> next_idle;
  for (RunningSlice& running : slices_) {
    if (running.is(SliceState::kResuming) && running.order().goal() != Goal::kRun) {
      log_failure(failure_of([&] { restore_if_there_is_room(running, gpu_states); }));
    }
    if (const auto& threshold = running.slice().suspend_idle; threshold && !running.suspension()) {
      const Moment idle_at = running.residence.idle_at(*threshold);
      if (!loop_.has_reached(idle_at)) next_idle = std::min(idle_at, next_idle.value_or(idle_at));
    }
  }
  // However short a busy job's threshold is, its processes say how they do only so often.
  constexpr Milliseconds kLeastPause = 20ms;
  idle_timer_ = next_idle && is_room_wanted
                    ? loop_.at(std::max(*next_idle, loop_.in(kLeastPause)), wake_)
                    : nullptr;
}

void Suspender::restore_if_there_is_room(RunningSlice& running,
                                         std::span<const GpuState> gpu_states) {
  if (!running.ledger() || !running.has_read_answers()) return;
  Move& move = move_of(running);
  // A process that is leaving must get there first, or it could restore into memory of its own
  // that the driver has yet to free.
  const bool is_intact = running.usage().intact;
  if (is_intact && running.order().goal() == Goal::kLeave && laggard_of(running) != nullptr) return;
  if (!is_intact || any_process(running, must_be_restored) != nullptr) {
    if (const auto hitch = why_not_free(running, gpu_states)) {
      move.waiting_for = *hitch;
      if (std::ranges::any_of(gpu_states, &GpuState::draining))
        poll_timer_ = loop_.after(25ms, wake_);
      return;
    }
  }
  move.waiting_for.clear();
  give(running, Goal::kRun);
}

void Suspender::await_return(RunningSlice& running) {
  if (const ProcessUsage* deaf = unheeding_process_of(running);
      deaf != nullptr && loop_.since(move_of(running).step_began) >= kTimeToHear) {
    // It would hold its room for nothing, and restore on figures that have long been outdated.
    const std::string why =
        fmt::format("process {} does not answer, and may be stopped", deaf->pid);
    begin(running, /*until_resumed=*/false, "since " + why);
    for (const Resumer& resumer : std::exchange(move_of(running).resumers, {})) {
      resumer.caller->fail(Error(Code::kTimeout, why, "let it go on, and the job comes back"));
    }
    return;
  }
  if (any_process(running, must_be_restored) != nullptr) return;
  const Move move = std::move(move_of(running));
  moves_.erase(running.slice().id);
  running.note_suspension(std::nullopt);
  const std::string& name = running.slice().name;
  const ProcessUsage* lost = any_process(
      running, [](const ProcessUsage& process) { return process.answer.stance == Stance::kLost; });
  if (lost != nullptr) {
    running.note_incident(
        fmt::format("the driver could not bring process {} back to the GPU (CUDA error {})",
                    lost->pid, lost->answer.error));
  }
  if (move.trip > 0ms)
    running.residence.note_back(loop_.now(), move.trip + loop_.since(move.step_began));
  log("{}: {}", name, lost != nullptr ? running.slice().incident : "running again");
  for (const Resumer& resumer : move.resumers) {
    if (lost == nullptr) {
      resumer.caller->reply(protocol::Done{{name + ": running again"}});
    } else {
      resumer.caller->fail(Error(Code::kGpuFault, running.slice().incident,
                                 "its CUDA calls fail from now on; start the job again"));
    }
  }
}

}  // namespace gpuslice
