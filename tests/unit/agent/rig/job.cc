#include "rig/job.h"

#include "client/client.h"
#include "rig/machine.h"

namespace gpuslice::rig {
namespace {

constexpr Milliseconds kRetryPause = 200ms;

}  // namespace

Job::Job(Machine& machine, Demand demand, JobOptions options)
    : machine_(machine),
      request_{.key = "key of " + options.name,
               .name = options.name,
               .demand = std::move(demand),
               .wait = options.wait,
               .needs = std::move(options.needs),
               .keep = options.keep},
      uid_(options.uid),
      give_up_at_(machine.loop.in(options.wait.value_or(0ms))) {
  if (options.is_lease) {
    request_.lease = Lease{.uid = uid_};
  } else {
    leader_.emplace();
  }
  ask(0ms);
}

void Job::ask(Milliseconds delay) {
  Request request = request_;
  if (request.wait) request.wait = std::max(0ms, -machine_.loop.since(give_up_at_));
  const Peer peer = leader_ ? Peer{leader_->pid(), uid_} : Machine::kAdministrator;
  acquire_ = machine_.call(protocol::Acquire{std::move(request)}, peer, delay);
}

// As Client::acquire does.
void Job::take_answer() {
  was_queued_ = was_queued_ || acquire_->why_queued();
  if (const auto* granted = acquire_->answer_if<protocol::Granted>()) {
    state_ = State::kRunning;
    slice_ = granted->slice;
    for (const Grant& grant : slice_.grants)
      gpus_.push_back(machine_.gpus[grant.gpu].device().index.gpu);
    if (slice_.mode == Mode::kOverlap) mps_server_ = machine_.mps.server_on(gpu());
  } else if (const auto* failure = acquire_->answer_if<protocol::Failure>()) {
    log("* {} is told: {}", name(), failure->cause);
    if (was_queued_ && may_pass(failure->error()) && !machine_.loop.has_reached(give_up_at_)) {
      return ask(kRetryPause);
    }
    refusal_ = failure->cause;
    end();
    state_ = State::kRefused;
  }
}

void Job::keep_up() {
  if (is_asking()) take_answer();
  if (cuda_) cuda_->keep_up();
  if (was_told_to_stop_ && is_running() && leader_ && !leader_->is_alive()) end();
  if (!release_ || !release_->answer()) return;
  release_ = release_->answer_if<protocol::Done>() != nullptr
                 ? nullptr
                 : machine_.call(release_->call(), Machine::kAdministrator, kRetryPause);
}

// One that may be suspended learns whether it is only when it starts CUDA.
bool Job::has_room() const {
  return is_running() && (cuda_ ? cuda_->has_room() : !slice_.suspendable);
}

FakeCallerPtr Job::suspend() { return machine_.call(protocol::Suspend{name()}); }

FakeCallerPtr Job::resume(std::optional<Milliseconds> wait) {
  return machine_.call(protocol::Resume{name(), wait});
}

Bytes Job::allowance(std::size_t position) const {
  if (!has_room()) return 0;
  if (!cuda_) return slice_.grants[position].memory;
  if (cuda_->is_away()) return std::max(cuda_->limit(position), cuda_->charged(position));
  return std::max<Bytes>(0, cuda_->limit(position) - cuda_->charged(position));
}

bool Job::start_cuda(Milliseconds delay) {
  if (!cuda_ && is_running())
    cuda_ = CudaProcess::start(slice_, machine_.gpus, machine_.loop, delay);
  return cuda_ != nullptr;
}

bool Job::allocate(Bytes amount, Milliseconds delay) {
  if (!start_cuda(delay) || !cuda_->call()) return false;
  for (std::size_t position = 0; position < gpus_.size(); ++position) {
    cuda_->allocate(position, std::min(amount, allowance(position)), delay);
  }
  return true;
}

void Job::end_command_only() {
  if (state_ > State::kRunning) return;
  if (leader_ && !leader_->is_alive() && !was_told_to_stop_) {
    throw std::logic_error(name() + " was killed, though nobody had asked for that");
  }
  acquire_->hang_up(machine_.loop);
  leader_.reset();
  if (request_.lease) release_ = machine_.call(protocol::Release{request_.key});
  state_ = cuda_ ? State::kLingering : State::kEnded;
}

void Job::end(Milliseconds drain) {
  if (cuda_) cuda_->drain_time = drain;
  cuda_.reset();
  end_command_only();
  if (state_ == State::kLingering) state_ = State::kEnded;
}

FakeCallerPtr Job::stop() {
  was_told_to_stop_ = true;
  return machine_.call(protocol::Stop{name()});
}

}  // namespace gpuslice::rig
