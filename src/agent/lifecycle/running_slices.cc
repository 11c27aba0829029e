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
void unlist(std::multimap<Key, RunningSlice*>& index, const Key& key, const RunningSlice& running) {
  auto entry = index.lower_bound(key);
  while (entry->second != &running) ++entry;
  index.erase(entry);
}

std::string place_for(const Slice& slice, const StateDirectory& state) {
  return slice.is_a_containers ? state.containers_of(slice.uid) : state.slices(slice.any_user());
}

// One that has had its run time must queue like anybody else.
bool leaves_a_vacancy(const RunningSlice& running) {
  return running.slice().keep > 0ms && !running.slice().released && running.holds_room() &&
         running.seconds_left() != 0.0;
}

}  // namespace

void RunningSlices::adopt() {
  const StateDirectory& state = context_.state;
  adopt_records<protocol::SliceRecord>(
      state.slice_records(), "slice",
      [this](protocol::SliceRecord record) { adopt(std::move(record)); });
  std::vector<std::string> places{state.slices(false), state.slices(true)};
  for (const std::string& uid : list_directory(state.user_containers())) {
    places.push_back(state.user_containers() + "/" + uid);
  }
  for (const std::string& place : places) {
    for (const std::string& id : list_directory(place)) {
      const std::string record = fmt::format("{}/{}.json", state.slice_records(), id);
      if (!identity_of(record)) remove_tree(fmt::format("{}/{}", place, id));
    }
  }
}

void RunningSlices::adopt(protocol::SliceRecord record) {
  if (record.slice.grants.empty() || record.slice.processes < 1) {
    throw Error(Code::kInvalid, "the record is incomplete");
  }
  newest_id_ = std::max(newest_id_, record.slice.id);
  RunningSlice& running = enter(std::move(record), RunningSlice::Origin::kAdopted);
  vacancies_.close(running.slice().uid,
                   running.slice().name);  // It died as it filled or opened it.
  // The last agent may have died between changing the record and the limits.
  const Failure failure = failure_of([&] { running.restore(); });
  log("{}: adopted{}", running.slice().name, failure ? ", but " + failure->cause() : "");
}

RunningSlice& RunningSlices::add(Slice slice) {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  slice.id = newest_id_ = std::max<SliceId>(newest_id_ + 1, now / 1us);
  slice.directory = fmt::format("{}/{}", place_for(slice, context_.state), slice.id);
  context_.enforcer.complete(slice);
  RunningSlice& running = enter({boot_id(), std::move(slice)}, RunningSlice::Origin::kNew);
  running.meter().read_at =
      std::chrono::floor<Milliseconds>(context_.loop.now().time_since_epoch());
  try {
    running.restore();
  } catch (...) {
    let_go(running);
    all_.pop_back();
    throw;
  }
  if (!running.slice().is_a_schedulers())
    vacancies_.close(running.slice().uid, running.slice().name);
  return running;
}

RunningSlice& RunningSlices::enter(protocol::SliceRecord record, RunningSlice::Origin origin) {
  RunningSlice& running = all_.emplace_back(std::move(record), origin, context_);
  by_name_.emplace(running.slice().name, &running);
  if (const auto& leader = running.slice().leader) by_leader_.emplace(*leader, &running);
  return running;
}

void RunningSlices::let_go(RunningSlice& running) {
  log_failure(failure_of([&] { context_.enforcer.release(running); }));
  running.remove_files();
  unlist(by_name_, running.slice().name, running);
  if (const auto& leader = running.slice().leader) unlist(by_leader_, *leader, running);
}

void RunningSlices::restore() {
  Failure first;  // One slice's trouble must not leave the rest without their records.
  for (RunningSlice& running : all_) {
    Failure failure = failure_of([&] { running.restore(); });
    if (!first) first = std::move(failure);
  }
  if (first) throw Error(*first);
  vacancies_.restore();
}

// A slice that cannot be looked at just now stays, and the next round looks again.
void RunningSlices::close_ended() {
  for (RunningSlice& running : all_) failure_of([&] { running.try_to_close(); });
  vacancies_.close_if([this](const Vacancy& one) { return context_.loop.has_reached(one.until); });
}

void RunningSlices::free_finished(const std::function<void(RunningSlice&)>& on_free) {
  all_.remove_if([&](RunningSlice& running) {
    if (!running.is_finished()) {
      failure_of([&] { running.watch_what_lingers(); });
      return false;
    }
    if (!context_.enforcer.lets_go(running)) return false;
    if (leaves_a_vacancy(running)) vacancies_.open(running.slice(), running.seconds_left());
    let_go(running);
    log_failure(failure_of([&] { on_free(running); }));
    for (Callback& callback : running.when_freed) context_.loop.post(std::move(callback));
    return true;
  });
}

std::vector<SliceId> RunningSlices::leaving() const {
  std::vector<SliceId> ids;
  for (const RunningSlice& running : all_) {
    if (running.is_finished()) ids.push_back(running.slice().id);
  }
  return ids;
}

template <typename Predicate>
RunningSlice* RunningSlices::first_where(Predicate matches) {
  for (RunningSlice& running : all_) {
    if (matches(running.slice())) return &running;
  }
  return nullptr;
}

RunningSlice* RunningSlices::find(SliceId id) {
  return first_where([&](const Slice& slice) { return slice.id == id; });
}

RunningSlice* RunningSlices::named(const std::string& name, uid_t uid) {
  for (RunningSlice* running : all_named(name)) {
    if (running->slice().uid == uid) return running;
  }
  return nullptr;
}

std::vector<RunningSlice*> RunningSlices::all_named(const std::string& name) {
  std::vector<RunningSlice*> found;
  for (auto [entry, end] = by_name_.equal_range(name); entry != end; ++entry) {
    found.push_back(entry->second);
  }
  return found;
}

// Anybody can choose a key, so those of leases are kept apart from the rest.
RunningSlice* RunningSlices::keyed(const std::string& key, bool lease) {
  return first_where([&](const Slice& slice) {
    return slice.key == key && slice.lease.has_value() == lease && !slice.released;
  });
}

RunningSlice* RunningSlices::led_by(const Process& process) {
  return oldest_under(by_leader_, process);
}

Holdings RunningSlices::holdings_of(uid_t uid, const std::string& successor) const {
  Holdings holdings;
  for (const auto& [slice, until] : vacancies_) {
    if (slice.uid != uid || slice.name == successor) continue;
    holdings = holdings + holdings_for(slice.grants, slice.burst);
  }
  for (const RunningSlice& running : all_) {
    if (running.slice().uid != uid || running.slice().is_a_schedulers())
      continue;  // A scheduler has its own limits.
    ++holdings.slices;
    for (std::size_t i = 0; i < running.occupancy.size(); ++i) {
      holdings.memory += running.memory_held(i);
      holdings.compute += counted_compute(running.compute_held(), running.slice().burst);
    }
  }
  return holdings;
}

}  // namespace gpuslice
