// Requests, from their arrival to their grant or refusal.
#pragma once

#include <map>
#include <set>

#include "agent/configurator.h"
#include "agent/enforce/mps/pool.h"
#include "agent/lifecycle/running_slices.h"
#include "agent/serve/server.h"
#include "policy/queue.h"
#include "policy/reservations.h"

namespace gpuslice {

class Admission {
 public:
  static constexpr std::size_t kMostQueuedForOneUser = 10'000;
  static constexpr std::size_t kMostQueued = 16'000;

  // `descriptors` is how many the process may have open. `wake` asks for a pass soon.
  Admission(EventLoop& loop, RunningSlices& jobs, MpsPool& mps, const Configurator& config,
            bool for_all_users, std::size_t descriptors, EventLoop::Callback wake);

  // The answer comes from a later pass. A standing lease is one that a scheduler has vouched for.
  void submit(const CallerPtr& caller, Request request, bool is_standing);
  void withdraw_lease(const std::string& key);
  // Takes a request of that name out of the queue, if there is one that `uid` may take out.
  bool withdraw(const std::string& name, std::optional<uid_t> uid);

  // Grants what can be granted. Those that wait only for MPS or for memory to drain are entered in
  // `rooms` too, so that nothing takes their place.
  void pass(std::vector<GpuState>& gpu_states);
  void note_departure(const GpuUuid& gpu) { reservations_.note_departure(gpu, jobs_.newest_id()); }

  bool empty() const { return pending_.empty(); }
  std::size_t pending_for(uid_t uid) const;
  void report(Status& status) const;

 private:
  struct Pending {
    CallerPtr caller;
    Request request;
    Credentials owner;
    std::optional<Process> leader;
    Timestamp since;
    Deadline patience;  // for room to appear
    std::string reason;
    std::optional<Clock::time_point> preparing_since;
    std::vector<GpuUuid> awaits_mps_on;
    bool enrolled = false;
    bool told = false;
    Watch timer;
  };

  void check_limits(uid_t uid) const;
  bool join_blocked(Ticket ticket);
  bool is_taken(const std::string& name) const;
  bool enrol(Ticket ticket);
  Queue::Verdict try_one(Ticket ticket, std::vector<GpuState>& gpu_states);
  Placement plan_for(Ticket ticket, std::span<const GpuState> gpu_states) const;
  std::optional<Refusal> check_user_limit(const Pending& pending, const Plan& plan);
  void prepare_and_grant(Ticket ticket, const Plan& plan, std::vector<GpuState>& gpu_states);
  void keep_waiting(Ticket ticket, const std::string& reason);
  void on_timeout(Ticket ticket);
  Slice make_slice(const Pending& pending, const Plan& plan) const;
  Policy policy_for(Ticket ticket) const;
  void finish(Ticket ticket, const protocol::Reply& reply);

  // An Error that `action` throws becomes the request's answer, and the result is then zero.
  template <typename Action>
  auto guarded(Ticket ticket, const Action& action) -> decltype(action()) {
    try {
      return action();
    } catch (const Error& error) {
      finish(ticket, protocol::Failure::from(error));
      return {};
    }
  }

  EventLoop& loop_;
  RunningSlices& jobs_;
  MpsPool& mps_;
  const Configurator& config_;
  const bool for_all_users_;
  const std::size_t descriptors_;
  EventLoop::Callback wake_;

  Ticket next_ticket_ = 1;
  std::map<Ticket, Pending> pending_;
  std::map<uid_t, std::size_t> pending_by_caller_;
  std::set<std::string> names_;
  std::vector<Ticket> arrivals_;
  Queue queue_;
  std::set<Ticket> unqueued_;  // They do not wait for room, so each is tried in every pass.
  Reservations reservations_;
  std::vector<Waiter> waiters_;  // those that this pass has left waiting for a GPU
  // For each user, the first request in this pass that their limit holds back. Their later ones
  // must fit under the limit beside it.
  std::map<uid_t, Holdings> held_back_;
  Watch drain_timer_;
};

}  // namespace gpuslice
