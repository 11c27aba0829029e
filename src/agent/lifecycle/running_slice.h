// A granted slice: its record, its state, and what its processes were last seen to do.
#pragma once

#include <vector>

#include "agent/enforce/enforcer.h"
#include "agent/lifecycle/exit_watch.h"
#include "agent/lifecycle/residence.h"
#include "ledger/agent_side.h"
#include "policy/steady.h"
#include "protocol/records.h"
#include "protocol/state_directory.h"

namespace gpuslice {

// A process of the job that is on a GPU without the quota library.
struct Escape {
  Process process;
  GpuUuid gpu;
  Bytes memory = 0;
  bool confirmed = false;             // It has lasted too long to be a process on its way out.
  bool has_lost_the_library = false;  // It was to be preloaded, and the loader did without it.
};

// What the survey found on one of the job's GPUs.
struct SliceOccupancy {
  Bytes charged = 0;  // by the ledger, when that could last be read
  Bytes used = 0;     // that, and what escapes have
  Bytes held = 0;     // by NVML, as far as it can tell whose processes are whose
  Bytes peak = 0;
  std::optional<Compute> compute_used;
  SteadyCharge unproven;  // what is put down to the job on its ledger's word alone
};

// Every change to a slice goes through here, and to its record before anything slow is done about
// it, so that the next agent can finish what this one began.
class RunningSlice {
 public:
  enum class Origin { kNew, kAdopted };
  struct Context {
    const StateDirectory& state;
    Loop& loop;
    Enforcer& enforcer;
    Callback on_exit;  // A process has ended that may have been a job's last.
  };

  RunningSlice(protocol::SliceRecord record, Origin origin, const Context& context);

  const Slice& slice() const { return record_.slice; }
  SliceState state() const;
  bool holds_room() const { return !is(SliceState::kSuspended); }
  bool was_adopted() const { return origin_ == Origin::kAdopted; }

  // Puts the limits in force and stores the record, unless both are as they should be. Throws if it
  // cannot, and can then be called again.
  void restore();
  // Changes the slice and puts its limits in force, or throws and leaves it as it was.
  void amend(const std::function<void(Slice&)>& change);
  // These take effect even if the disk is full. restore() stores them later.
  void note_incident(const std::string& incident);
  void note_release();
  void note_stopping(bool is_stopping, const protocol::StopTerms& terms = {});
  bool was_stopped() const { return record_.was_stopped; }  // before its command had ended
  const protocol::StopTerms& stop_terms() const { return record_.stop_terms; }

  // Suspending. A job that is stopped or ends keeps its place in this, though state() hides it.
  const std::optional<protocol::Suspension>& suspension() const { return record_.suspension; }
  bool is(SliceState step) const { return suspension() && suspension()->state == step; }
  // For a step that takes room or stalls the job. It throws, and changes nothing, unless stored.
  void store_suspension(SliceState step, bool until_resumed);
  // For any other, which the next agent would come to again. Nothing means that the job runs.
  void note_suspension(std::optional<SliceState> step);
  std::int64_t suspensions() const { return record_.suspensions; }
  double suspended_seconds() const;
  std::optional<Error> why_not_suspendable() const;
  // For a job that opted in: why it cannot go, or did not the last time.
  std::optional<std::string> trouble_with_suspending() const;
  std::optional<Milliseconds> idle_time_over_threshold() const;

  ledger::Order order() const { return order_; }
  void give_order(ledger::Goal goal);  // Throws if it cannot.
  // Whether attached() is from after the last order, and so has every process that it bears on.
  bool has_read_answers() const { return has_read_answers_; }
  Bytes memory_charged() const;  // on all of its GPUs, or for them

  // The accounts keep it, and say when it is worth storing.
  protocol::Meter& meter() { return record_.meter; }
  const protocol::Meter& meter() const { return record_.meter; }
  void store_meter();
  // Of its user's run time.
  std::optional<double> seconds_left() const;

  // Empty if it could not be opened, or was gone when the slice was adopted.
  const Fd& ledger() const { return ledger_; }
  void use_ledger(Fd ledger);
  void read_ledger();
  const ledger::Usage& usage() const { return usage_; }
  const std::vector<ledger::ProcessUsage>& attached() const { return attached_; }
  std::optional<std::size_t> position_of(const GpuUuid& gpu) const;

  // The job writes its own ledger, so a charge is believed only up to what it has ever been
  // granted.
  Bytes believable(std::size_t position) const { return believable_[position]; }
  // What is really in use, which can be over the limit after a shrink or an escape.
  Bytes holding(std::size_t position) const {
    const SliceOccupancy& found = occupancy[position];
    return std::max(found.held, std::min(found.used, believable(position)));
  }

  // What must not be granted to others: its limits, or what it has beyond them.
  Bytes memory_held(std::size_t position) const {
    return std::max(slice().grants[position].memory, holding(position));
  }
  Compute compute_held() const;
  // Of a suspended slice, it is only what NVML still lists, which is nothing as a rule.
  Tenant as_tenant(std::size_t position) const;

  // Whether it could have started an MPS daemon for itself, even if it has been shrunk since.
  bool may_have_own_mps() const { return may_have_own_mps_; }
  // NVIDIA's server never goes through the quota library, so a survey takes it for an escape. This
  // moves it to `own_mps_servers`. Its memory stays counted as the job's.
  void claim_own_mps_servers();

  // Its leader, and its processes that are known to use a GPU.
  std::vector<Process> known_processes() const;
  // A survey has looked, and none of its processes is on a GPU.
  bool is_idle() const { return was_surveyed && attached_.empty() && escapes.empty(); }
  bool has_ended() const { return leader_ended_ || slice().released; }
  // If the job has ended and none of its processes holds a GPU, shuts out any that come later.
  void try_to_close();
  bool is_finished() const { return is_closed_ && escapes.empty(); }
  void watch_what_lingers();
  void remove_files();

  std::vector<SliceOccupancy> occupancy;  // in the order of the grants
  std::vector<Escape> escapes;
  std::vector<Process> own_mps_servers;
  bool was_surveyed = false;  // last time, with all of its GPUs answering
  bool ledger_is_removed = false;
  bool is_capped_by_driver = false;  // when that was last read back
  std::string why_no_driver_cap;     // if it was to have one

  Residence residence;

  std::uint32_t mps_failures_seen = 0;
  std::vector<Callback> when_freed;

 private:
  void save();
  std::string record_path() const;
  void measure_compute();
  void change_suspension(std::optional<protocol::Suspension> next);
  Tenant::Suspending how_it_yields() const;

  protocol::SliceRecord record_;
  const Origin origin_;
  const Context& context_;
  const bool may_have_own_mps_ = slice().is_unshared() && slice().mode == Mode::kIsolated;
  bool is_applied_ = false;
  bool is_saved_ = was_adopted();

  std::optional<ExitWatch> exit_watch_;  // on the leader, and after that on one that lingers
  bool leader_ended_ = false;
  bool is_closed_ = false;
  bool seemed_vacant_ = false;

  Fd ledger_;
  ledger::Usage usage_{.intact = true};
  std::vector<ledger::ProcessUsage> attached_;
  ledger::Order order_;
  bool has_read_answers_ = false;
  std::vector<Bytes> believable_;
  Moment measured_at_;
  std::vector<std::uint64_t> busy_ns_then_;
};

}  // namespace gpuslice
