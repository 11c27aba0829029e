#include "agent/asio_loop.h"

#include <asio/executor_work_guard.hpp>
#include <asio/io_context.hpp>
#include <asio/posix/stream_descriptor.hpp>
#include <asio/post.hpp>
#include <asio/signal_set.hpp>
#include <asio/steady_timer.hpp>
#include <thread>

namespace gpuslice {

struct AsioLoop::Context {
  asio::io_context io{1};
};

namespace {

using Descriptor = asio::posix::stream_descriptor;

void call_and_log(const Callback& callback) { log_failure(failure_of(callback)); }

template <typename Source>
struct Registration {
  Source source;
  Callback callback;

  ~Registration() {
    if constexpr (std::is_same_v<Source, Descriptor>) source.release();  // It is not ours to close.
  }
};

// Waits, calls back and, unless the Watch has gone meanwhile, waits again. A wait that the kernel
// refused counts as a false alarm, or one shortage would end the Watch for good.
template <typename Source, typename... Event>
void repeat(const std::shared_ptr<Registration<Source>>& registration, Event... event) {
  registration->source.async_wait(
      event..., [weak = std::weak_ptr(registration), event...](auto...) {
        if (weak.expired()) return;
        const Callback callback = weak.lock()->callback;  // a copy, so that it can end the Watch
        call_and_log(callback);
        if (const auto kept = weak.lock()) repeat(kept, event...);
      });
}

// Asio does not check that epoll took the descriptors behind its timers, signals and wake-ups, and
// those would then never come. So errno has to tell.
template <typename Source, typename Argument>
auto make_registration(asio::io_context& io, Argument argument, Callback callback) {
  try {
    errno = 0;
    std::shared_ptr<Registration<Source>> made(
        new Registration<Source>{Source(io, argument), std::move(callback)});
    if (errno == ENOMEM || errno == ENOSPC) throw_errno("wait for", "events");
    return made;
  } catch (const std::system_error& error) {
    throw_errno("wait for", "events", error.code().value());
  }
}

}  // namespace

AsioLoop::AsioLoop() : context_(std::make_unique<Context>()) {
  make_registration<asio::steady_timer>(context_->io, Moment(), nullptr);  // It sets up epoll.
}

AsioLoop::~AsioLoop() = default;

Watch AsioLoop::when_readable(int fd, Callback callback) {
  const auto watch = make_registration<Descriptor>(context_->io, fd, std::move(callback));
  repeat(watch, Descriptor::wait_read);
  return watch;
}

Watch AsioLoop::when_writable(int fd, Callback callback) {
  const auto watch = make_registration<Descriptor>(context_->io, fd, std::move(callback));
  repeat(watch, Descriptor::wait_write);
  return watch;
}

Watch AsioLoop::on_signal(int number, Callback callback) {
  const auto watch = make_registration<asio::signal_set>(context_->io, number, std::move(callback));
  repeat(watch);
  return watch;
}

Watch AsioLoop::at(Moment moment, Callback callback) {
  const auto timer = std::make_shared<asio::steady_timer>(context_->io, moment);
  timer->async_wait(
      [weak = std::weak_ptr(timer), callback = std::move(callback)](asio::error_code error) {
        if (!error && !weak.expired()) call_and_log(callback);
      });
  return timer;
}

void AsioLoop::post(Callback callback) {
  asio::post(context_->io, [callback = std::move(callback)] { call_and_log(callback); });
}

void AsioLoop::in_background(Callback work, Completion done) {
  const auto report = [this, done = std::move(done)](const Failure& failure) {
    post([done, failure] { done(failure); });
  };
  try {
    std::thread([work = std::move(work), report] { report(failure_of(work)); }).detach();
  } catch (const std::system_error& error) {
    report(Error(Code::kSystem, fmt::format("cannot start a thread: {}", error.what()),
                 "try again when fewer processes are running"));
  }
}

void AsioLoop::run() {
  const auto keep_running = asio::make_work_guard(context_->io);
  context_->io.run();
}

void AsioLoop::stop() { context_->io.stop(); }

}  // namespace gpuslice
