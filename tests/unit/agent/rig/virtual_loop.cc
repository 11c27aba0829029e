#include "rig/virtual_loop.h"

namespace gpuslice::rig {

Watch VirtualLoop::when_readable(int fd, Callback callback) {
  return watch({fd, POLLIN}, std::move(callback));
}

Watch VirtualLoop::when_writable(int fd, Callback callback) {
  return watch({fd, POLLOUT}, std::move(callback));
}

Watch VirtualLoop::watch(pollfd events, Callback callback) {
  if (lacks_watches) throw_errno("wait for", "events", ENOMEM);
  const auto watch = std::make_shared<Callback>(std::move(callback));
  descriptors_.push_back({events, watch});
  return watch;
}

Watch VirtualLoop::at(Moment moment, Callback callback) {
  const auto watch = std::make_shared<Callback>(std::move(callback));
  timers_.emplace(std::max(moment, now_), Timer{watch});
  return watch;
}

void VirtualLoop::post_in(Milliseconds delay, Callback callback) {
  const auto watch = std::make_shared<Callback>(std::move(callback));
  timers_.emplace(in(delay), Timer{watch, watch});
}

void VirtualLoop::in_background(Callback work, Completion done) {
  if (lacks_threads) {
    return post([done] { done(Error(Code::kSystem, "cannot start a thread")); });
  }
  post_in(1ms, [this, work = std::move(work), done = std::move(done)] {
    time_taken_ = 1ms;
    const Failure failure = failure_of(work);
    post_in(time_taken_, [done, failure] { done(failure); });
  });
}

void VirtualLoop::poll_descriptors() {
  std::erase_if(descriptors_, [](const Descriptor& one) { return one.callback.expired(); });
  std::vector<pollfd> events;
  events.reserve(descriptors_.size());
  for (const Descriptor& one : descriptors_) events.push_back(one.events);
  if (poll(events.data(), events.size(), 0) <= 0) return;
  for (std::size_t i = 0; i < events.size(); ++i) {
    if (events[i].revents != 0) timers_.emplace(now_, Timer{descriptors_[i].callback});
  }
}

Callback VirtualLoop::next(Moment limit) {
  const auto has_one_by = [this](Moment moment) {
    while (!timers_.empty() && timers_.begin()->second.callback.expired()) {
      timers_.erase(timers_.begin());
    }
    return !timers_.empty() && timers_.begin()->first <= moment;
  };
  if (!has_one_by(now_)) poll_descriptors();
  if (!has_one_by(limit)) {
    now_ = std::max(now_, limit);
    return {};
  }
  const auto timer = timers_.extract(timers_.begin());
  if (timer.key() > now_) callbacks_at_this_moment_ = 0;
  now_ = timer.key();
  if (++callbacks_at_this_moment_ > 10'000) throw std::logic_error("the loop spins");
  return *timer.mapped().callback.lock();
}

void VirtualLoop::clear() {
  timers_.clear();
  descriptors_.clear();
  is_stopped_ = false;
}

}  // namespace gpuslice::rig
