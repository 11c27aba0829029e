// A machine of jobs that run the real Governor on a virtual clock. Calls take time, every sleep
// ends late by a seeded random amount, and the GPU's clock is offset from the host's and drifts.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <random>
#include <vector>

#include "model_gpu.h"
#include "quota/pace/governor.h"

namespace gpuslice::quota::pace::model {

inline constexpr int kGpus = 2;

constexpr Share percent(std::uint32_t value) { return {value * 100, false}; }
constexpr Share burst(std::uint32_t value) { return {value * 100, true}; }
inline constexpr Share kNoLimit{};

// What a process does, for ever or for `count` launches.
struct Program {
  std::vector<Nanos> kernels{kMillisecond};  // launched in rotation
  bool one_name = false;                     // they are one function with different arguments
  int streams = 1;                           // used in rotation
  Nanos host = 0;                            // before each launch
  int sync_every = 0;                        // the launches of a step
  Nanos pause = 0;                           // after each step
  Nanos period = 0;                          // steps arrive about this often, as requests do
  Nanos late = 0;         // the members of a collective take turns to start a step this late
  bool is_timed = false;  // it records an event before each step and after it
  int count = INT32_MAX;
  int gpu = 0;
  int blocked_launches = 0;  // the first ones go to streams that wait for ever, two to each
  bool events_record = true;
  bool events_have_times = true;
  Collective* collective = nullptr;  // of which every `collective_every`th kernel is part
  int collective_every = 1;
  // Collectives take little time and have a stream of their own, as in data-parallel training.
  bool overlaps = false;
};

using Page = std::vector<std::byte>;

struct Job {
  Share share;
  bool has_library = true;
  std::array<Page*, kGpus> pages;
  std::array<ledger::GpuRecord, kGpus> records{};
  std::vector<class Process*> processes;

  Nanos received(std::optional<int> gpu = std::nullopt) const;
  int finished() const;
  // The length of its first process's steps since the last `measure` began, shortest first.
  std::vector<Nanos> steps() const;
  double mean_step() const;
};

class Machine;

class Process final : Instruments, PageStore {
 public:
  Process(Machine& machine, Job& job, Program program);

  void stop() { stopped_ = true; }
  void resume() { stopped_ = false; }
  void kill();

  const GpuContext& context() const { return context_; }
  int events_recorded() const { return events_recorded_; }
  int page_accesses() const { return page_accesses_; }

 private:
  friend Machine;
  friend Job;
  Nanos next_action() const;
  void act();
  void launch();
  std::optional<Permit> ask(const Request& request);
  void enqueue(const Permit& permit, int stream, Operation kernel);
  void end_step();
  void watch();
  Usage sample_usage();

  Nanos now() override;
  Event create(ContextHandle context) override;
  void destroy(Event) override {}
  bool is_pending(Event event) override;
  std::optional<Nanos> elapsed(Event from, Event to) override;
  void read(std::span<std::byte> bytes) override;
  void write(std::size_t offset, std::span<const std::byte> bytes) override;
  void wake(std::uint32_t job) override;

  Machine& machine_;
  Job& job_;
  Program program_;
  GpuContext& context_;
  Page& page_;
  Governor governor_;
  std::deque<Stamp> events_;
  std::map<const Process*, Nanos> sampled_;
  int member_ = 0;
  int launches_ = 0;
  int events_recorded_ = 0;
  int page_accesses_ = 0;
  bool stopped_ = false;
  bool engaged_ = false;
  bool held_ = false;
  bool is_timing_ = false;
  bool synchronising_ = false;
  std::vector<Nanos> steps_;
  Nanos step_began_ = 0;
  Nanos step_due_ = 0;
  Nanos spent_ = 0;    // on calls, in this action
  Nanos free_at_ = 0;  // its two threads share the pacer's lock and the driver's
  Nanos launch_at_;
  Nanos tick_at_ = kNever;
  Nanos announce_at_;
};

class Machine {
 public:
  explicit Machine(unsigned seed = 1, Costs costs = {})
      : costs_(costs), random_(seed), gpus_{Gpu(costs), Gpu(costs)} {}

  Job& add_job(Share share);
  Job& add_job(Share share, const Program& program, int processes = 1);
  Process& start(Job& job, const Program& program);

  void run_for(Nanos time);
  // Runs for `time`, and gives the percentage of it that each job received, oldest first.
  std::vector<double> measure(Nanos time, std::optional<int> gpu = std::nullopt);

  Page& page(int gpu = 0) { return pages_[gpu]; }

 private:
  friend Process;
  Nanos after_sleep(Nanos until);

  Costs costs_;
  std::mt19937_64 random_;
  Nanos now_ = 1000 * kSecond;
  std::array<Gpu, kGpus> gpus_;
  std::array<Page, kGpus> pages_;
  std::deque<Job> jobs_;
  std::deque<Process> processes_;
};

}  // namespace gpuslice::quota::pace::model
