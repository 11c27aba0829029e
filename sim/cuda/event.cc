#include <cstdio>
#include <cstdlib>

#include "cuda/capture.h"
#include "cuda/cost.h"
#include "cuda/memory.h"

namespace sim::cuda {
namespace {

constexpr unsigned kDisableTiming = 0x2, kInterprocess = 0x4;
constexpr uint64_t kSharedEventMagic = 0x746e657665;

struct Event : Object {
  bool timed = true, shareable = false;
  std::shared_ptr<Mark> mark;  // Of the latest record, unless that was captured.
  std::shared_ptr<Capture> capture;
  std::vector<Node*> captured_tail;
};

// A handle is a pointer, which the real driver follows. NVIDIA calls the result undefined.
Event& find_event(Handle handle) {
  if (handle != nullptr && try_find<Event>(handle) == nullptr) {
    std::fputs("gpuslice-sim: an event was used after it, or its context, was destroyed\n", stderr);
    std::abort();
  }
  return find<Event>(handle);
}

// For the calls that look at an event's progress.
Event& observable_event(Handle handle) {
  auto& event = find_event(handle);
  if (event.capture) invalidate(*event.capture, kCapturedEvent);
  return event;
}

}  // namespace

ENTRY(cuEventCreate, 2000, (Handle * out, unsigned flags)) {
  return report(out, [&] {
    spend(cost::kEventCreate);
    require(flags < 8);
    const auto event = std::make_shared<Event>();
    event->timed = (flags & kDisableTiming) == 0;
    event->shareable = (flags & kInterprocess) != 0;
    return publish(event, &context_on_top());
  });
}

ENTRY(cuIpcGetEventHandle, 4010, (SharedPointer * out, Handle event)) {
  return report(out, [&] {
    require(find_event(event).shareable && !find_event(event).timed, kInvalidHandle);
    process().account.has_exported = true;
    return SharedPointer{kSharedEventMagic, process().id()};
  });
}

// The two events are not joined: to the process that opens one, it is always complete.
ENTRY(cuIpcOpenEventHandle, 4010, (Handle * out, SharedPointer shared)) {
  if (shared.magic != kSharedEventMagic) return kInvalidValue;
  return cuEventCreate(out, kDisableTiming | kInterprocess);
}

ENTRY(cuEventDestroy_v2, 4000, (Handle event)) {
  return call([&] { process().objects.erase(&find_event(event)); });
}
ENTRY(cuEventDestroy, 2000, (Handle event)) { return cuEventDestroy_v2(event); }

STREAM_ENTRY(cuEventRecord, 2000, 7000, (Handle handle, Handle stream), (handle, stream)) {
  return call([&] {
    Stream& target = find_stream(stream);
    auto& event = find_event(handle);
    require(event.context == target.context, kInvalidHandle);
    spend(event.timed ? cost::kTimedRecord : cost::kUntimedRecord);
    const bool captured = capturing_graph(target) != nullptr;
    event.capture = target.capture;
    event.captured_tail = target.captured_tail;
    event.mark = captured ? nullptr : std::make_shared<Mark>(target.gpu);
    if (!captured) submit(target, work::Place{event.mark, true});
  });
}

STREAM_ENTRY(cuEventRecordWithFlags, 11010, 11010, (Handle event, Handle stream, unsigned flags),
             (event, stream, flags)) {
  return flags == 0 ? cuEventRecord(event, stream) : kNotSupported;
}

ENTRY(cuEventQuery, 2000, (Handle handle)) {
  return call([&] {
    spend(cost::kQuery);
    const Event& event = observable_event(handle);
    forbid_during_capture();
    return !event.mark || reached(*event.mark) ? kSuccess : kNotReady;
  });
}

ENTRY(cuEventSynchronize, 2000, (Handle handle)) {
  return call([&] {
    const auto mark = observable_event(handle).mark;
    forbid_during_capture();
    if (mark) wait_for(*mark);
    trim_pools();
  });
}

ENTRY(cuEventElapsedTime, 2000, (float* milliseconds, Handle first, Handle second)) {
  return call([&] {
    spend(cost::kElapsedTime);
    const Event& start = observable_event(first);
    const Event& end = observable_event(second);
    require(start.mark && end.mark && start.timed && end.timed && start.context == end.context,
            kInvalidHandle);
    if (!reached(*start.mark) || !reached(*end.mark)) return kNotReady;
    at(milliseconds) =
        static_cast<float>(static_cast<double>(end.mark->time - start.mark->time) / kMillisecond);
    return kSuccess;
  });
}
ENTRY(cuEventElapsedTime_v2, 12080, (float* milliseconds, Handle start, Handle end)) {
  return cuEventElapsedTime(milliseconds, start, end);
}

STREAM_ENTRY(cuStreamWaitEvent, 3020, 7000, (Handle stream, Handle handle, unsigned flags),
             (stream, handle, flags)) {
  return call([&] {
    Stream& target = find_stream(stream);
    const auto& event = find_event(handle);
    require(flags == 0, kNotSupported);
    if (event.capture) return join_capture(target, event.capture, event.captured_tail);
    if (!event.mark) return;
    if (target.capture) invalidate(*target.capture, kCaptureIsolation);
    submit(target, work::Await{event.mark});
  });
}

}  // namespace sim::cuda
