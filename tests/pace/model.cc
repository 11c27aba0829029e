#include "model.h"

#include <cstring>
#include <numeric>
#include <utility>

namespace gpuslice::quota::pace::model {
namespace {

constexpr Nanos kPacerCost = 200;
constexpr Nanos kOverlappedCollective = 100 * kMicrosecond;
constexpr std::size_t kDriverQueue = 1024;

Stamp& stamp_of(Event event) { return *reinterpret_cast<Stamp*>(event); }

}  // namespace

Nanos Job::received(std::optional<int> gpu) const {
  Nanos sum = 0;
  for (const Process* process : processes) {
    if (!gpu || process->program_.gpu == gpu) sum += process->context().received;
  }
  return sum;
}

int Job::finished() const {
  int sum = 0;
  for (const Process* process : processes) sum += process->context().finished;
  return sum;
}

std::vector<Nanos> Job::steps() const {
  std::vector<Nanos> sorted = processes[0]->steps_;
  std::ranges::sort(sorted);
  return sorted;
}

double Job::mean_step() const {
  const std::vector<Nanos> all = steps();
  return std::accumulate(all.begin(), all.end(), 0.0) / static_cast<double>(all.size());
}

Process::Process(Machine& machine, Job& job, Program program)
    : machine_(machine),
      job_(job),
      program_(std::move(program)),
      context_(machine.gpus_[program_.gpu].add_context(program_.streams + 1)),
      page_(*job.pages[program_.gpu]),
      governor_(*this, *this, Books(job.records[program_.gpu], job.records[0]), machine.random_()),
      launch_at_(machine.after_sleep(machine.now_)),
      announce_at_(job.has_library ? launch_at_ : kNever) {
  if (program_.collective) {
    member_ = static_cast<int>(program_.collective->started.size());
    program_.collective->started.push_back(0);
  }
}

void Process::kill() {
  stop();
  for (auto& stream : context_.streams) stream.clear();
}

Nanos Process::next_action() const {
  if (stopped_) return kNever;
  const bool blocked =
      synchronising_ ? context_.is_busy()
                     : launches_ == program_.count || context_.streams[0].size() >= kDriverQueue;
  return std::max(free_at_, std::min({blocked ? kNever : launch_at_, tick_at_, announce_at_}));
}

void Process::act() {
  governor_.set_share(job_.share);
  if (std::min(tick_at_, announce_at_) <= now()) {
    watch();
  } else if (synchronising_) {
    end_step();
  } else {
    launch();
  }
  free_at_ = now() + std::exchange(spent_, 0);
}

// The library's own thread.
void Process::watch() {
  if (announce_at_ <= now()) {
    engaged_ = governor_.announce();
    announce_at_ = now() + TurnPage::kAnnounceEvery;
    const Usage usage = sample_usage();
    if (governor_.suspects_unpaced(now())) governor_.observe(usage, now());
  } else {
    governor_.tick();
    tick_at_ = machine_.after_sleep(governor_.next_tick());
  }
}

// What NVML would say of the time since the last call.
Usage Process::sample_usage() {
  Usage usage{};
  for (const Process& other : machine_.processes_) {
    const Nanos time = other.context_.received - sampled_[&other];
    sampled_[&other] += time;
    if (time == 0 || other.program_.gpu != program_.gpu) continue;
    const bool own = &other.job_ == &job_;
    (own ? usage.own : usage.unpaced) += static_cast<double>(time) / TurnPage::kAnnounceEvery;
    if (!own) ++usage.unpaced_count;
  }
  return usage;
}

void Process::launch() {
  if (step_began_ == 0) step_began_ = now();
  const int number = launches_ + 1;
  const bool meets = program_.collective != nullptr && number % program_.collective_every == 0;
  const bool overlaps = meets && program_.overlaps;
  const bool is_blocked = launches_ < program_.blocked_launches;
  const std::size_t which = launches_ % program_.kernels.size();
  int stream = overlaps ? program_.streams : launches_ % program_.streams;
  if (is_blocked) stream = program_.streams + 1 + launches_ / 2;
  Request request{
      .stream = {reinterpret_cast<ContextHandle>(this), static_cast<std::uintptr_t>(stream)},
      .kernel = mix(meets ? 2000 : 4000, program_.one_name ? 0 : which)};

  const bool opens_timing = program_.is_timed && !is_timing_;
  if (opens_timing) request.kernel = 0;
  const std::optional<Permit> permit = ask(request);
  if (!permit) return;
  if (opens_timing) {
    is_timing_ = true;
    step_began_ = now();
    return;
  }

  Operation kernel{.left = overlaps ? kOverlappedCollective : program_.kernels[which],
                   .collective = meets ? program_.collective : nullptr,
                   .member = member_,
                   .round = number / program_.collective_every};
  if (overlaps) {
    const Stamp ready = std::make_shared<std::optional<Nanos>>();
    context_.streams[0].push_back({.event = ready, .left = 1});
    context_.streams[stream].push_back(
        {.awaited = ready, .event = std::make_shared<std::optional<Nanos>>(), .left = 1});
  }
  enqueue(*permit, is_blocked ? -1 : stream, std::move(kernel));
  launches_ = number;
  synchronising_ = program_.sync_every != 0 && launches_ % program_.sync_every == 0;
  if (synchronising_ && std::exchange(is_timing_, false)) governor_.begins_timing();
  launch_at_ = now() + spent_ + (synchronising_ ? 0 : program_.host);
}

// What GpuPacer::admit does, but for sleeping.
std::optional<Permit> Process::ask(const Request& request) {
  if (!held_ && !engaged_) return Permit{};
  spent_ += kPacerCost;
  std::optional<Permit> permit = held_ ? std::nullopt : governor_.admit(request);
  if (permit) return permit;
  Nanos retry_at = 0;
  permit = governor_.retry(request, retry_at);
  held_ = !permit;
  if (held_) {
    launch_at_ = machine_.after_sleep(retry_at);
  } else {
    tick_at_ = std::min(tick_at_, machine_.after_sleep(governor_.next_tick()));
  }
  return permit;
}

// A negative stream is one that never moves.
void Process::enqueue(const Permit& permit, int stream, Operation kernel) {
  const Costs& costs = machine_.costs_;
  const auto call = [&](Nanos cost, Operation operation) {
    spent_ += cost;
    operation.ready_at = now() + spent_ + costs.latency;
    (stream < 0 ? context_.blocked : context_.streams[stream]).push_back(std::move(operation));
    return now() + spent_;
  };
  const auto record = [&](Event event) {
    ++events_recorded_;
    stamp_of(event) = std::make_shared<std::optional<Nanos>>();
    return call(costs.record, {.event = stamp_of(event), .left = costs.event});
  };
  Sample* sample = permit.sample;
  if (sample != nullptr) sample->started_call = record(sample->start);
  const Nanos launched_at = call(costs.launch, std::move(kernel));
  if (sample == nullptr) return;
  sample->launched_at = launched_at;
  sample->closed_at = record(sample->end);
  governor_.launched(*sample, program_.events_record ? Outcome::kMeasured : Outcome::kUnmeasured);
}

void Process::end_step() {
  synchronising_ = false;
  steps_.push_back(now() - step_began_);
  step_began_ = now() + program_.pause;
  if (program_.period != 0) {
    const Nanos gap = std::uniform_int_distribution(program_.period * 6 / 10,
                                                    program_.period * 14 / 10)(machine_.random_);
    step_due_ = (step_due_ != 0 ? step_due_ : now()) + gap;
    step_began_ = std::max(step_began_, step_due_);
  }
  const bool is_late = launches_ / program_.sync_every % 2 == member_;
  launch_at_ = step_began_ + program_.host + (is_late ? program_.late : 0);
}

Nanos Process::now() { return machine_.now_; }

Event Process::create(ContextHandle) { return reinterpret_cast<Event>(&events_.emplace_back()); }

bool Process::is_pending(Event event) {
  spent_ += machine_.costs_.query;
  return !stamp_of(event)->has_value();
}

std::optional<Nanos> Process::elapsed(Event from, Event to) {
  spent_ += machine_.costs_.query;
  const std::optional<Nanos> begin = *stamp_of(from);
  const std::optional<Nanos> end = *stamp_of(to);
  if (!begin || !end || !program_.events_have_times) return std::nullopt;
  return *end - *begin + (*end - *begin) / 10'000;
}

void Process::read(std::span<std::byte> bytes) {
  ++page_accesses_;
  spent_ += machine_.costs_.system_call;
  page_.resize(ledger::kTurnPageSize);
  std::memcpy(bytes.data(), page_.data(), bytes.size());
}

void Process::write(std::size_t offset, std::span<const std::byte> bytes) {
  ++page_accesses_;
  spent_ += machine_.costs_.system_call;
  page_.resize(ledger::kTurnPageSize);
  std::memcpy(&page_[offset], bytes.data(), bytes.size());
}

void Process::wake(std::uint32_t job) {
  for (Process& other : machine_.processes_) {
    if (&other.page_ != &page_ || other.governor_.page().job() != job) continue;
    if (other.held_) other.launch_at_ = std::min(other.launch_at_, machine_.after_sleep(now()));
    if (other.tick_at_ != kNever)
      other.tick_at_ = std::min(other.tick_at_, machine_.after_sleep(now()));
  }
}

Job& Machine::add_job(Share share) {
  Job& job = jobs_.emplace_back();
  job.share = share;
  for (int gpu = 0; gpu < kGpus; ++gpu) job.pages[gpu] = &pages_[gpu];
  return job;
}

Job& Machine::add_job(Share share, const Program& program, int processes) {
  Job& job = add_job(share);
  for (int i = 0; i < processes; ++i) start(job, program);
  return job;
}

Process& Machine::start(Job& job, const Program& program) {
  return *job.processes.emplace_back(&processes_.emplace_back(*this, job, program));
}

Nanos Machine::after_sleep(Nanos until) {
  if (until == kNever) return kNever;
  const Nanos latest = (random_() % 100 == 0 ? 1000 : 100) * kMicrosecond;
  return std::max(until, now_) + std::uniform_int_distribution(30 * kMicrosecond, latest)(random_);
}

void Machine::run_for(Nanos time) {
  const Nanos end = now_ + time;
  while (now_ < end) {
    Nanos step = end - now_;
    for (Gpu& gpu : gpus_) step = std::min(step, gpu.settle(now_));
    for (Process& process : processes_) {
      const Nanos at = process.next_action();
      step = std::clamp<Nanos>(at - now_, 0, step);
      if (at <= now_) {
        process.act();
        break;
      }
    }
    now_ += step;
    for (Gpu& gpu : gpus_) gpu.run_for(step, now_);
  }
}

std::vector<double> Machine::measure(Nanos time, std::optional<int> gpu) {
  std::vector<double> shares;
  shares.reserve(jobs_.size());
  for (const Job& job : jobs_) shares.push_back(static_cast<double>(job.received(gpu)));
  for (Process& process : processes_) process.steps_.clear();
  run_for(time);
  for (std::size_t i = 0; i < shares.size(); ++i) {
    shares[i] =
        100 * (static_cast<double>(jobs_[i].received(gpu)) - shares[i]) / static_cast<double>(time);
  }
  return shares;
}

}  // namespace gpuslice::quota::pace::model
