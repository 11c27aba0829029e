// Taking requests in, and answering them. Which are granted is decided in admission_pass.cc.
#include "agent/admit/admission.h"

#include <linux/nsfs.h>
#include <sys/ioctl.h>

#include "agent/serve/report.h"
#include "agent/state_files.h"
#include "base/files.h"
#include "base/text.h"

namespace gpuslice {
namespace {

std::string name_after(const std::string& command) {
  const std::vector<std::string> parts = words(command, " '");
  return parts.empty() ? "job" : printable(base_name(parts.front()).substr(0, 24));
}

// The user who made the process's user namespace, and so has every right over it.
std::optional<uid_t> maker_of_namespace(const Process& process) {
  const Fd space(open(fmt::format("/proc/{}/ns/user", process.pid).c_str(), O_RDONLY | O_CLOEXEC));
  uid_t uid = 0;
  if (!space || ioctl(space.get(), NS_GET_OWNER_UID, &uid) != 0) return std::nullopt;
  return uid;
}

// A rootless container's first process may have one of its user's subordinate IDs.
Process require_own_container(const Process& leader, const Peer& peer) {
  if (!leader.alive()) {
    throw Error(Code::kInvalid, "the agent cannot see the container's first process",
                "run gpusliced in the PID namespace of the container's engine");
  }
  if (peer.uid == 0 || leader.uid() == peer.uid || maker_of_namespace(leader) == peer.uid) {
    return leader;
  }
  throw Error(Code::kDenied, "only root may hold a slice for another user's container");
}

}  // namespace

Admission::Admission(const Node& node, Enforcer& enforcer, const Configurator& config,
                     const Limits& limits, UserNames& names, Suspender& suspender)
    : options_(node.options),
      loop_(node.loop),
      gpus_(node.gpus),
      slices_(node.slices),
      wake_(node.wake),
      enforcer_(enforcer),
      config_(config),
      limits_(limits),
      user_names_(names),
      suspender_(suspender),
      places_(options_.state.queue(), loop_) {}

std::size_t Admission::pending_for(uid_t uid) const {
  const auto found = pending_by_caller_.find(uid);
  return found != pending_by_caller_.end() ? found->second : 0;
}

void Admission::check_capacity(uid_t uid) const {
  // A slice takes three descriptors and a request one. Some are kept for users who have little
  // queued, and the very last so that `ls` and `stop` work.
  const bool is_modest = pending_for(uid) < 4;
  const std::size_t capacity =
      std::min(kMostQueued + 3 * slices_.size(), options_.descriptors - options_.descriptors / 8);
  const std::size_t headroom = is_modest ? 0 : capacity / 8;
  if (pending_for(uid) >= kMostQueuedForOneUser ||
      3 * slices_.size() + pending_.size() + headroom >= capacity) {
    throw Error(Code::kUnavailable,
                fmt::format("the queue is full, with {} requests of which {} are yours",
                            pending_.size(), pending_for(uid)),
                "try again later, or use 'gpuslice batch', which queues a few at a time");
  }
}

void Admission::submit(const CallerPtr& caller, Request request, bool is_standing) {
  validate(request);
  protocol::require_features(request.needs, protocol::kFeatures);
  const Peer& peer = caller->peer();
  // Users must not fail a scheduler.
  if (peer.uid != 0 || !request.is_a_schedulers()) check_capacity(peer.uid);
  Credentials owner{peer.uid, peer.gid};
  std::optional<Process> leader = request.lease ? request.lease->anchor : Process::find(peer.pid);
  if (request.lease) {
    const bool is_entitled =
        request.lease->uid == peer.uid && (peer.uid == geteuid() || is_standing);
    if (peer.uid != 0 && !is_entitled) {
      throw Error(Code::kDenied, "only root may hold a slice on behalf of a job");
    }
    owner = {request.lease->uid, request.lease->gid};
  } else if (!leader) {
    throw Error(Code::kInvalid,
                "the agent cannot see this process, so it could not tell when the job ends",
                "run gpusliced in this PID namespace, or in one above it");
  }
  if (const auto& container = request.container) {
    if (container->leader) leader = require_own_container(*container->leader, peer);
    if (peer.uid == 0) owner = {container->uid.value_or(0), container->gid.value_or(peer.gid)};
  }
  user_names_.look_up(owner.uid);
  user_names_.note_group(owner.uid, owner.gid);
  const std::optional<Places::Place> place = places_.reclaim(owner.uid, request.key);
  const Ticket ticket = place ? place->ticket : next_ticket_++;
  const Moment give_up_at = loop_.in(request.wait.value_or(0ms));
  const Slice wanted{.leader = leader,
                     .lease = request.lease,
                     .whole = request.demand.is_whole_gpu(),
                     .is_a_containers = request.container.has_value()};
  pending_.emplace(ticket, Pending{.caller = caller,
                                   .request = std::move(request),
                                   .owner = owner,
                                   .leader = leader,
                                   .since = place ? place->since : timestamp_now(),
                                   .give_up_at = give_up_at,
                                   .has_returned = place.has_value()});
  ++pending_by_caller_[peer.uid];
  caller->on_hang_up([this, ticket] {
    finish(ticket, protocol::Done{});
    wake_();
  });
  if (place) return arrive(ticket);  // The last agent has vetted it.
  enforcer_.vet(wanted, peer.pid, [this, ticket](const Failure& failure) {
    if (failure) return finish(ticket, protocol::Failure::from(*failure));
    if (pending_.contains(ticket) && !join_blocked(ticket)) arrive(ticket);
  });
}

void Admission::arrive(Ticket ticket) {
  arrivals_.push_back(ticket);
  wake_();
}

// Behind a blocked request of its own kind, a newcomer can only wait. That needs no survey, so
// filling the queue costs no more on a busy machine than on an empty one.
bool Admission::join_blocked(Ticket ticket) {
  const Pending& pending = pending_.at(ticket);
  const Request& request = pending.request;
  const auto oldest = queue_.oldest_like(pending.owner.uid, request.demand);
  if (!oldest || !arrivals_.empty() || !due_.empty()) return false;
  if (request.is_a_schedulers() || loop_.has_reached(pending.give_up_at)) return false;
  const Pending& ahead = pending_.at(*oldest);
  if (!ahead.told || ahead.is_preparing() || vacancy_for(pending) != nullptr ||
      is_taken(printable(request.name), pending.owner.uid))
    return false;
  if (guarded(ticket, [&] { return enrol(ticket); })) keep_waiting(ticket, ahead.reason);
  return true;
}

bool Admission::is_taken(const std::string& name, std::optional<uid_t> uid) const {
  const auto next = names_.lower_bound({name, uid.value_or(0)});
  if (next != names_.end() && next->first == std::pair(name, uid.value_or(next->first.second))) {
    return true;
  }
  return std::ranges::any_of(slices_.all_named(name), [&](const RunningSlice* running) {
    return !uid || running->slice().uid == uid || running->slice().is_a_schedulers();
  });
}

const Vacancy* Admission::vacancy_for(const Pending& pending) const {
  if (pending.request.is_a_schedulers() || pending.returning) return nullptr;
  return slices_.vacancies().find(pending.owner.uid, printable(pending.request.name));
}

void Admission::withdraw_lease(const std::string& key) {
  std::vector<Ticket> withdrawn;
  for (const auto& [ticket, pending] : pending_) {
    if (pending.request.lease && pending.request.key == key) withdrawn.push_back(ticket);
  }
  for (const Ticket ticket : withdrawn) {
    finish(ticket,
           protocol::Failure{Code::kNotFound, "the lease was released before it was granted"});
  }
}

bool Admission::withdraw(uid_t uid, const std::optional<std::string>& name) {
  std::vector<Ticket> withdrawn;
  for (const auto& [ticket, pending] : pending_) {
    const bool is_meant = name ? pending.request.name == name : !pending.request.is_a_schedulers();
    if (pending.enrolled && !pending.returning && pending.owner.uid == uid && is_meant)
      withdrawn.push_back(ticket);
  }
  for (const Ticket ticket : withdrawn) {
    finish(ticket, protocol::Failure{Code::kUnavailable, protocol::kTakenOutOfQueue});
  }
  return !withdrawn.empty();
}

std::set<uid_t> Admission::users_asking_for(const std::string& name) const {
  std::set<uid_t> users;
  for (const auto& [ticket, pending] : pending_) {
    if (pending.enrolled && pending.request.name == name) users.insert(pending.owner.uid);
  }
  return users;
}

void Admission::begin_round() {
  std::ranges::copy(std::exchange(arrivals_, {}), std::back_inserter(due_));
}

// An enforcer can take a moment to let go of a finished slice. A job that follows it at once must
// not be refused for its name or its room.
bool Admission::awaits_leavers(Pending& pending) {
  if (!pending.leaving) pending.leaving = slices_.leaving();
  const auto is_there = [this](SliceId id) { return slices_.find(id) != nullptr; };
  return !is_resuming_ && std::ranges::any_of(*pending.leaving, is_there);
}

void Admission::enrol_arrivals() {
  for (const Ticket ticket : std::exchange(due_, {})) {
    if (!pending_.contains(ticket)) continue;
    if (awaits_leavers(pending_.at(ticket))) {
      due_.push_back(ticket);
    } else if (guarded(ticket, [&] { return enrol(ticket); })) {
      newcomers_.push_back(ticket);
    }
  }
}

void Admission::refuse_all(const Error& error) {
  enrol_arrivals();
  for (const Ticket ticket : std::set(unqueued_)) finish(ticket, protocol::Failure::from(error));
  std::erase_if(newcomers_, [&](Ticket ticket) { return !pending_.contains(ticket); });
  for (const Ticket ticket : newcomers_) keep_waiting(ticket, error.cause());
}

// "python" for python-4711, "trials" for a batch's trials-4711.3, and "slurm" for slurm-12.
std::optional<std::string> Admission::family_of(const Request& request) {
  const std::string& name = request.name;
  const std::string program = name_after(request.command);
  const bool is_numbered = request.demand.in_a_sweep || (request.lease && name == request.key);
  const std::size_t end = name.starts_with(program + "-") ? program.size()
                          : is_numbered                   ? name.rfind('-')
                                                          : std::string::npos;
  if (end == std::string::npos || name.find_first_not_of("0123456789.-", end) != std::string::npos)
    return std::nullopt;
  return name.substr(0, end);
}

// Done in a pass, when jobs that have just ended have given up their names. False if it is settled.
bool Admission::enrol(Ticket ticket) {
  Pending& pending = pending_.at(ticket);
  Request& request = pending.request;
  if (const RunningSlice* running = !request.ends_with_its_command()
                                        ? slices_.keyed(request.key, true)
                                        : slices_.led_by(pending.leader.value_or(Process{}))) {
    if (running->slice().key != request.key) {
      throw Error(Code::kInvalid, "this process is in a slice already, and slices do not nest");
    }
    finish(ticket, protocol::Granted{running->slice()});
    return false;
  }
  // An engine's names are its own affair, so one that is taken here must not fail a container.
  if (request.name.empty() || (request.container && request.container->leader)) {
    if (request.name.empty()) {
      request.name = fmt::format("{}-{}", name_after(request.command), pending.caller->peer().pid);
    }
    const std::string stem = request.name;
    for (int i = 2; is_taken(request.name, std::nullopt); ++i)
      request.name = fmt::format("{}-{}", stem, i);
  }
  request.name = printable(request.name);
  request.command = printable(request.command);
  // A lease may be asked for twice at once. The second finds the first's slice when its turn comes.
  if (!request.is_a_schedulers() && is_taken(request.name, pending.owner.uid)) {
    const RunningSlice* own = slices_.named(request.name, pending.owner.uid);
    const bool is_own = own != nullptr;
    if (is_own && own->state() == SliceState::kEnding) {
      throw Error(
          Code::kExists,
          fmt::format("the name '{}' is in use by what its last job left running", request.name),
          "add --wait, or end that with 'gpuslice stop'");
    }
    throw Error(Code::kExists, fmt::format("the name '{}' is in use", request.name),
                is_own ? "choose another --name, or end that job with 'gpuslice stop'"
                       : "choose another --name");
  }
  if (!request.is_a_schedulers()) names_[{request.name, pending.owner.uid}] = ticket;
  pending.enrolled = true;
  if (loop_.has_reached(pending.give_up_at)) {
    unqueued_.insert(ticket);
  } else {
    queue_.add(ticket, pending.owner.uid, request.demand);
    places_.join({.ticket = ticket,
                  .uid = pending.owner.uid,
                  .key = request.key,
                  .since = pending.since,
                  .caller = request.ends_with_its_command() ? pending.leader : std::nullopt});
    pending.timer = loop_.at(pending.give_up_at, [this, ticket] { on_timeout(ticket); });
  }
  return true;
}

void Admission::dequeue(Ticket ticket, bool served) {
  queue_.remove(ticket, served);
  places_.leave(ticket, served);
}

// It gets one last try, outside the queue.
void Admission::on_timeout(Ticket ticket) {
  dequeue(ticket, false);
  unqueued_.insert(ticket);
  wake_();
}

void Admission::keep_waiting(Ticket ticket, const std::string& reason) {
  Pending& pending = pending_.at(ticket);
  pending.reason = reason;
  pending.awaits = Awaits::kRoom;
  pending.admitted_to.clear();
  preparing_.erase(ticket);
  if (!std::exchange(pending.told, true)) pending.caller->tell({pending.reason});
}

void Admission::finish(Ticket ticket, const protocol::Reply& reply) {
  const auto node = pending_.extract(ticket);
  if (!node) return;
  const Pending& pending = node.mapped();
  preparing_.erase(ticket);
  dequeue(ticket, std::holds_alternative<protocol::Granted>(reply));
  unqueued_.erase(ticket);
  if (pending.returning) returns_.erase(pending.returning->slice);
  if (pending.enrolled && !pending.returning && !pending.request.is_a_schedulers())
    names_.erase({pending.request.name, pending.owner.uid});
  --pending_by_caller_[pending.caller->peer().uid];
  pending.caller->reply(reply);
}

void Admission::report(Status& status) const {
  status.queued = static_cast<std::int64_t>(queue_.size() + unqueued_.size());
  for (const auto& [ticket, pending] : pending_) {
    if (!pending.enrolled || status.queue.size() == Status::kQueueListed) break;
    status.queue.push_back({pending.request.name, user_names_.of(pending.owner.uid),
                            describe(pending.request.demand), pending.reason, pending.since,
                            pending.request.demand.priority});
  }
}

}  // namespace gpuslice
