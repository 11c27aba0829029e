#include "model/model.h"

#include "base/text.h"

namespace gpuslice::rig {
namespace {

constexpr Milliseconds kTimeToRestoreFiles = 2100ms;

void require(bool is_so, const std::string& otherwise) {
  if (!is_so) throw std::logic_error(otherwise);
}

bool tells_of_missing_gpu(const std::string& refusal) {
  return refusal.starts_with("there is no GPU") ||
         refusal.find("GPUs were requested") != std::string::npos;
}

}  // namespace

Model::Model(unsigned seed, Tally& tally)
    : dice(seed),
      machine({.gpus = dice.between(1, 3), .settings = any_settings()}),
      tally_(tally) {}

std::string Model::any_settings() {
  const auto [settings, limits] = dice.one_of<std::pair<const char*, const char*>>(
      {{"", ""},
       {"mode: overlap, ", ""},
       {"mode: overlap, mps: {idleTimeout: 0}, ", ""},
       {"mode: overlap, mps: {keepUp: true}, ", ""},
       {"", "slices: 3, "}});
  return fmt::format("{}limits: {{everyUser: {{{}highPriority: true}}}}", settings, limits);
}

Job* Model::any_job(const std::function<bool(const Job&)>& suits) {
  std::vector<Job*> suitable;
  for (Job& job : machine.jobs) {
    if (suits(job)) suitable.push_back(&job);
  }
  return suitable.empty() ? nullptr : dice.one_of(suitable);
}

void Model::undo_within(Milliseconds longest, Callback undo) {
  undoings_.emplace(machine.loop.in(dice.up_to(longest)), std::move(undo));
}

bool Model::can_write_files() const {
  return system_calls().is_well() && !machine.loop.lacks_watches;
}

void Model::note_removal() { files_owed_since_ = machine.loop.now(); }

bool Model::drain_or_undrain(const FakeGpu& gpu) {
  const GpuUuid& uuid = gpu.device().uuid;
  Draining& last = drains_[uuid];
  if (last.call && !last.call->answer()) return false;
  const auto reason = last.since ? std::nullopt : std::optional<std::string>("for the test");
  log("* GPU {} is to be {}", gpu.device().index, reason ? "drained" : "put back");
  last = {machine.call(protocol::SetDrained{uuid.text, reason})};
  return true;
}

void Model::check_drained_gpus() {
  for (auto& [gpu, drain] : drains_) {
    const bool is_drained = drain.call->answer_if<protocol::Done>() != nullptr &&
                            std::get<protocol::SetDrained>(drain.call->call()).reason;
    if (!is_drained) continue;
    if (!drain.since) drain.since = std::chrono::system_clock::now().time_since_epoch() / 1us;
    for (const Job& job : machine.jobs) {
      if (job.slice().id <= drain.since) continue;
      require(std::ranges::count(job.slice().grants, gpu, &Grant::gpu) == 0,
              job.name() + " was given a drained GPU");
    }
  }
}

void Model::undrain_all() {
  for (const auto& [gpu, drain] : std::exchange(drains_, {})) {
    machine.answer_to(drain.call);
    machine.answer_to(machine.call(protocol::SetDrained{gpu.text}));
  }
}

void Model::note_kept(const Job& ended) {
  if (!ended.slice().keep || ended.was_told_to_stop() || !can_write_files() || files_owed_since_)
    return;
  kept_.push_back({ended.slice(), ended.request().demand, machine.loop.in(*ended.slice().keep)});
}

bool Model::restart_one() {
  if (kept_.empty()) return false;
  const Kept kept = kept_.front();
  kept_.pop_front();
  log("* {} is started again", kept.slice.name);
  machine.submit(kept.demand,
                 {.name = kept.slice.name, .uid = kept.slice.uid, .keep = kept.slice.keep});
  return true;
}

// Every job could take all that it is allowed, and still leave what is kept.
void Model::check_kept_room() {
  std::erase_if(kept_, [&](const Kept& kept) { return machine.loop.has_reached(kept.until); });
  if (kept_.empty()) return;
  std::map<GpuUuid, Bytes> promised;
  for (const Kept& kept : kept_) {
    for (const Grant& grant : kept.slice.grants) promised[grant.gpu] += grant.memory;
  }
  for (const Job& job : machine.jobs) {
    for (std::size_t i = 0; job.has_room() && i < job.slice().grants.size(); ++i) {
      const Grant& grant = job.slice().grants[i];
      promised[grant.gpu] += job.cuda() ? job.cuda()->limit(i) : grant.memory;
    }
  }
  for (const auto& [gpu, memory] : promised) {
    require(memory <= FakeGpu::kCapacity, "room that was kept has been given away on " + gpu.text);
  }
}

bool Model::could_lose_files(Ending ending) const {
  return files_owed_since_ && (ending == Ending::kCrash || !can_write_files());
}

const Step& Model::choose_step() {
  int total = 0;
  for (const Step& step : all_steps()) total += step.weight;
  int roll = dice.between(1, total);
  return *std::ranges::find_if(all_steps(),
                               [&](const Step& one) { return (roll -= one.weight) <= 0; });
}

void Model::step() {
  const Step* step = &choose_step();
  while (!step->take(*this)) step = &choose_step();
  ++tally_[step->name];

  // Most steps come in the middle of a round, or soon after one.
  const bool could_write_files = can_write_files();
  machine.wait(dice.up_to(dice.one_in(20) ? 2s : dice.one_in(3) ? 100ms : 2ms));
  if (files_owed_since_ && !could_write_files) note_removal();
  if (files_owed_since_ && machine.loop.since(*files_owed_since_) > kTimeToRestoreFiles) {
    files_owed_since_.reset();
  }
  while (!undoings_.empty() && machine.loop.has_reached(undoings_.begin()->first)) {
    undoings_.extract(undoings_.begin()).mapped()();
  }
  check_drained_gpus();
  check_kept_room();
  forget_jobs_that_are_over();
}

void Model::forget_jobs_that_are_over() {
  for (const Job& job : machine.jobs) {
    if (job.cuda()) tally_["(suspended)"] += std::exchange(job.cuda()->trips, 0);
  }
  machine.jobs.remove_if([this](const Job& job) {
    if (job.is_over()) close_books_on(job);
    return job.is_over();
  });
}

void Model::close_books_on(const Job& job) {
  if (job.slice().id != 0) {
    ++tally_[fmt::format("(granted {}, {})", job.was_queued() ? "from the queue" : "at once",
                         name_of(job.slice().mode))];
  }
  if (job.refusal().empty()) return;
  ++tally_["(refused)"];
  // In a shortage a request is queued unjudged, and may yet be refused for a GPU that is missing.
  if (tells_of_missing_gpu(job.refusal())) return;
  require(!job.was_queued() || job.request().wait != kForever || job.was_told_to_stop(),
          fmt::format("{} was dropped from the queue: {}", job.name(), job.refusal()));
}

void Model::run_dry() {
  log("* all trouble ends, and so does each job as it starts");
  for (const auto& [when, undo] : std::exchange(undoings_, {})) undo();
  system_calls().heal();
  if (!machine.has_agent()) require(machine.start_agent(), "the agent does not start");
  undrain_all();
  // A suspended job must first get back. Nothing can reach one whose ledger has been removed.
  const auto is_asleep = [](const Job& job) {
    return job.is_running() && job.cuda() && !job.cuda()->is_running() &&
           !job.cuda()->has_lost_its_ledger();
  };
  std::map<const Job*, FakeCallerPtr> resumes;
  for (const Moment limit = machine.loop.in(10min); !machine.loop.has_reached(limit);) {
    for (Job& job : machine.jobs) {
      if (!is_asleep(job)) {
        if (!job.is_asking()) job.end();
      } else if (FakeCallerPtr& resume = resumes[&job]; !resume || resume->answer()) {
        resume = job.resume(kForever);
      }
    }
    if (!machine.has_unanswered_calls()) break;
    machine.wait(250ms);
  }
  for (const QueuedStatus& queued : machine.status().queue) {
    log("* {} still waits for {}: {}", queued.name, queued.wants, queued.reason);
  }
  forget_jobs_that_are_over();
  for (const Job& job : machine.jobs) require(false, job.name() + " has had no answer");
  require(!machine.has_unanswered_calls(), "a call has had no answer");
}

void Model::check_nothing_is_left() {
  machine.configure("mps: {idleTimeout: 0}");
  machine.wait(1min);
  const Status status = machine.status();
  for (const SliceStatus& slice : status.slices) require(false, slice.name + " was never freed");
  require(status.queued == 0, "the queue is not empty");
  require(machine.mps.count() == 0, "an MPS daemon has been leaked");
  for (const GpuStatus& gpu : status.gpus) {
    require(gpu.memory_free == FakeGpu::kCapacity, fmt::format("GPU {} is not free", gpu.index));
  }
  const StateDirectory& state = machine.state;
  for (const auto& path : {state.slice_records(), state.slices(false), state.daemon_records()}) {
    const std::vector<std::string> left = list_directory(path);
    require(left.empty(), fmt::format("{} still has {}", path, join(left, ", ")));
  }
  require(machine.why_not_ready().empty(), "the agent is not ready");
}

}  // namespace gpuslice::rig
