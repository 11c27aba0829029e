#include "agent/accounts/accounts.h"

#include <cmath>

#include "agent/accounts/database.h"
#include "agent/serve/report.h"
#include "agent/state_files.h"

namespace gpuslice {
namespace {

using Seconds = std::chrono::duration<double>;

// Jobs that end together share a write. Until then the history's file has them, so fewer than it
// holds are left to wait.
constexpr Milliseconds kStoreDelay = 2s;
constexpr std::size_t kMostDelayed = History::kLength / 4;
constexpr Milliseconds kStoreRetryDelay = 10s;
constexpr std::size_t kMostUnstored = 50'000;
// A job that a power cut ends is in the accounts for all but so much of its time.
constexpr Milliseconds kRunningJobsInterval = 1min;
constexpr Milliseconds kUtilizationWindow = 1s;  // NVML's figures are for the last so much

// Then the ledger has all of its time on that GPU.
bool is_paced(const Slice& slice, std::size_t position) {
  const Compute limit = slice.enforced() ? slice.grants[position].compute : 0;
  return slice.mode == Mode::kIsolated && limit > 0 && limit < kWholeGpu;
}

// Raises a meter's figure, and its user's total by as much.
void raise_to(double level, double& figure, double& total) {
  total += std::max(0.0, level - figure);
  figure = std::max(figure, level);
}

}  // namespace

Accounts::Accounts(const Node& node, const Configurator& config, const UserNames& names,
                   const History& history)
    : node_(node), config_(config), names_(names), unimported_(&history) {}

bool Accounts::wants_utilization() const {
  return node_.loop.since(sampled_at_) >= kUtilizationWindow &&
         std::ranges::any_of(node_.slices, [](const RunningSlice& running) {
           return running.slice().mode == Mode::kIsolated && !is_paced(running.slice(), 0) &&
                  !running.attached().empty();
         });
}

// Of all that the driver leaves for programs, so that it does not depend on who else is there.
double Accounts::part_of(const GpuUuid& gpu, Bytes memory) const {
  const MonitoredGpu* found = node_.gpus.find(gpu);
  const Bytes capacity =
      found != nullptr ? found->sample().memory.total - found->sample().memory.reserved : 0;
  return capacity > 0 ? std::min(1.0, static_cast<double>(memory) / static_cast<double>(capacity))
                      : 0;
}

void Accounts::read_meters(bool has_utilization) {
  if (unimported_ != nullptr) import_history();
  Milliseconds sampled{};
  if (has_utilization) {
    sampled = std::min(node_.loop.since(std::exchange(sampled_at_, node_.loop.now())),
                       2 * kUtilizationWindow);
  }
  for (RunningSlice& running : node_.slices) read_meter(running, Seconds(sampled).count());
  read_kept_rooms();
  if (node_.loop.since(noted_running_at_) < kRunningJobsInterval) return;
  noted_running_at_ = node_.loop.now();
  note_running();
  for (RunningSlice& running : node_.slices) running.store_meter();
}

void Accounts::read_meter(RunningSlice& running, double sampled_seconds) {
  const Slice& slice = running.slice();
  protocol::Meter& meter = running.meter();
  const auto now = std::chrono::floor<Milliseconds>(node_.loop.now().time_since_epoch());
  // The first release kept no meter, so the whole life of a slice that it granted is yet to count.
  const double passed = std::max(0.0, meter.read_at ? Seconds(now - *meter.read_at).count()
                                                    : timestamp_now() - started_at(slice));
  meter.read_at = now;
  meter.gpus.resize(slice.grants.size());
  if (!running.holds_room()) return;
  meter.seconds += passed;

  UsageRow& total = totals_[slice.uid];
  for (std::size_t i = 0; i < slice.grants.size(); ++i) {
    const Grant& grant = slice.grants[i];
    protocol::Meter::Gpu& gpu = meter.gpus[i];
    const Bytes peak = std::min(running.occupancy[i].peak, running.believable(i));
    total.memory_peak = std::max(total.memory_peak, peak);
    raise_to(gpu.gpu_seconds + passed * part_of(grant.gpu, grant.memory), gpu.gpu_seconds,
             total.gpu_seconds);
    raise_to(std::min(gpu.gpu_seconds, meter.seconds * part_of(grant.gpu, peak)),
             gpu.used_gpu_seconds, total.used_gpu_seconds);

    std::optional<double> busy;
    if (is_paced(slice, i)) {
      busy = static_cast<double>(running.usage().gpus[i].busy_ns) / 1e9;
    } else if (const auto share =
                   sampled_seconds > 0 ? compute_used(running, i, node_.gpus) : std::nullopt) {
      busy = gpu.busy_seconds.value_or(0) + sampled_seconds * share->compute / kWholeGpu;
    }
    if (!busy) continue;
    gpu.busy_seconds = gpu.busy_seconds.value_or(0);
    total.busy_seconds = total.busy_seconds.value_or(0);
    raise_to(std::min(*busy, meter.seconds), *gpu.busy_seconds,
             *total.busy_seconds);  // The job writes its ledger.
  }
}

// Room that is kept is denied to others, so it counts as granted. Its row has the job's id negated.
void Accounts::read_kept_rooms() {
  std::map<SliceId, SliceStatus> before = std::exchange(kept_rooms_, {});
  for (const Vacancy& vacancy : node_.slices.vacancies()) {
    const double seconds =
        Seconds(std::min(node_.loop.now(), vacancy.until) - vacancy.since()).count();
    SliceStatus room = report_vacancy(vacancy, node_.gpus, names_, node_.loop);
    room.id = -vacancy.slice.id;
    room.ended = timestamp_now();
    room.started = *room.ended - seconds;
    const auto last = before.extract(vacancy.slice.id);
    for (std::size_t i = 0; i < room.gpus.size(); ++i) {
      GrantStatus& gpu = room.gpus[i];
      const double level = seconds * part_of(gpu.uuid, gpu.memory_limit);
      gpu.gpu_seconds = last ? last.mapped().gpus[i].gpu_seconds : level;
      raise_to(level, gpu.gpu_seconds, totals_[vacancy.slice.uid].gpu_seconds);
    }
    kept_rooms_.emplace(vacancy.slice.id, std::move(room));
  }
  for (auto& [id, room] : before) note(std::move(room));
}

// The first release kept no meters, so its jobs are taken to have had their last size all along.
void Accounts::import_history() {
  for (SliceStatus job : std::exchange(unimported_, nullptr)->slices()) {
    if (!job.ended) continue;
    if (!job.id) {
      job.id = std::llround(job.started * 1e6);
      for (GrantStatus& gpu : job.gpus) {
        const double seconds = std::max(0.0, *job.ended - job.started);
        gpu.gpu_seconds = seconds * part_of(gpu.uuid, gpu.memory_limit);
        gpu.used_gpu_seconds =
            std::min(gpu.gpu_seconds, seconds * part_of(gpu.uuid, gpu.memory_peak));
      }
    }
    note(std::move(job));
  }
}

void Accounts::close(const SliceStatus& ended) {
  UsageRow& total = totals_[ended.uid.value_or(0)];
  ++total.jobs;
  total.failed += ended.has_failed() ? 1 : 0;
  total.out_of_memory += ended.ran_out_of_memory() ? 1 : 0;
  note(ended);
  if (unstored_.size() >= kMostDelayed && problem_.empty()) work();
}

std::vector<UsageRow> Accounts::since_start() const {
  std::vector<UsageRow> rows;
  rows.reserve(totals_.size());
  for (const auto& [uid, total] : totals_) rows.emplace_back(total).user = names_.of(uid);
  return rows;
}

void Accounts::note_running() {
  for (const auto& [id, room] : kept_rooms_) note(room);
  for (const RunningSlice& running : node_.slices) {
    SliceStatus job = report_slice(running, node_.gpus, names_);
    job.ended = timestamp_now();
    note(std::move(job));
  }
}

void Accounts::note(SliceStatus job) {
  if (!node_.options.keeps_accounts) return;
  if (unstored_.size() >= kMostUnstored) {
    unstored_.erase(unstored_.begin());
    ++dropped_;
  }
  std::pair key(job.id.value_or(0), job.name);
  unstored_.insert_or_assign(std::move(key), std::move(job));
  work_within(kStoreDelay);
}

void Accounts::sum(protocol::AskUsage question, std::function<bool()> is_wanted, OnSummed done) {
  accounts::validate(question);
  note_running();
  questions_.push_back({std::move(question), std::move(is_wanted), std::move(done)});
  work();
}

bool Accounts::wind_down() {
  if (!std::exchange(is_winding_down_, true)) {
    note_running();
    for (RunningSlice& running : node_.slices) running.store_meter();
  }
  if (problem_.empty()) work();
  return !is_working_;
}

void Accounts::work_within(Milliseconds delay) {
  if (!timer_) timer_ = node_.loop.after(delay, [this] { work(); });
}

void Accounts::work() {
  timer_.reset();
  std::erase_if(questions_, [](const Question& question) { return !question.is_wanted(); });
  if (is_working_ || (unstored_.empty() && questions_.empty())) return;
  is_working_ = true;

  struct Step {
    std::vector<SliceStatus> jobs;
    std::optional<Question> question;
    Failure storing;
    UsageReport report;
  };
  const auto step = std::make_shared<Step>();
  for (auto& [key, job] : std::exchange(unstored_, {})) step->jobs.push_back(std::move(job));
  const Timestamp oldest = timestamp_now() - Seconds(config_.governing().history_retention).count();
  if (!questions_.empty()) {
    step->question = std::move(questions_.front());
    step->question->asked.since = std::max(step->question->asked.since, oldest);
    questions_.pop_front();
  }
  step->storing = Error(Code::kSystem, "no thread could be started");

  // The state directory is not this thread's to put back.
  const bool makes_directory = node_.options.lasting_directory != node_.options.state.path();
  node_.loop.in_background(
      [&step = *step, oldest, makes_directory, directory = node_.options.lasting_directory] {
        const std::string path = directory + StateDirectory::kAccountsFile;
        step.storing = failure_of([&] {
          if (makes_directory) make_directory(directory, 0700);
          accounts::store(path, step.jobs, oldest);
        });
        if (step.question) step.report = accounts::sum(path, step.question->asked);
      },
      [this, step](const Failure& failure) {
        is_working_ = false;
        finish_storing(step->storing, step->jobs);
        if (step->question) {
          std::vector<std::string>& notes = step->report.notes;
          if (!problem_.empty() && !unstored_.empty()) {
            notes.push_back(
                fmt::format("{} jobs are not counted yet: {}", unstored_.size(), problem_));
          }
          if (dropped_ > 0)
            notes.push_back(fmt::format("{} jobs could not be stored, and are lost", dropped_));
          std::exchange(step->question, std::nullopt)->done(failure, step->report);
        }
        if (!questions_.empty()) work();
        if (is_winding_down_) node_.wake();
      });
}

void Accounts::finish_storing(const Failure& failure, std::vector<SliceStatus>& jobs) {
  const std::string before = std::exchange(problem_, failure ? failure->cause() : "");
  if (problem_ != before) {
    log_line(failure ? "the accounts wait in memory: " + problem_
                     : "the accounts are stored again");
  }
  if (failure) {
    for (SliceStatus& job : jobs) {
      std::pair key(job.id.value_or(0), job.name);
      unstored_.try_emplace(std::move(key), std::move(job));  // What has come since is newer.
    }
  }
  if (!unstored_.empty()) work_within(failure ? kStoreRetryDelay : kStoreDelay);
}

}  // namespace gpuslice
