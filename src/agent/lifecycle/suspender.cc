#include "agent/lifecycle/suspender.h"

#include "agent/lifecycle/answers.h"
#include "policy/residue.h"

namespace gpuslice {
namespace {

using ledger::Goal, ledger::ProcessUsage, ledger::Stance;

constexpr Milliseconds kTimeToHalt = 60s;  // for the work that it has queued
// Left to the host after a checkpoint, since the figure of what is available is an estimate.
constexpr Bytes kHostMargin = 256 * kMiB;

bool is_leaving_its_gpus(const RunningSlice& running) {
  return running.is(SliceState::kSuspending) && running.order().goal() == Goal::kLeave;
}

Error cannot_suspend(const RunningSlice& running, const std::string& why, Code code,
                     const std::string& next_step = "it runs on as before") {
  return {code, fmt::format("{} cannot be suspended: {}", running.slice().name, why), next_step};
}

// Why the order in force will not be carried out, if that is known.
std::optional<Error> setback_of(const RunningSlice& running, Milliseconds waited) {
  if (const ProcessUsage* process = failed_process_of(running)) {
    const bool is_leaving = running.order().goal() == Goal::kLeave;
    return cannot_suspend(
        running,
        fmt::format("the driver would not {} process {} (CUDA error {})",
                    is_leaving ? "checkpoint" : "lock", process->pid, process->answer.error),
        Code::kGpuFault);
  }
  for (const ProcessUsage& process : running.attached()) {
    const bool has_heard = process.answer.order == running.order();
    if ((has_heard && process.answer.is_final != 0) || process.answer.stance == Stance::kAway)
      continue;
    const bool is_halting = has_heard && process.answer.stance == Stance::kHalting;
    const bool is_moving =
        process.answer.stance == Stance::kLeaving || process.answer.stance == Stance::kReturning;
    if (waited < (is_moving    ? protocol::kLongestMove / 2
                  : is_halting ? kTimeToHalt
                               : kTimeToHear)) {
      continue;
    }
    const char* what = is_moving    ? "is still being moved by the driver"
                       : is_halting ? "still has work on the GPU"
                                    : "has not answered, and may be stopped,";
    return cannot_suspend(
        running, fmt::format("process {} {} after {}", process.pid, what, format_duration(waited)),
        Code::kTimeout);
  }
  return std::nullopt;
}

}  // namespace

Suspender::Suspender(Loop& loop, RunningSlices& slices, MeasureHost measure_host,
                     OnSuspended on_suspended, Callback wake)
    : loop_(loop),
      slices_(slices),
      measure_host_(std::move(measure_host)),
      on_suspended_(std::move(on_suspended)),
      wake_(std::move(wake)) {}

Suspender::Move& Suspender::move_of(const RunningSlice& running) {
  return moves_.try_emplace(running.slice().id, Move{loop_.now(), ++parties_}).first->second;
}

void Suspender::give(RunningSlice& running, Goal goal) {
  running.give_order(goal);
  move_of(running).step_began = loop_.now();
  if (running.attached().empty()) wake_();  // Otherwise their answers do.
}

void Suspender::suspend(RunningSlice& running, const CallerPtr& caller) {
  const std::string& name = running.slice().name;
  if (running.is(SliceState::kSuspended)) {
    running.store_suspension(SliceState::kSuspended, /*until_resumed=*/true);
    caller->reply(
        protocol::Done{{name + " is suspended already, and stays so until it is resumed"}});
  } else {
    if (const auto hindrance = running.why_not_suspendable()) throw Error(*hindrance);
    begin(running, /*until_resumed=*/true, "as asked");
    move_of(running).suspenders.push_back(caller);
  }
  for (const Resumer& resumer : std::exchange(move_of(running).resumers, {})) {
    resumer.caller->fail(Error(Code::kExists, name + " has been suspended again"));
  }
  wake_();
}

void Suspender::evict(const std::vector<Victim>& victims, const std::string& for_whom) {
  const std::uint64_t party = ++parties_;
  for (const Victim& victim : victims) {
    RunningSlice& running = *slices_.find(victim.id);
    begin(running, /*until_resumed=*/false,
          fmt::format("for {}{}", for_whom, victim.is_idle ? ", since it is idle" : ""));
    move_of(running).party = party;
    move_of(running).is_for_idleness = victim.is_idle;
  }
}

void Suspender::begin(RunningSlice& running, bool until_resumed, const std::string& why) {
  running.store_suspension(SliceState::kSuspending, until_resumed);
  log("{}: suspending, {}", running.slice().name, why);
  Move& move = move_of(running);
  move.party = ++parties_;
  move.is_for_idleness = false;
  move.all_away_at.reset();
  if (running.order().goal() == Goal::kRun) {
    failure_of([&] { give(running, Goal::kHalt); });  // or else the next round does
  } else {
    wake_();
  }
}

// Whether a job has halted needs no figure of NVML's, and a call may be waiting for its room.
void Suspender::begin_round() {
  for (RunningSlice& running : slices_) {
    if (!running.is(SliceState::kSuspending) || running.order().goal() != Goal::kHalt) continue;
    running.read_ledger();
    log_failure(failure_of([&] { go_on_suspending(running); }));
  }
}

void Suspender::take_answers() {
  forget_the_ended();
  for (RunningSlice& running : slices_) {
    if (!running.slice().suspendable || !running.ledger() || !running.has_read_answers()) continue;
    // One slice's trouble must not hold up the rest, and the next round tries again.
    log_failure(failure_of([&] {
      const Goal goal = running.order().goal();
      if (running.is(SliceState::kSuspending)) return go_on_suspending(running);
      if (running.is(SliceState::kResuming))
        return goal == Goal::kRun ? await_return(running) : void();
      const Goal wanted = running.suspension() ? Goal::kLeave : Goal::kRun;
      if (goal != wanted) running.give_order(wanted);  // The job can write over it.
    }));
  }
}

void Suspender::go_on_suspending(RunningSlice& running) {
  const Goal goal = running.order().goal();
  if (goal != Goal::kHalt && goal != Goal::kLeave) return give(running, Goal::kHalt);
  // Once its processes have been told to leave, only a failure is worth turning back for.
  const bool can_be_called_off = goal == Goal::kHalt || !running.usage().intact;
  std::optional<Error> setback = can_be_called_off ? running.why_not_suspendable() : std::nullopt;
  if (!setback) setback = setback_of(running, loop_.since(move_of(running).step_began));
  if (setback) return fail(running, *setback);
  goal == Goal::kHalt ? await_halt(running) : await_departure(running);
}

std::vector<RunningSlice*> Suspender::halting_with(const RunningSlice& running) {
  std::vector<RunningSlice*> party;
  for (RunningSlice& other : slices_) {
    if (!other.is(SliceState::kSuspending) || is_leaving_its_gpus(other)) continue;
    if (move_of(other).party == move_of(running).party) party.push_back(&other);
  }
  return party;
}

void Suspender::await_halt(RunningSlice& running) {
  if (move_of(running).is_for_idleness && !running.idle_time_over_threshold()) {
    return turn_back(running, cannot_suspend(running, "it is at work again", Code::kUnavailable));
  }
  const std::vector<RunningSlice*> party = halting_with(running);
  const auto has_halted = [](const RunningSlice* one) {
    return one->order().goal() == Goal::kHalt && one->has_read_answers() &&
           laggard_of(*one) == nullptr;
  };
  // The last to be looked at goes on for all, since the others have then had their say.
  if (party.back() == &running && std::ranges::all_of(party, has_halted) &&
      !move_of(running).is_measuring_host) {
    measure_host(running, party);
  }
}

// Only now, since a job that has halted takes no more of a GPU's memory.
void Suspender::measure_host(RunningSlice& running, const std::vector<RunningSlice*>& party) {
  std::vector<std::vector<Process>> processes;
  processes.reserve(party.size() + 1);
  for (const RunningSlice* one : party) processes.push_back(one->known_processes());
  processes.emplace_back();  // for the host alone
  const auto rooms = std::make_shared<std::vector<HostRoom>>();
  const auto measure = [rooms, how = measure_host_, processes] {
    std::ranges::transform(processes, std::back_inserter(*rooms), how);
  };
  const auto act = [this, rooms, party, coming = memory_on_its_way(), id = running.slice().id,
                    order = running.order()](const Failure& failure) {
    RunningSlice* halted = slices_.find(id);
    if (halted == nullptr || !halted->suspension()) return wake_();
    move_of(*halted).is_measuring_host = false;
    if (halted->order() != order || halting_with(*halted) != party) return wake_();
    if (failure) return fail(*halted, cannot_suspend(*halted, failure->cause(), failure->code()));
    log_failure(failure_of(
        [&] { leave_if_host_has_room(party, *rooms, std::max(coming, memory_on_its_way())); }));
  };
  move_of(running).is_measuring_host = true;
  loop_.in_background(measure, act);
}

Bytes Suspender::memory_on_its_way() const {
  Bytes sum = 0;
  for (const RunningSlice& running : slices_) {
    if (is_leaving_its_gpus(running)) sum += running.memory_charged();
  }
  return sum;
}

// `rooms` has one for each job, and then the host's. They may not show what other jobs were copying
// meanwhile, which is `coming`. If that matters, a later round measures again.
void Suspender::leave_if_host_has_room(const std::vector<RunningSlice*>& party,
                                       const std::vector<HostRoom>& rooms, Bytes coming) {
  bool must_wait = false;
  for (const HostRoom& room : rooms) {
    Bytes needed = 0;
    RunningSlice* largest = nullptr;
    for (std::size_t i = 0; i < party.size(); ++i) {
      if (room.where != rooms[i].where && room.where != rooms.back().where) continue;
      needed += memory_to_copy(*party[i]);
      if (largest == nullptr || memory_to_copy(*party[i]) > memory_to_copy(*largest))
        largest = party[i];
    }
    if (needed == 0) continue;
    must_wait = must_wait || needed + coming + kHostMargin > room.free;
    if (needed + kHostMargin <= room.free) continue;
    const std::string why = fmt::format(
        "{} {} of host memory and {} to spare, and {} has {} free",
        needed > memory_to_copy(*largest) ? "with those that must go too it needs" : "it needs",
        format_size(needed), format_size(kHostMargin), room.where, format_size(room.free));
    return fail(*largest, cannot_suspend(*largest, why, Code::kNoCapacity));
  }
  if (must_wait) return;
  for (RunningSlice* one : party) give(*one, Goal::kLeave);
}

void Suspender::await_departure(RunningSlice& running) {
  if (laggard_of(running) != nullptr) return;
  Move& move = move_of(running);
  if (!move.all_away_at) move.all_away_at = loop_.now();
  // NVML can go on listing a process for a moment, and gives no event when it stops.
  const Milliseconds waited = loop_.since(*move.all_away_at);
  const auto is_listed = [](const SliceOccupancy& found) { return found.held > 0; };
  if (std::ranges::any_of(running.occupancy, is_listed) && waited < Residue::kSettleTime) {
    poll_timer_ = loop_.after(std::clamp<Milliseconds>(waited / 8, 1ms, 25ms), wake_);
    return;
  }
  move.trip = loop_.since(move.step_began);
  running.note_suspension(SliceState::kSuspended);
  running.residence.note_left(loop_.now());
  on_suspended_(running);
  const std::string note = fmt::format("{}: suspended, with {} in host memory",
                                       running.slice().name, format_size(running.memory_charged()));
  log("{}", note);
  for (const CallerPtr& caller : std::exchange(move.suspenders, {})) {
    caller->reply(protocol::Done{{note}});
  }
}

void Suspender::fail(RunningSlice& running, const Error& why) {
  running.residence.note_setback(loop_.now(), why.cause());
  turn_back(running, why);
}

// The slice has kept its room, so it needs no admission. Those that were to go with it would now
// go for nothing.
void Suspender::turn_back(RunningSlice& running, const Error& why) {
  log("{}", why.cause());
  running.note_suspension(SliceState::kResuming);
  for (RunningSlice* other : halting_with(running)) other->note_suspension(SliceState::kResuming);
  for (const CallerPtr& caller : std::exchange(move_of(running).suspenders, {})) caller->fail(why);
  wake_();
}

void Suspender::forget_the_ended() {
  std::erase_if(moves_, [&](const auto& entry) {
    if (slices_.find(entry.first) != nullptr) return false;
    const Error ended(Code::kNotFound, "the job has ended", "see 'gpuslice ls --all'");
    for (const CallerPtr& caller : entry.second.suspenders) caller->fail(ended);
    for (const Resumer& resumer : entry.second.resumers) resumer.caller->fail(ended);
    return true;
  });
}

std::optional<std::string> Suspender::what_keeps(const RunningSlice& running) const {
  if (!running.suspension()) return std::nullopt;
  const auto move = moves_.find(running.slice().id);
  const std::string hitch = move != moves_.end() ? move->second.waiting_for : "";
  if (const ProcessUsage* deaf = unheeding_process_of(running);
      deaf != nullptr && !running.is(SliceState::kSuspending)) {
    return fmt::format("process {} to answer", deaf->pid);
  }
  if (running.is(SliceState::kSuspending)) {
    return is_leaving_its_gpus(running) ? "its memory to be copied to the host"
                                        : "its work on the GPU to end";
  }
  if (running.is(SliceState::kResuming))
    return hitch.empty() ? "its memory to be copied back" : hitch;
  if (wants_room(running)) return hitch.empty() ? "room" : fmt::format("room ({})", hitch);
  return running.suspension()->until_resumed ? "'gpuslice resume'" : "its next CUDA call";
}

}  // namespace gpuslice
