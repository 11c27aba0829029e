// The requests of suspended jobs for their room. The agent makes each itself, for as long as the
// job or somebody who resumes it waits, and it goes through the queue like any other.
#include "agent/admit/admission.h"
#include "agent/serve/report.h"

namespace gpuslice {
namespace {

// The suspender speaks to those who wait, so there is nobody here to answer.
class Nobody final : public Caller {
 public:
  explicit Nobody(const Slice& slice) : peer_{0, slice.uid, slice.gid} {}

  const Peer& peer() const override { return peer_; }
  bool is_connected() const override { return true; }
  void on_hang_up(Callback) override {}
  void tell(const protocol::Waiting&) override {}
  void reply(const protocol::Reply&) override {}

 private:
  Peer peer_;
};

// A whole GPU is asked for as one again, since what is usable there drifts.
Request request_to_return(const Slice& slice) {
  Demand demand{.mode = slice.mode, .priority = slice.priority, .suspend_idle = slice.suspend_idle};
  bool are_alike = true;
  for (const Grant& grant : slice.grants) {
    demand.gpus.push_back(grant.gpu.text);
    if (slice.whole) continue;
    demand.memory = std::max(grant.memory, demand.memory.value_or(0));
    if (grant.compute != 0) demand.compute = grant.compute;
    if (grant.memory != slice.grants.front().memory) are_alike = false;
  }
  for (const Grant& grant : slice.grants) {
    if (!are_alike) demand.sizes[grant.gpu.text] = {grant.memory, grant.compute};
  }
  return {.key = fmt::format("return of {}", slice.id), .name = slice.name, .demand = demand};
}

}  // namespace

void Admission::enrol_returns() {
  for (const auto& [id, ticket] : std::map(returns_)) {
    const RunningSlice* running = slices_.find(id);
    if (running == nullptr || !suspender_.wants_room(*running)) finish(ticket, protocol::Done{});
  }
  for (const RunningSlice& running : slices_) {
    const Slice& slice = running.slice();
    if (!suspender_.wants_room(running) || returns_.contains(slice.id)) continue;
    const Request request = request_to_return(slice);
    const std::optional<Places::Place> place = places_.reclaim(slice.uid, request.key);
    const Ticket ticket = returns_[slice.id] = place ? place->ticket : next_ticket_++;
    const Timestamp since = place ? place->since : timestamp_now();
    pending_.emplace(ticket, Pending{.caller = std::make_shared<Nobody>(slice),
                                     .request = request,
                                     .owner = {slice.uid, slice.gid},
                                     .since = since,
                                     .give_up_at = Moment::max(),
                                     .returning = Return{slice.id, loop_.now()},
                                     .enrolled = true});
    ++pending_by_caller_[slice.uid];
    queue_.add(ticket, slice.uid, request.demand);
    places_.join({.ticket = ticket, .uid = slice.uid, .key = request.key, .since = since});
    newcomers_.push_back(ticket);
  }
}

void Admission::describe_return(const Return& returning, Policy& policy) const {
  const RunningSlice& running = *slices_.find(returning.slice);
  for (std::size_t i = 0; running.slice().whole && i < running.occupancy.size(); ++i) {
    policy.least_memory[running.slice().grants[i].gpu] = running.occupancy[i].charged;
  }
  policy.may_use_drained = true;
  policy.is_waking = running.slice().suspend_idle.has_value();
  policy.is_owed_a_turn = policy.is_waking && loop_.since(returning.asked_at) >= kWaitForTurn;
}

void Admission::grant_return(Ticket ticket, const Plan& plan, std::vector<GpuState>& gpu_states) {
  RunningSlice& running = *slices_.find(pending_.at(ticket).returning.value_or(Return{}).slice);
  suspender_.admit(running, plan);
  for (const Grant& grant : plan.grants) {  // It is a tenant already if it has left anything there.
    std::erase_if(state_of(grant.gpu, gpu_states).tenants,
                  [&](const Tenant& tenant) { return tenant.id == running.slice().id; });
  }
  move_in(plan, ticket, running.as_tenant(0), gpu_states);
  finish(ticket, protocol::Granted{running.slice()});
}

void Admission::report_returns() {
  for (const auto& [id, ticket] : returns_) {
    const Pending& pending = pending_.at(ticket);
    if (RunningSlice* running = slices_.find(id)) {
      suspender_.note_waiting(*running, pending.reason, pending.awaits == Awaits::kRoom);
    }
  }
}

}  // namespace gpuslice
