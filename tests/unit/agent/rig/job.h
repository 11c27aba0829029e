// A job from its request to its end, and what it has been told: the test's own books.
#pragma once

#include "rig/child.h"
#include "rig/cuda_process.h"
#include "rig/fake_caller.h"

namespace gpuslice::rig {

class Machine;

inline constexpr Milliseconds kForever = std::chrono::days(365);

struct JobOptions {
  std::string name;  // or else one is made up
  std::optional<Milliseconds> wait;
  uid_t uid = geteuid();
  bool is_lease = false;
  std::vector<std::string> needs;
  std::optional<Milliseconds> keep;
};

class Job {
 public:
  enum class State {
    kAsking,
    kRunning,
    kLingering,  // Its command has ended, or its lease been released, but a process is on the GPU.
    kRefused,
    kEnded,
  };

  Job(Machine& machine, Demand demand, JobOptions options);

  const std::string& name() const { return request_.name; }
  const Request& request() const { return request_; }
  uid_t uid() const { return uid_; }
  State state() const { return state_; }
  bool is_asking() const { return state_ == State::kAsking; }
  bool is_running() const { return state_ == State::kRunning; }
  bool is_over() const { return state_ >= State::kRefused && !release_; }
  bool was_queued() const { return was_queued_; }
  bool was_told_to_stop() const { return was_told_to_stop_; }
  const std::string& refusal() const { return refusal_; }  // empty unless it was refused
  const Slice& slice() const { return slice_; }            // as it was granted
  int gpu(std::size_t position = 0) const { return gpus_.at(position); }
  pid_t mps_server() const { return mps_server_; }  // that its GPU had at the grant, if it uses MPS

  bool has_room() const;
  // What it may still take there. The ledger has the say, if the job has it open.
  Bytes allowance(std::size_t position) const;
  CudaProcess* cuda() const { return cuda_.get(); }

  // These start CUDA if need be, and return false if it will not start. The driver takes `delay`.
  bool start_cuda(Milliseconds delay = 0ms);
  bool allocate(Bytes amount, Milliseconds delay = 0ms);  // on each GPU, as far as it is allowed
  bool fill(Milliseconds delay = 0ms) { return allocate(FakeGpu::kCapacity, delay); }

  void end(Milliseconds drain = 0ms);  // or, if it is still asking, gives up
  void end_command_only();
  FakeCallerPtr stop();  // as `gpuslice stop` does
  void expect_to_be_stopped() { was_told_to_stop_ = true; }
  FakeCallerPtr suspend();
  FakeCallerPtr resume(std::optional<Milliseconds> wait = std::nullopt);

  // Acts on what has happened since the last call.
  void keep_up();

 private:
  void ask(Milliseconds delay);
  void take_answer();

  Machine& machine_;
  Request request_;
  uid_t uid_;
  Moment give_up_at_;
  std::optional<Child> leader_;  // A lease has none.
  FakeCallerPtr acquire_;
  FakeCallerPtr release_;

  State state_ = State::kAsking;
  bool was_queued_ = false;
  bool was_told_to_stop_ = false;
  std::string refusal_;
  Slice slice_;
  std::vector<int> gpus_;
  pid_t mps_server_ = 0;
  std::unique_ptr<CudaProcess> cuda_;
};

}  // namespace gpuslice::rig
