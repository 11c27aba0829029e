#include "agent/lifecycle/running_slices.h"

#include "agent/lifecycle/records.h"

namespace gpuslice {
namespace {

template <typename Key>
RunningSlice* oldest_under(const std::multimap<Key, RunningSlice*>& index, const Key& key) {
  const auto found = index.lower_bound(key);
  return found != index.end() && found->first == key ? found->second : nullptr;
}

template <typename Key>
void unlist(std::multimap<Key, RunningSlice*>& index, const Key& key, const RunningSlice& job) {
  auto entry = index.lower_bound(key);
  while (entry->second != &job) ++entry;
  index.erase(entry);
}

}  // namespace

RunningSlices::RunningSlices(const StateDirectory& state, EventLoop& loop,
                             EventLoop::Callback on_exit)
    : state_(state), loop_(loop), on_exit_(std::move(on_exit)) {
  adopt_records<protocol::SliceRecord>(
      state_.slice_records(), "slice",
      [this](protocol::SliceRecord record) { adopt(std::move(record.slice)); });
  for (const bool any_user : {false, true}) {
    for (const std::string& id : list_directory(state_.slices(any_user))) {
      const std::string record = fmt::format("{}/{}.json", state_.slice_records(), id);
      if (access(record.c_str(), F_OK) != 0) remove_tree(state_.slices(any_user) + "/" + id);
    }
  }
}

void RunningSlices::adopt(Slice slice) {
  if (slice.grants.empty() || slice.processes < 1) {
    throw Error(Code::kInvalid, "the record is incomplete");
  }
  newest_id_ = std::max(newest_id_, slice.id);
  log("{}: adopted", enter(std::move(slice), RunningSlice::Origin::kAdopted).slice().name);
}

RunningSlice& RunningSlices::add(Slice slice) {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  slice.id = newest_id_ = std::max<SliceId>(newest_id_ + 1, now / 1us);
  slice.directory = fmt::format("{}/{}", state_.slices(slice.any_user()), slice.id);
  return enter(std::move(slice), RunningSlice::Origin::kNew);
}

RunningSlice& RunningSlices::enter(Slice slice, RunningSlice::Origin origin) {
  RunningSlice& job = jobs_.emplace_back(std::move(slice), origin, state_, loop_, on_exit_);
  by_name_.emplace(job.slice().name, &job);
  if (const auto& leader = job.slice().leader) by_leader_.emplace(*leader, &job);
  return job;
}

void RunningSlices::free_finished(const std::function<void(RunningSlice&)>& on_free) {
  jobs_.remove_if([&](RunningSlice& job) {
    if (!job.try_to_close()) return false;
    on_free(job);
    job.remove_files();
    unlist(by_name_, job.slice().name, job);
    if (const auto& leader = job.slice().leader) unlist(by_leader_, *leader, job);
    for (EventLoop::Callback& callback : job.when_freed) loop_.post(std::move(callback));
    return true;
  });
}

template <typename Predicate>
RunningSlice* RunningSlices::first_where(Predicate matches) {
  for (RunningSlice& job : jobs_) {
    if (matches(job.slice())) return &job;
  }
  return nullptr;
}

RunningSlice* RunningSlices::find(SliceId id) {
  return first_where([&](const Slice& slice) { return slice.id == id; });
}

RunningSlice* RunningSlices::named(const std::string& name) { return oldest_under(by_name_, name); }

// Anybody can choose a key, so those of leases are kept apart from the rest.
RunningSlice* RunningSlices::keyed(const std::string& key, bool lease) {
  return first_where([&](const Slice& slice) {
    return slice.key == key && slice.lease.has_value() == lease && !slice.released;
  });
}

RunningSlice* RunningSlices::led_by(const Process& process) {
  return oldest_under(by_leader_, process);
}

RunningSlice* RunningSlices::in_directory(const std::string& directory) {
  return first_where([&](const Slice& slice) { return slice.directory == directory; });
}

Holdings RunningSlices::holdings_of(uid_t uid) const {
  Holdings holdings;
  for (const RunningSlice& job : jobs_) {
    if (job.slice().uid != uid || job.slice().lease) continue;  // A scheduler has its own limits.
    ++holdings.slices;
    for (std::size_t i = 0; i < job.occupancy.size(); ++i) holdings.memory += job.memory_held(i);
  }
  return holdings;
}

}  // namespace gpuslice
