#include "cuda/stream.h"

#include <sys/prctl.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include "cuda/capture.h"
#include "cuda/contents.h"
#include "cuda/cost.h"
#include "cuda/memory.h"

namespace sim::cuda {
namespace {

constexpr size_t kQueueDepth = 1024;
constexpr Nanos kLongestSleep = 10 * kMillisecond;  // A neighbour's death brings no wake-up call.
constexpr Nanos kMeetingStep = 200'000;
constexpr Nanos kPollingStep = 200'000;
constexpr int kHighestPriority = -5;
constexpr uint64_t kPageFaultXid = 31;

void wait_until(int gpu, Position position) {
  Mark mark(gpu);
  mark.position = position;
  wait_for(mark);
}

void run_to_end(Stream& stream, Nanos length) {
  wait_until(stream.gpu, stream.tail = Engine::of(stream.gpu).run(stream.tail, length));
}

void perform(Stream& stream, const work::Run& run) {
  if (run.unknown) contents::forget();
  if (run.length > 0) {
    stream.in_flight.push_back(stream.tail = Engine::of(stream.gpu).run(stream.tail, run.length));
  }
}

void perform(Stream& /*stream*/, const work::Access& access) { access.apply(); }

void perform(Stream& stream, const work::Poll& poll) {
  while (!poll.satisfied()) {
    require_health(stream.gpu);
    process().changed.wait_for(process().mutex, std::chrono::nanoseconds(kPollingStep));
  }
}

void perform(Stream& stream, const work::Meet& meet) {
  run_to_end(stream, 1);
  std::atomic<uint64_t>& arrivals = process().machine.arrivals[meet.channel];
  const uint64_t everyone = round_up(++arrivals, meet.ranks);
  while (arrivals < everyone) run_to_end(stream, kMeetingStep);
}

void perform(Stream& stream, const work::Fault&) {
  run_to_end(stream, 1);
  Process& self = process();
  self.machine.raise_xid(stream.gpu, kPageFaultXid);
  if (self.account.parent != 0) self.machine.fault_server(self.account.parent, stream.gpu);
  self.account.error = kGpuFaultError;
  self.machine.cancel_work(self.id());
}

void perform(Stream& stream, const work::Host& host) {
  wait_until(stream.gpu, stream.tail);
  process().mutex.unlock();
  in_host_function = true;
  host.function();
  in_host_function = false;
  process().mutex.lock();
}

void perform(Stream& stream, const work::Place& place) {
  if (place.stamped) {
    stream.tail = Engine::of(stream.gpu).run(stream.tail, 1);
    Engine::of(stream.gpu).stamp(place.mark, stream.tail);
  }
  place.mark->position = stream.tail;
}

void perform(Stream& stream, const work::Await& await) {
  const Mark& mark = *await.mark;
  if (mark.gpu == stream.gpu && mark.position) {
    stream.tail = std::max(stream.tail, *mark.position);
  } else {
    wait_for(mark);
  }
}

void perform_any(Stream& stream, const Work& work) {
  std::visit([&](const auto& step) { perform(stream, step); }, work);
}

bool would_block(const Stream& stream, const Work& work) {
  if (const auto* await = std::get_if<work::Await>(&work)) {
    const bool on_same_clock = await->mark->gpu == stream.gpu && await->mark->position;
    return !on_same_clock && !reached(*await->mark);
  }
  return !std::holds_alternative<work::Run>(work) && !std::holds_alternative<work::Place>(work) &&
         !std::holds_alternative<work::Access>(work);
}

void feed(const std::shared_ptr<Stream>& stream) {
  const std::lock_guard lock(process().mutex);
  try {
    for (; !stream->backlog.empty(); stream->backlog.pop_front()) {
      perform_any(*stream, stream->backlog.front());
      process().changed.notify_all();
    }
  } catch (const Failure&) {
    stream->backlog.clear();  // The error is sticky, so whoever waits will meet it too.
  }
  --process().account.backlogs;
}

void enqueue(Stream& stream, const Work& work) {
  if (stream.backlog.empty() && !would_block(stream, work)) return perform_any(stream, work);
  stream.backlog.push_back(work);
  if (stream.backlog.size() > 1) return;
  ++process().account.backlogs;
  sigset_t all, original;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &original);
  std::thread(feed, stream.shared_from_this()).detach();
  pthread_sigmask(SIG_SETMASK, &original, nullptr);
}

std::shared_ptr<Mark> mark_end(Stream& stream) {
  auto mark = std::make_shared<Mark>(stream.gpu);
  enqueue(stream, work::Place{mark});
  return mark;
}

bool idle(const Stream& stream) {
  return stream.backlog.empty() && Engine::of(stream.gpu).reached(stream.tail);
}

void follow(Stream& stream, Stream& leader) {
  if (stream.backlog.empty() && leader.backlog.empty()) {
    stream.tail = std::max(stream.tail, leader.tail);
  } else {
    enqueue(stream, work::Await{mark_end(leader)});
  }
}

void follow_implicitly(Stream& stream) {
  const auto& streams = stream.context->live->streams;
  if (!stream.legacy && stream.blocking) follow(stream, *streams.front());
  if (!stream.legacy) return;
  for (const auto& other : std::span(streams).subspan(1)) {
    if (other->blocking) follow(stream, *other);
  }
}

// For the calls that look at a stream's progress.
Stream& observable_stream(Handle handle) {
  Stream& stream = find_stream(handle);
  if (stream.capture) invalidate(*stream.capture, kCaptureUnsupported);
  capturing_graph(stream);
  forbid_during_capture();
  if (stream.legacy) follow_implicitly(stream);
  return stream;
}

}  // namespace

Stream& add_stream(Context& context, bool legacy) {
  static uint64_t count = 0;
  std::erase_if(context.live->streams,
                [](const auto& old) { return old->destroyed && idle(*old); });
  Stream& stream = *context.live->streams.emplace_back(std::make_shared<Stream>());
  stream.context = &context;
  stream.gpu = context.gpu;
  stream.legacy = legacy;
  stream.id = ++count;
  return stream;
}

Stream& find_stream(Handle handle) {
  if (handle == kLegacyStream) return *context_on_top().live->streams.front();
  if (handle == kPerThreadStream) {
    Context& context = context_on_top();
    Stream*& own = context.live->thread_streams[thread_serial()];
    if (own == nullptr) own = &add_stream(context, false);
    return *own;
  }
  auto& stream = find<Stream>(handle);
  require_health(stream.gpu);
  return stream;
}

void submit(Stream& stream, const Work& work) {
  if (Graph* graph = capturing_graph(stream)) {
    append_captured(stream, *graph, work_node(work));
    return;
  }
  follow_implicitly(stream);
  enqueue(stream, work);
  if (stream.in_flight.size() <= kQueueDepth) return;
  const Position oldest = stream.in_flight.front();
  stream.in_flight.pop_front();
  wait_until(stream.gpu, oldest);
}

bool reached(const Mark& mark) {
  const bool done = mark.position && Engine::of(mark.gpu).reached(*mark.position);
  require_health(mark.gpu);  // Afterwards, since work that was cancelled looks finished.
  return done;
}

void wait_for(const Mark& mark) {
  while (!reached(mark)) {
    const Nanos wait = mark.position
                           ? Engine::of(mark.gpu).time_until(*mark.position, kLongestSleep)
                           : kLongestSleep;
    if (wait <= 0 && !process().account.hung) continue;
    // The real driver spins, so it is not late by the 50 microseconds that Linux allows itself.
    const int slack = prctl(PR_GET_TIMERSLACK);
    prctl(PR_SET_TIMERSLACK, 1);
    process().changed.wait_for(process().mutex,
                               std::chrono::nanoseconds(wait > 0 ? wait : kLongestSleep));
    prctl(PR_SET_TIMERSLACK, slack);
  }
}

void finish_work(Stream& stream) { wait_for(*mark_end(stream)); }

void finish_work(Context& context) {
  std::vector<std::shared_ptr<Mark>> ends;
  for (const auto& stream : context.live->streams) {
    if (!idle(*stream)) ends.push_back(mark_end(*stream));
  }
  for (const auto& end : ends) wait_for(*end);
}

void synchronize(Context& context) {
  for (const auto& stream : context.live->streams) {
    if (stream->capture) invalidate(*stream->capture, kCaptureUnsupported);
  }
  finish_work(context);
  require_health(context.gpu);
  trim_pools();
}

void close_streams(Context& context) {
  for (const auto& stream : context.live->streams) {
    if (stream->capture) end_capture(stream->capture);
  }
  try {
    finish_work(context);
  } catch (const Failure&) {
    return;  // A context that has failed can still be destroyed.
  }
}

ENTRY(cuStreamCreateWithPriority, 5050, (Handle * out, unsigned flags, int priority)) {
  return report(out, [&] {
    require(flags <= 1);
    Stream& stream = add_stream(context_on_top(), false);
    stream.blocking = flags == 0;
    stream.priority = std::clamp(priority, kHighestPriority, 0);
    return publish(stream.shared_from_this(), stream.context);
  });
}
ENTRY(cuStreamCreate, 2000, (Handle * out, unsigned flags)) {
  return cuStreamCreateWithPriority(out, flags, 0);
}

ENTRY(cuCtxGetStreamPriorityRange, 5050, (int* lowest, int* highest)) {
  return call([&] {
    current_context();
    if (lowest != nullptr) *lowest = 0;
    if (highest != nullptr) *highest = kHighestPriority;
  });
}

// Its work goes on.
ENTRY(cuStreamDestroy_v2, 4000, (Handle handle)) {
  return call([&] {
    auto& stream = find<Stream>(handle);
    if (stream.capture) end_capture(stream.capture);
    stream.destroyed = true;
    process().objects.erase(handle);
  });
}
ENTRY(cuStreamDestroy, 2000, (Handle handle)) { return cuStreamDestroy_v2(handle); }

STREAM_ENTRY(cuStreamQuery, 2000, 7000, (Handle stream), (stream)) {
  return call([&] {
    spend(cost::kQuery);
    return idle(observable_stream(stream)) ? kSuccess : kNotReady;
  });
}

STREAM_ENTRY(cuStreamSynchronize, 2000, 7000, (Handle stream), (stream)) {
  return call([&] {
    finish_work(observable_stream(stream));
    trim_pools();
  });
}

STREAM_ENTRY(cuStreamGetCtx, 9020, 9020, (Handle stream, Context** out), (stream, out)) {
  return report(out, [&] { return find_stream(stream).context; });
}

STREAM_ENTRY(cuStreamGetCtx_v2, 12050, 12050, (Handle stream, Context** out, Handle* green),
             (stream, out, green)) {
  return report(out, [&] {
    Context& context = *find_stream(stream).context;
    if (green != nullptr) *green = context.green;
    return &context.owner();
  });
}

STREAM_ENTRY(cuStreamGetDevice, 12080, 12080, (Handle stream, int* out), (stream, out)) {
  return report(out, [&] { return process().ordinal(find_stream(stream).gpu); });
}

STREAM_ENTRY(cuStreamGetFlags, 5050, 7000, (Handle stream, unsigned* out), (stream, out)) {
  return report(out, [&] { return find_stream(stream).blocking ? 0 : 1; });
}

STREAM_ENTRY(cuStreamGetPriority, 5050, 7000, (Handle stream, int* out), (stream, out)) {
  return report(out, [&] { return find_stream(stream).priority; });
}

STREAM_ENTRY(cuStreamGetId, 12000, 12000, (Handle stream, uint64_t* out), (stream, out)) {
  return report(out, [&] { return find_stream(stream).id; });
}

STREAM_ENTRY(cuLaunchHostFunc, 10000, 10000, (Handle stream, HostFunction function, void* data),
             (stream, function, data)) {
  return call([&] {
    require(function != nullptr);
    submit(find_stream(stream), work::Host{[=] { function(data); }});
  });
}

STREAM_ENTRY(cuLaunchHostFunc_v2, 13010, 13010,
             (Handle stream, HostFunction function, void* data, unsigned mode),
             (stream, function, data, mode)) {
  return mode <= 1 ? cuLaunchHostFunc(stream, function, data) : kInvalidValue;
}

using Callback = void (*)(Handle stream, Result status, void* data);

STREAM_ENTRY(cuStreamAddCallback, 5000, 7000,
             (Handle stream, Callback callback, void* data, unsigned flags),
             (stream, callback, data, flags)) {
  return call([&] {
    require(callback != nullptr && flags == 0);
    Stream& target = find_stream(stream);
    if (target.capture) invalidate(*target.capture, kCaptureUnsupported);
    submit(target, work::Host{[=] { callback(stream, kSuccess, data); }});
  });
}

}  // namespace sim::cuda
