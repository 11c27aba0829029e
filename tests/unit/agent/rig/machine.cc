#include "rig/machine.h"

#include "agent/agent.h"
#include "agent/enforce/mps/pool.h"
#include "agent/enforce/quota.h"
#include "base/text.h"
#include "rig/promises.h"

namespace gpuslice::rig {
namespace {

template <typename Answer>
Answer expect(const protocol::Reply& reply) {
  if (const auto* failure = std::get_if<protocol::Failure>(&reply)) throw failure->error();
  return std::get<Answer>(reply);
}

}  // namespace

Machine::Machine(const MachineOptions& options)
    : gpus(options.gpus, loop), keeps_accounts_(options.keeps_accounts) {
  system_calls().heal();
  configure(options.settings);
  start_agent();
  wait(10s);
}

Machine::~Machine() { discard_agent(); }

bool Machine::run_one_callback(Moment limit) {
  const Callback callback = loop.next(limit);
  if (!callback) return false;
  system_calls().expose([&] { log_failure(failure_of(callback)); });
  if (loop.is_stopped() || system_calls().has_died()) discard_agent();
  for (Job& job : jobs) job.keep_up();
  check_promises(*this);
  return true;
}

void Machine::wait(Milliseconds length) {
  for (const Moment limit = loop.in(length); run_one_callback(limit);) {
  }
}

bool Machine::wait_until(const std::function<bool()>& condition, Milliseconds limit) {
  for (const Moment end = loop.in(limit); !condition();) {
    if (!run_one_callback(end)) return condition();
  }
  return true;
}

void Machine::await(const std::function<bool()>& condition, const std::string& what) {
  if (!wait_until(condition)) throw std::logic_error("waited in vain for " + what);
}

void Machine::configure(const std::string& settings) {
  replace_file(config_file(), fmt::format("gpuslice: {{{}}}\n", settings));
}

bool Machine::start_agent() {
  const AgentOptions options{.state = state,
                             .config_file = config_file(),
                             .for_all_users = true,
                             .descriptors = 1024,
                             .measure_host =
                                 [this](const auto&) {
                                   return HostRoom{host_memory, "the host"};
                                 },
                             .keeps_accounts = keeps_accounts_};
  const auto make_enforcers = [this](const Node& node) {
    agents_slices_ = &node.slices;
    Enforcers::List all;
    all.push_back(std::make_unique<QuotaEnforcer>(node));
    all.push_back(std::make_unique<MpsPool>(node, mps.steps()));
    return all;
  };
  state.claim();
  system_calls().expose([&] {
    log_failure(failure_of([&] {
      agent_ = std::make_unique<Agent>(options, try_to_lock(state), loop, gpus, make_enforcers);
    }));
  });
  if (!agent_ || system_calls().has_died()) {
    discard_agent();
    return false;
  }
  is_listening_ = true;
  if (!has_unanswered_calls()) return true;
  for (std::size_t i = 0; i < calls_.size(); ++i) deliver(calls_[i], 10ms * (calls_.size() - i));
  return true;
}

void Machine::end_agent(Ending ending) {
  if (!agent_) return;
  if (ending == Ending::kCrash) return discard_agent();
  is_listening_ = false;
  loop.post([this] { agent_->shut_down(Agent::Exit::kToRestart); });
  await([this] { return !agent_; }, "the agent's exit");
}

void Machine::restart_agent(Ending ending) {
  end_agent(ending);
  if (!start_agent()) throw std::logic_error("the agent did not start");
}

void Machine::discard_agent() {
  log("* the agent is gone");
  is_listening_ = false;
  for (const Call& call : calls_) call.caller->forget_agent();
  gpus.forget_agent();
  agent_.reset();
  loop.clear();
  if (system_calls().has_died()) system_calls().heal();
}

bool Machine::agent_knows(SliceId slice) const { return agents_slices_->find(slice) != nullptr; }

FakeCallerPtr Machine::call(protocol::Call call, Peer peer, Milliseconds delay) {
  std::erase_if(calls_, [](const Call& old) { return !old.caller->is_connected(); });
  calls_.push_back({std::make_shared<FakeCaller>(std::move(call), peer), loop.now()});
  if (is_listening_) deliver(calls_.back(), delay);
  return calls_.back().caller;
}

void Machine::deliver(const Call& call, Milliseconds delay) {
  loop.post_in(delay, [this, call] {
    if (!is_listening_ || !call.caller->is_connected()) return;
    protocol::Call message = call.caller->call();
    if (auto* acquire = std::get_if<protocol::Acquire>(&message);
        acquire && acquire->request.wait) {
      acquire->request.wait = std::max(0ms, *acquire->request.wait - loop.since(call.made_at));
    }
    agent_->dispatch(call.caller, message);
  });
}

bool Machine::has_unanswered_calls() {
  std::erase_if(calls_, [](const Call& call) { return !call.caller->is_connected(); });
  return !calls_.empty();
}

Job& Machine::submit(Demand demand, JobOptions options) {
  ++jobs_made_;
  if (options.name.empty()) options.name = fmt::format("job{}", jobs_made_);
  return jobs.emplace_back(*this, std::move(demand), std::move(options));
}

Job& Machine::enqueue(Demand demand, JobOptions options) {
  options.wait = options.wait.value_or(kForever);
  Job& job = submit(std::move(demand), std::move(options));
  await([&] { return job.was_queued() || !job.is_asking(); }, "an answer to " + job.name());
  if (!job.is_asking()) throw std::logic_error(job.name() + " was not queued");
  return job;
}

Job& Machine::run(Demand demand, JobOptions options) {
  Job& job = submit(std::move(demand), std::move(options));
  await([&] { return !job.is_asking(); }, "an answer to " + job.name());
  if (!job.is_running()) throw std::logic_error(job.name() + " was refused: " + job.refusal());
  return job;
}

std::string Machine::refusal_of(Demand demand, JobOptions options) {
  Job& job = submit(std::move(demand), std::move(options));
  await([&] { return !job.is_asking(); }, "an answer to " + job.name());
  job.end();
  return job.refusal();
}

protocol::Reply Machine::answer_to(const FakeCallerPtr& caller) {
  await([&] { return caller->answer().has_value(); }, "an answer");
  return caller->answer().value_or(protocol::Done{});
}

Status Machine::status() { return expect<Status>(answer_to(call(protocol::Query{}))); }

SliceStatus Machine::status_of(const Job& job) {
  const protocol::Query query{.ended_too = true, .name = job.name()};
  return expect<Status>(answer_to(call(query))).slices.at(0);
}

std::string Machine::why_not_ready() {
  const protocol::Reply reply = answer_to(call(protocol::AskConfiguration{}));
  return join(expect<protocol::Configuration>(reply).pending, "; ");
}

}  // namespace gpuslice::rig
