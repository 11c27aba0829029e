#include "model.h"

#include <cstring>

namespace gpuslice::quota::pace::model {
namespace {

constexpr Nanos kLaunchCost = 5 * kMicrosecond;
constexpr std::size_t kDriverQueue = 1024;

Stamp& stamp_of(Event event) { return *reinterpret_cast<Stamp*>(event); }

}  // namespace

Nanos Job::received() const {
  Nanos sum = 0;
  for (const Process* process : processes) sum += process->context().received;
  return sum;
}

int Job::finished() const {
  int sum = 0;
  for (const Process* process : processes) sum += process->context().finished;
  return sum;
}

Process::Process(Machine& machine, Job& job, Program program)
    : machine_(machine),
      job_(job),
      program_(std::move(program)),
      context_(machine.gpus_[program_.gpu].add_context(program_.streams)),
      page_(*job.pages[program_.gpu]),
      governor_(*this, *this,
                {job.accounts[program_.gpu], job.accounts[0].stalls, job.busy_ns[program_.gpu]},
                machine.random_()),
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
  return std::min({blocked ? kNever : launch_at_, tick_at_, announce_at_});
}

void Process::act() {
  governor_.set_share(job_.share);
  if (std::min(tick_at_, announce_at_) <= now()) {
    watch();
  } else if (synchronising_) {
    synchronising_ = false;
    launch_at_ = now() + kLaunchCost + program_.pause;
  } else {
    launch();
  }
}

// The library's own thread.
void Process::watch() {
  if (announce_at_ <= now()) {
    engaged_ = governor_.announce();
    announce_at_ = now() + TurnPage::kAnnounceEvery;
    const Usage usage = sample_usage();
    if (governor_.suspects_strangers()) governor_.observe(usage);
  } else {
    tick_at_ = held_ ? kNever : machine_.after_sleep(governor_.tick());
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
    if (!own) ++usage.stranger_count;
  }
  return usage;
}

void Process::launch() {
  const std::size_t which = launches_ % program_.kernels.size();
  const bool is_blocked = launches_ < program_.blocked_launches;
  const int stream = is_blocked ? program_.streams + launches_ / 2 : launches_ % program_.streams;
  const Request request{
      .lane = {reinterpret_cast<ContextHandle>(this), static_cast<std::uintptr_t>(stream)},
      .kernel = mix(1, program_.one_name ? 0 : which)};
  std::optional<Permit> permit = Permit{};
  if (!held_ && engaged_) {
    permit = governor_.admit(request);
    held_ = !permit;
    if (held_) governor_.hold();
  }
  if (held_) {
    Nanos retry_at = 0;
    permit = governor_.retry(request, retry_at);
    if (!permit) {
      launch_at_ = machine_.after_sleep(retry_at);
      return;
    }
    held_ = false;
    tick_at_ = std::min(tick_at_, machine_.after_sleep(now()));
  }
  enqueue(*permit, program_.kernels[which]);
  launch_at_ = now() + kLaunchCost;
  synchronising_ = program_.sync_every != 0 && launches_ % program_.sync_every == 0;
}

void Process::enqueue(const Permit& permit, Nanos kernel) {
  const bool is_blocked = launches_ < program_.blocked_launches;
  auto& stream = is_blocked ? context_.blocked : context_.streams[launches_ % program_.streams];
  ++launches_;
  const auto record = [&](Event event) {
    stream.push_back({.event = stamp_of(event) = std::make_shared<std::optional<Nanos>>()});
    ++events_recorded_;
  };
  if (permit.measured) record(permit.measured->start);
  stream.push_back(
      {.left = kernel,
       .collective = launches_ % program_.collective_every == 0 ? program_.collective : nullptr,
       .member = member_,
       .round = launches_ / program_.collective_every});
  if (permit.measured) {
    record(permit.measured->end);
    governor_.launched(*permit.measured,
                       program_.events_record ? Outcome::kMeasured : Outcome::kUnmeasured);
  }
}

Nanos Process::now() { return machine_.now_; }

Event Process::create(ContextHandle) { return reinterpret_cast<Event>(&events_.emplace_back()); }

bool Process::is_pending(Event event) { return !stamp_of(event)->has_value(); }

std::optional<Nanos> Process::elapsed(Event from, Event to) {
  const std::optional<Nanos> begin = *stamp_of(from);
  const std::optional<Nanos> end = *stamp_of(to);
  if (!begin || !end || !program_.events_have_times) return std::nullopt;
  return *end - *begin + (*end - *begin) / 10'000;
}

void Process::read(std::span<std::byte> bytes) {
  ++page_accesses_;
  page_.resize(ledger::kTurnPageSize);
  std::memcpy(bytes.data(), page_.data(), bytes.size());
}

void Process::write(std::size_t offset, std::span<const std::byte> bytes) {
  ++page_accesses_;
  page_.resize(ledger::kTurnPageSize);
  std::memcpy(&page_[offset], bytes.data(), bytes.size());
}

void Process::wake(std::uint32_t job) {
  for (Process& other : machine_.processes_) {
    if (&other.page_ != &page_ || other.governor_.job() != job) continue;
    Nanos& at = other.held_ ? other.launch_at_ : other.tick_at_;
    if (at != kNever) at = std::min(at, machine_.after_sleep(now()));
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
    for (Gpu& gpu : gpus_) gpu.run_for(step);
    now_ += step;
  }
}

std::vector<double> Machine::measure(Nanos time) {
  std::vector<double> shares;
  shares.reserve(jobs_.size());
  for (const Job& job : jobs_) shares.push_back(static_cast<double>(job.received()));
  run_for(time);
  for (std::size_t i = 0; i < shares.size(); ++i) {
    shares[i] =
        100 * (static_cast<double>(jobs_[i].received()) - shares[i]) / static_cast<double>(time);
  }
  return shares;
}

}  // namespace gpuslice::quota::pace::model
