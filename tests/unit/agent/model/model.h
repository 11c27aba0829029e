// One random history of a machine. A seed decides its settings and every step.
#pragma once

#include <random>
#include <span>

#include "rig/machine.h"

namespace gpuslice::rig {

// The standard's distributions differ between libraries, and a seed must mean the same everywhere.
class Dice {
 public:
  explicit Dice(unsigned seed) : engine_(seed) {}

  int between(int least, int most) {
    if (most < least) throw std::logic_error("there is nothing to choose from");
    return least + static_cast<int>(engine_() % (most - least + 1));
  }
  bool one_in(int count) { return between(1, count) == 1; }
  Milliseconds up_to(Milliseconds most) { return 1ms * between(0, static_cast<int>(most.count())); }
  template <typename Item>
  Item one_of(const std::vector<Item>& items) {
    return items[between(0, static_cast<int>(items.size()) - 1)];
  }

 private:
  std::mt19937 engine_;
};

class Model;

struct Step {
  const char* name;
  int weight;
  bool (*take)(Model&);  // false if there is nothing to do it to just now
};

// To add a kind of step, add it to the table in steps.cc.
std::span<const Step> all_steps();

// How often each kind of step was taken, and each outcome seen.
using Tally = std::map<std::string, int>;

class Model {
 public:
  Model(unsigned seed, Tally& tally);

  // Takes a step, and lets a little time pass. All three throw if a promise is broken.
  void step();
  // Ends all trouble, and each job as it starts. Every call must then be answered.
  void run_dry();
  void check_nothing_is_left();  // after that

  // For the steps.
  Job* any_job(const std::function<bool(const Job&)>& suits);  // null if none does
  FakeGpu& any_gpu() { return machine.gpus[dice.between(0, machine.gpus.size() - 1)]; }
  std::string any_settings();
  void undo_within(Milliseconds longest, Callback undo);
  // Until an agent has had the time and the means to put removed files back, it alone knows of the
  // jobs. If it were killed then, nothing could tell the next one of them.
  void note_removal();
  bool could_lose_files(Ending ending) const;

  // Drains the GPU, or puts it back in service. False while the last such call awaits its answer.
  bool drain_or_undrain(const FakeGpu& gpu);
  // For a job that has just ended, whose room must now be kept.
  void note_kept(const Job& ended);
  // The successor of one of those asks for the same. False if there is none.
  bool restart_one();
  // Trouble with files could lose a vacancy, which is only ever stored as far as can be.
  void forget_kept() { kept_.clear(); }

  Dice dice;
  Machine machine;

 private:
  struct Draining {
    FakeCallerPtr call;
    std::optional<SliceId> since;  // No later slice may be there.
  };
  struct Kept {
    Slice slice;
    Demand demand;
    Moment until;
  };

  void check_drained_gpus();
  void check_kept_room();
  void undrain_all();
  const Step& choose_step();
  bool can_write_files() const;
  void close_books_on(const Job& job);
  void forget_jobs_that_are_over();

  Tally& tally_;
  std::map<GpuUuid, Draining> drains_;
  std::list<Kept> kept_;
  std::multimap<Moment, Callback> undoings_;
  std::optional<Moment> files_owed_since_;
};

}  // namespace gpuslice::rig
