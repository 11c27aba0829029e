#include "agent/lifecycle/running_slice.h"

#include "base/files.h"
#include "mps/members.h"
#include "protocol/json.h"

namespace gpuslice {

RunningSlice::RunningSlice(protocol::SliceRecord record, Origin origin, const Context& context)
    : occupancy(record.slice.grants.size()),
      record_(std::move(record)),
      origin_(origin),
      context_(context),
      believable_(occupancy.size()) {
  if (slice().leader) exit_watch_.emplace(context_.loop, *slice().leader, context_.on_exit);
}

SliceState RunningSlice::state() const {
  if (record_.stopping) return SliceState::kStopping;
  return has_ended() ? SliceState::kEnding : SliceState::kRunning;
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
  record_.stop_terms = terms;
  failure_of([this] { save(); });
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
  const Bytes memory = memory_held(position);
  return {.id = slice().id,
          .uid = slice().uid,
          .mode = slice().mode,
          .memory = memory,
          .compute = compute_held(),
          .processes = slice().processes,
          .whole = slice().whole,
          .overdraft = memory - slice().grants[position].memory,
          .capped = slice().enforced()};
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
