// A real agent on a virtual clock, with fake GPUs, MPS daemons and clients around it. Time passes
// only in the calls that say so, and after each of the agent's callbacks its promises are checked.
#pragma once

#include <list>

#include "protocol/state_directory.h"
#include "rig/fake_mps.h"
#include "rig/job.h"
#include "rig/temporary_directory.h"
#include "rig/transcript.h"

namespace gpuslice {
class Agent;
class RunningSlices;
}  // namespace gpuslice

namespace gpuslice::rig {

struct MachineOptions {
  int gpus = 1;
  std::string settings;  // what goes under "gpuslice:" in the configuration
  bool keeps_accounts = false;
};

enum class Ending { kCrash, kClean };

class Machine {
 public:
  static inline const Peer kAdministrator{0, geteuid(), getegid()};

  // It starts with an agent, which has been running for a while.
  explicit Machine(const MachineOptions& options = {});
  ~Machine();

  // Time passes.
  void wait(Milliseconds length);
  [[nodiscard]] bool wait_until(const std::function<bool()>& condition, Milliseconds limit = 2min);

  // The agent. Calls that the last one left unanswered reach a new one in the reverse of their
  // order.
  bool has_agent() const { return agent_ != nullptr; }
  bool start_agent();  // false if it fails to
  void end_agent(Ending ending);
  void restart_agent(Ending ending);
  void configure(const std::string& settings);
  bool agent_knows(SliceId slice) const;  // Unlike a call, this does not wake it.

  // Calls. The first two return at once, and the rest when they have their answer.
  FakeCallerPtr call(protocol::Call call, Peer peer = kAdministrator, Milliseconds delay = 0ms);
  Job& submit(Demand demand, JobOptions options = {});
  Job& enqueue(Demand demand,
               JobOptions options = {});  // It will wait for ever, if not told otherwise.
  Job& run(Demand demand, JobOptions options = {});  // It throws unless the job is granted.
  std::string refusal_of(Demand demand, JobOptions options = {});  // empty if there is none
  protocol::Reply answer_to(const FakeCallerPtr& caller);
  Status status();
  SliceStatus status_of(const Job& job);
  std::string why_not_ready();  // empty if it is
  bool has_unanswered_calls();

  VirtualLoop loop;
  Transcript transcript{loop};
  FakeGpus gpus;
  FakeMps mps{loop, gpus};
  const TemporaryDirectory directory;
  const StateDirectory state{directory.path() + "/state"};
  std::list<Job> jobs;
  Bytes host_memory = 1024 * kGiB;  // that is free

 private:
  struct Call {
    FakeCallerPtr caller;
    Moment made_at;
  };

  std::string config_file() const { return directory.path() + "/config.yaml"; }
  void deliver(const Call& call, Milliseconds delay);
  bool run_one_callback(Moment limit);
  void await(const std::function<bool()>& condition, const std::string& what);
  void discard_agent();

  const bool keeps_accounts_;
  std::unique_ptr<Agent> agent_;
  RunningSlices* agents_slices_ = nullptr;
  bool is_listening_ = false;
  std::vector<Call> calls_;
  int jobs_made_ = 0;
};

}  // namespace gpuslice::rig
