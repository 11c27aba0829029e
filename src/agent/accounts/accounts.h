// What each job has cost. The meters are read in every round, and the database is written in the
// background, one step at a time. Nothing else waits for it, so no trouble with it stops a grant.
#pragma once

#include <deque>
#include <map>

#include "agent/configurator.h"
#include "agent/lifecycle/history.h"
#include "agent/lifecycle/running_slices.h"
#include "agent/observe/users.h"

namespace gpuslice {

class Accounts {
 public:
  using OnSummed = std::function<void(const Failure&, const UsageReport&)>;

  // What is in `history` is stored too: the last agent may not have got to it, or kept no accounts.
  Accounts(const Node& node, const Configurator& config, const UserNames& names,
           const History& history);

  // Whether the next survey should ask NVML how busy each process is.
  bool wants_utilization() const;
  // After a survey, and before any slice is resized or freed.
  void read_meters(bool has_utilization);
  void close(const SliceStatus& ended);

  // Running jobs count too, as far as they have got.
  void sum(protocol::AskUsage question, std::function<bool()> is_wanted, OnSummed done);
  std::vector<UsageRow> since_start() const;  // for each user; no figure ever falls

  // Stores what there is, once. Wakes the agent when that has been tried, and is true from then on.
  bool wind_down();

 private:
  struct Question {
    protocol::AskUsage asked;
    std::function<bool()> is_wanted;
    OnSummed done;
  };

  double part_of(const GpuUuid& gpu, Bytes memory) const;
  void read_meter(RunningSlice& running, double sampled_seconds);
  void read_kept_rooms();
  void import_history();
  void note_running();
  void note(SliceStatus job);
  void work_within(Milliseconds delay);
  void work();
  void finish_storing(const Failure& failure, std::vector<SliceStatus>& jobs);

  const Node node_;
  const Configurator& config_;
  const UserNames& names_;
  const History* unimported_;

  std::map<uid_t, UsageRow> totals_;
  std::map<SliceId, SliceStatus> kept_rooms_;  // as last read
  Moment sampled_at_ = node_.loop.now();
  Moment noted_running_at_ = node_.loop.now();

  std::map<std::pair<SliceId, std::string>, SliceStatus> unstored_;
  std::int64_t dropped_ = 0;
  std::string problem_;  // with the last attempt to store
  std::deque<Question> questions_;
  bool is_working_ = false;
  bool is_winding_down_ = false;
  Watch timer_;
};

}  // namespace gpuslice
