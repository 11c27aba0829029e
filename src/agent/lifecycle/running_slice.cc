#include "agent/lifecycle/running_slice.h"

#include "agent/serve/report.h"
#include "base/files.h"
#include "mps/members.h"
#include "protocol/json.h"

namespace gpuslice {
namespace {

std::string describe(ledger::Hindrance hindrance) {
  switch (hindrance) {
    case ledger::Hindrance::kOldDriver:
      return fmt::format("has a driver with no checkpoints, which came with release {}",
                         ledger::kFirstDriverWithCheckpoints);
    case ledger::Hindrance::kManagedMemory:
      return "has used managed memory, which the driver cannot checkpoint";
    case ledger::Hindrance::kIpc:
      return "has used CUDA IPC, which the driver cannot checkpoint";
    case ledger::Hindrance::kSharedHandle:
      return "has exported or imported a shared handle, which the driver cannot checkpoint";
    case ledger::Hindrance::kMulticast:
      return "has used multicast memory, which the driver cannot checkpoint";
    default:
      return "could not be woken again, since the quota library does not see all of its calls";
  }
}

}  // namespace

RunningSlice::RunningSlice(protocol::SliceRecord record, Origin origin, const Context& context)
    : occupancy(record.slice.grants.size()),
      residence(context.loop.now()),
      record_(std::move(record)),
      origin_(origin),
      context_(context),
      believable_(occupancy.size()) {
  if (slice().leader) exit_watch_.emplace(context_.loop, *slice().leader, context_.on_exit);
}

SliceState RunningSlice::state() const {
  if (record_.stopping) return SliceState::kStopping;
  if (has_ended()) return SliceState::kEnding;
  return suspension() ? suspension()->state : SliceState::kRunning;
}

std::string RunningSlice::record_path() const {
  return fmt::format("{}/{}.json", context_.state.slice_records(), slice().id);
}

void RunningSlice::save() {
  is_saved_ = false;
  replace_file(record_path(), protocol::encode(record_));
  is_saved_ = true;
}

void RunningSlice::restore() {
  if (!is_applied_) context_.enforcer.apply(*this);
  is_applied_ = true;
  // Last, since the next agent removes a directory that has no record.
  if (!is_saved_ || !identity_of(record_path())) save();
}

void RunningSlice::amend(const std::function<void(Slice&)>& change) {
  Slice before = slice();
  change(record_.slice);
  try {
    save();
    context_.enforcer.apply(*this);
  } catch (...) {
    record_.slice = std::move(before);
    is_saved_ = is_applied_ = false;
    failure_of([this] { restore(); });
    throw;
  }
}

void RunningSlice::note_incident(const std::string& incident) {
  record_.slice.incident = incident;
  failure_of([this] { save(); });
}

void RunningSlice::note_release() {
  record_.slice.released = true;
  failure_of([this] { save(); });
}

void RunningSlice::note_stopping(bool is_stopping, const protocol::StopTerms& terms) {
  record_.stopping = is_stopping;
  record_.was_stopped = record_.was_stopped || (is_stopping && !has_ended());
  record_.stop_terms = terms;
  failure_of([this] { save(); });
}

void RunningSlice::change_suspension(std::optional<protocol::Suspension> next) {
  record_.suspended_seconds = suspended_seconds();
  if (next && next->state == SliceState::kSuspended && holds_room()) ++record_.suspensions;
  if (next) next->since = timestamp_now();
  record_.suspension = next;
}

void RunningSlice::store_suspension(SliceState step, bool until_resumed) {
  protocol::SliceRecord before = record_;
  change_suspension(protocol::Suspension{step, until_resumed});
  try {
    save();
  } catch (...) {
    record_ = std::move(before);
    throw;
  }
}

void RunningSlice::note_suspension(std::optional<SliceState> step) {
  const bool until_resumed =
      step == SliceState::kSuspended && suspension() && suspension()->until_resumed;
  change_suspension(step ? std::optional(protocol::Suspension{*step, until_resumed})
                         : std::nullopt);
  failure_of([this] { save(); });
}

double RunningSlice::suspended_seconds() const {
  const bool is_counting = suspension() && !holds_room();
  return record_.suspended_seconds +
         (is_counting ? std::max(0.0, timestamp_now() - suspension()->since) : 0);
}

std::optional<Error> RunningSlice::why_not_suspendable() const {
  const auto because = [&](const std::string& why, const char* next_step = "it runs on as before") {
    return Error(Code::kInvalid, fmt::format("{} cannot be suspended: {}", slice().name, why),
                 next_step);
  };
  if (slice().is_a_schedulers()) {
    return because("its slice is a scheduler's", "use the scheduler's own pre-emption");
  }
  if (!slice().suspendable) {
    return because("it did not opt in", "start it with --suspendable or --suspend-idle");
  }
  if (record_.stopping) return because("it is being stopped", "see 'gpuslice ls'");
  if (!ledger_ || ledger_is_removed || !usage_.intact)
    return because("its ledger is gone or damaged");
  if (!own_mps_servers.empty()) return because("it runs its own MPS");
  if (!escapes.empty()) {
    return because(fmt::format("process {} uses a GPU without the quota library",
                               escapes.front().process.pid));
  }
  for (const ledger::ProcessUsage& process : attached_) {
    if (process.answer.stance == ledger::Stance::kLost) {
      return because(fmt::format("process {} has lost its GPUs", process.pid), "start it again");
    }
    if (process.hindrance == ledger::Hindrance::kNone) continue;
    return because(fmt::format("process {} {}", process.pid, describe(process.hindrance)));
  }
  return std::nullopt;
}

std::optional<std::string> RunningSlice::trouble_with_suspending() const {
  if (!slice().suspendable || record_.stopping || !holds_room()) return std::nullopt;
  if (const auto error = why_not_suspendable()) return error->cause();
  return residence.setback().empty() ? std::nullopt : std::optional(residence.setback());
}

std::optional<Milliseconds> RunningSlice::idle_time_over_threshold() const {
  const auto& threshold = slice().suspend_idle;
  if (!threshold || !context_.loop.has_reached(residence.idle_at(*threshold))) return std::nullopt;
  return residence.idle_time(context_.loop.now());
}

Tenant::Suspending RunningSlice::how_it_yields() const {
  const Moment now = context_.loop.now();
  if (is(SliceState::kSuspending)) return {.is_under_way = true};
  if (!slice().suspendable || !holds_room() || residence.is_spared(now) || why_not_suspendable()) {
    return {};
  }
  if (suspension() || !slice().suspend_idle)
    return {.is_possible = true, .takes_turns = slice().suspend_idle.has_value()};
  return {.is_possible = true,
          .takes_turns = true,
          .idle = idle_time_over_threshold(),
          .has_had_its_turn = residence.has_had_its_turn(memory_charged(), now),
          .caution = residence.caution()};
}

void RunningSlice::give_order(ledger::Goal goal) {
  const ledger::Order next = order_.followed_by(goal);
  if (const int error = ledger::give(ledger_.get(), next)) {
    throw_errno("write to the ledger of", slice().name, error);
  }
  order_ = next;
  has_read_answers_ = false;
}

Bytes RunningSlice::memory_charged() const {
  Bytes sum = 0;
  for (const SliceOccupancy& found : occupancy) sum += found.charged;
  return sum;
}

void RunningSlice::store_meter() {
  failure_of([this] { save(); });
}

std::optional<double> RunningSlice::seconds_left() const {
  if (!slice().run_time) return std::nullopt;
  return std::max(0.0, std::chrono::duration<double>(*slice().run_time).count() - meter().seconds);
}

void RunningSlice::use_ledger(Fd ledger) {
  ledger_ = std::move(ledger);
  ledger_is_removed = false;
  read_ledger();
  mps_failures_seen = usage_.mps_failures;
}

void RunningSlice::read_ledger() {
  static std::array<ledger::ProcessUsage, ledger::kMaxProcesses> processes;
  usage_ = ledger_ ? ledger::read(ledger_.get(), processes) : ledger::Usage{.intact = true};
  attached_.assign(processes.begin(), processes.begin() + usage_.process_count);
  for (std::size_t i = 0; i < occupancy.size(); ++i) {
    believable_[i] =
        slice().enforced() ? std::max(believable_[i], slice().grants[i].memory) : INT64_MAX;
    if (usage_.intact || attached_.empty())
      occupancy[i].charged = static_cast<Bytes>(usage_.gpus[i].memory);
    occupancy[i].used = occupancy[i].charged;
    occupancy[i].peak = std::max(occupancy[i].peak, static_cast<Bytes>(usage_.gpus[i].peak_memory));
  }
  measure_compute();
  if (usage_.intact && ledger_) order_ = usage_.order;
  has_read_answers_ = true;
  if (slice().suspendable) residence.observe(usage_, attached_, context_.loop.now());
}

// Over windows of about a second. Only a job that is paced to a share is measured all the time; for
// any other, a counter that stands still may mean that it has the GPU to itself.
void RunningSlice::measure_compute() {
  const std::chrono::nanoseconds window = context_.loop.now() - measured_at_;
  if (window < 900ms) return;
  measured_at_ += window;
  const bool has_earlier = !busy_ns_then_.empty();
  busy_ns_then_.resize(occupancy.size());
  for (std::size_t i = 0; i < occupancy.size(); ++i) {
    const std::uint64_t now = usage_.gpus[i].busy_ns;
    const std::uint64_t then = std::exchange(busy_ns_then_[i], now);
    const Compute limit = slice().enforced() ? slice().grants[i].compute : 0;
    const bool is_paced = slice().mode == Mode::kIsolated && limit > 0 && limit < kWholeGpu;
    occupancy[i].compute_used.reset();
    if (!has_earlier || now < then || (now == then && !is_paced)) continue;
    const double busy = static_cast<double>(now - then) / static_cast<double>(window.count());
    occupancy[i].compute_used = static_cast<Compute>(std::min(busy, 1.0) * kWholeGpu);
  }
}

std::optional<std::size_t> RunningSlice::position_of(const GpuUuid& gpu) const {
  for (std::size_t i = 0; i < slice().grants.size(); ++i) {
    if (slice().grants[i].gpu == gpu) return i;
  }
  return std::nullopt;
}

Compute RunningSlice::compute_held() const {
  const auto started_earlier = [&](const ledger::ProcessUsage& process) {
    return std::count(slice().earlier_processes.begin(), slice().earlier_processes.end(),
                      process.pid) > 0;
  };
  const bool lingers = std::any_of(attached_.begin(), attached_.end(), started_earlier);
  return std::max(slice().grants.front().compute, lingers ? slice().earlier_compute : 0);
}

Tenant RunningSlice::as_tenant(std::size_t position) const {
  if (!holds_room())
    return {.id = slice().id, .uid = slice().uid, .memory = occupancy[position].held};
  const Bytes memory = memory_held(position);
  return {.id = slice().id,
          .uid = slice().uid,
          .mode = slice().mode,
          .memory = memory,
          .compute = compute_held(),
          .processes = slice().processes,
          .whole = slice().whole,
          .overdraft = memory - slice().grants[position].memory,
          .capped = slice().enforced(),
          .priority = slice().priority,
          .suspending = how_it_yields(),
          .returned = residence.returned()};
}

void RunningSlice::claim_own_mps_servers() {
  own_mps_servers.clear();
  if (!may_have_own_mps_) return;
  std::erase_if(escapes, [&](const Escape& escape) {
    const bool is_server = position_of(escape.gpu) && mps::runs_mps(escape.process);
    if (is_server) own_mps_servers.push_back(escape.process);
    return is_server;
  });
}

std::vector<Process> RunningSlice::known_processes() const {
  std::vector<Process> known;
  if (slice().leader && slice().ends_with_its_command() && !leader_ended_)
    known.push_back(*slice().leader);
  for (const ledger::ProcessUsage& process : attached_) {
    if (const auto found = Process::find(process.pid)) known.push_back(*found);
  }
  for (const Escape& escape : escapes) known.push_back(escape.process);
  return known;
}

void RunningSlice::try_to_close() {
  if (exit_watch_ && !has_ended()) {
    leader_ended_ = exit_watch_->has_ended();
    if (leader_ended_ && slice().ends_with_its_command() && !meter().exit_status) {
      failure_of([this] { meter().exit_status = exit_watch_->exit_status(); });
    }
  }
  // While a stop is under way, its record is what tells the next agent to finish it.
  if (!has_ended() || is_closed_ || !escapes.empty() || record_.stopping) return;
  is_closed_ = ledger_ ? ledger::close_if_unused(ledger_.get())
                       : !identity_of(slice().directory + "/" + ledger::kLedgerFile);
}

void RunningSlice::watch_what_lingers() {
  if (!has_ended() || record_.stopping) return;
  const std::vector<Process> lingering = known_processes();
  if (!lingering.empty()) exit_watch_.emplace(context_.loop, lingering.front(), context_.on_exit);
  // What kept it open as the round began has gone since, and no event will say so.
  if (!std::exchange(seemed_vacant_, lingering.empty()) && seemed_vacant_) context_.on_exit();
}

void RunningSlice::remove_files() {
  unlink(record_path().c_str());
  remove_tree(slice().directory);
}

}  // namespace gpuslice
