// Requests, from their arrival to their grant or refusal.
#pragma once

#include <map>
#include <set>

#include "agent/admit/limits.h"
#include "agent/admit/places.h"
#include "agent/lifecycle/running_slices.h"
#include "agent/lifecycle/suspender.h"
#include "agent/serve/caller.h"
#include "base/spawn.h"
#include "policy/queue.h"
#include "policy/reservations.h"

namespace gpuslice {

class Admission {
 public:
  static constexpr std::size_t kMostQueuedForOneUser = 10'000;
  static constexpr std::size_t kMostQueued = 16'000;

  Admission(const Node& node, Enforcer& enforcer, const Configurator& config, const Limits& limits,
            UserNames& names, Suspender& suspender);

  // The answer comes from a later pass. A standing lease is one that a scheduler has vouched for.
  void submit(const CallerPtr& caller, Request request, bool is_standing);
  void withdraw_lease(const std::string& key);
  // Takes the user's request of that name, or else all of theirs, out of the queue. False if there
  // is none.
  bool withdraw(uid_t uid, const std::optional<std::string>& name);
  std::set<uid_t> users_asking_for(const std::string& name) const;

  // Requests wait for a round that begins after they came, so as to be judged on fresh figures.
  void begin_round();
  // Grants what can be granted. Those that wait only for an enforcer or for memory to drain are
  // entered in `gpu_states` too, so that nothing takes their place.
  void pass(std::vector<GpuState>& gpu_states);
  // In place of a pass, when nothing can be granted. Queued requests wait on, and the rest fail.
  void refuse_all(const Error& error);
  // After a restart nothing is granted until the queue has formed again.
  bool is_resuming() const { return is_resuming_; }
  bool is_preparing() const { return !preparing_.empty(); }
  void restore() { places_.restore(); }
  void note_departure(const GpuUuid& gpu);

  bool empty() const { return pending_.empty(); }
  std::size_t pending_for(uid_t uid) const;
  void report(Status& status) const;

 private:
  // In all but the first, room has been found for the request, and is being got ready.
  enum class Awaits { kRoom, kSuspensions, kEnforcer, kDrain };

  struct Return {
    SliceId slice = 0;
    Moment asked_at;
  };

  struct Pending {
    CallerPtr caller;
    Request request;
    Credentials owner;
    std::optional<Process> leader;
    Timestamp since;
    Moment give_up_at;                // on waiting for room
    bool has_returned = false;        // The last agent had queued it.
    std::optional<Return> returning;  // It is a suspended job's, and not for a new slice.
    Awaits awaits = Awaits::kRoom;
    std::string reason;
    // While it is being got ready.
    Moment preparing_since;
    std::vector<GpuUuid> admitted_to;
    std::optional<std::vector<SliceId>> leaving;  // the slices that had finished when it came
    bool enrolled = false;
    bool told = false;
    Watch timer;

    bool is_preparing() const { return awaits != Awaits::kRoom; }
  };

  void check_capacity(uid_t uid) const;
  void arrive(Ticket ticket);
  bool join_blocked(Ticket ticket);
  // For that user or, with none, for anybody.
  bool is_taken(const std::string& name, std::optional<uid_t> uid) const;
  static std::optional<std::string> family_of(const Request& request);
  const Vacancy* vacancy_for(const Pending& pending) const;
  Queue::Verdict try_with_its_vacancy(Ticket ticket, std::vector<GpuState>& gpu_states);
  bool awaits_leavers(Pending& pending);
  bool enrol(Ticket ticket);
  void enrol_arrivals();
  void resume(std::span<const GpuState> gpu_states);
  void answer_newcomer(Ticket ticket, std::span<const GpuState> gpu_states);
  Queue::Verdict try_one(Ticket ticket, std::vector<GpuState>& gpu_states);
  Placement plan_for(Ticket ticket, std::span<const GpuState> gpu_states) const;
  std::optional<Refusal> check_user_limit(const Pending& pending, const Plan& plan);
  void check_priority(const Pending& pending) const;
  bool make_way_for(Ticket ticket, std::vector<GpuState>& gpu_states);
  Error with_who_cannot_go(const Error& refusal, const Demand& demand) const;
  void hold_room(Ticket ticket, const Plan& plan, Awaits awaits, std::string reason,
                 std::vector<GpuState>& gpu_states);
  void prepare_and_grant(Ticket ticket, const Plan& plan, std::vector<GpuState>& gpu_states);
  std::optional<std::string> prepare(Ticket ticket, const Plan& plan,
                                     std::span<const GpuState> gpu_states);
  void grant(Ticket ticket, const Plan& plan, std::vector<GpuState>& gpu_states);
  void keep_waiting(Ticket ticket, const std::string& reason);
  void on_timeout(Ticket ticket);
  Slice make_slice(const Pending& pending, const Plan& plan) const;
  Policy policy_for(Ticket ticket) const;
  Waiter waiter_for(Ticket ticket) const;
  void dequeue(Ticket ticket, bool served);
  void finish(Ticket ticket, const protocol::Reply& reply);

  // In admission_returns.cc.
  void enrol_returns();
  void describe_return(const Return& returning, Policy& policy) const;
  void grant_return(Ticket ticket, const Plan& plan, std::vector<GpuState>& gpu_states);
  void report_returns();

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

  const AgentOptions& options_;
  Loop& loop_;
  const MonitoredGpus& gpus_;
  RunningSlices& slices_;
  Callback wake_;
  Enforcer& enforcer_;
  const Configurator& config_;
  const Limits& limits_;
  UserNames& user_names_;
  Suspender& suspender_;

  Places places_;
  bool is_resuming_ = places_.awaits_callers();
  Ticket next_ticket_ = places_.last_ticket() + 1;
  std::map<Ticket, Pending> pending_;
  std::map<uid_t, std::size_t> pending_by_caller_;
  std::map<std::pair<std::string, uid_t>, Ticket> names_;
  std::vector<Ticket> arrivals_;   // since this round began
  std::vector<Ticket> due_;        // before it began, and not yet enrolled
  std::vector<Ticket> newcomers_;  // enrolled, and owed a first answer
  std::set<Ticket> preparing_;
  std::map<SliceId, Ticket> returns_;
  Queue queue_;
  std::set<Ticket> unqueued_;  // They do not wait for room, so each is tried in every pass.
  Reservations reservations_;
  std::map<GpuUuid, SliceId> departures_;  // while it resumes, for the reservations to come
  std::vector<Waiter> waiters_;            // those that this pass has left waiting for a GPU
  // For each user, the first request in this pass that their limit holds back. Their later ones
  // must fit under the limit beside it.
  std::map<uid_t, Holdings> held_back_;
  Watch timer_;
};

}  // namespace gpuslice
