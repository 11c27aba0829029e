// Streams. Most work gets its place on the Engine as it is submitted. Work that must wait for the
// host or for another GPU cannot, so a thread then feeds that stream until it has caught up.
#pragma once

#include <deque>
#include <functional>
#include <variant>

#include "cuda/context.h"
#include "cuda/engine.h"

namespace sim::cuda {

namespace work {

struct Run {
  Nanos length = 0;
  bool unknown = false;  // The kernel might have written anywhere.
};
// Reads or writes memory, in no time.
struct Access {
  uint8_t node_kind;  // What it is in a graph.
  std::function<void()> apply;
};
// Holds the stream back until memory has a wanted value.
struct Poll {
  std::function<bool()> satisfied;
};
// A kernel that spins until `ranks` kernels, in any processes, have started on its channel.
struct Meet {
  uint8_t channel;
  uint32_t ranks;
};
// A kernel that uses a bad address.
struct Fault {};
struct Host {
  std::function<void()> function;
};
struct Place {
  std::shared_ptr<Mark> mark;
  bool stamped = false;  // By the GPU, so only in the process's turn.
};
struct Await {
  std::shared_ptr<Mark> mark;
};

}  // namespace work

using Work = std::variant<work::Run, work::Access, work::Poll, work::Meet, work::Fault, work::Host,
                          work::Place, work::Await>;

struct Capture;
struct Node;

struct Stream : Object, std::enable_shared_from_this<Stream> {
  int gpu = 0;
  bool blocking = true;  // Whether it and the legacy stream wait for each other.
  bool legacy = false, destroyed = false;
  int priority = 0;
  uint64_t id = 0;

  Position tail = 0;
  std::deque<Position> in_flight;
  std::deque<Work> backlog;  // Its front is what the feeding thread is doing.

  std::shared_ptr<Capture> capture;
  std::vector<Node*> captured_tail;
};

Stream& add_stream(Context& context, bool legacy);
// The handle is not null. Fails if the stream's context cannot be used.
Stream& find_stream(Handle handle);

// Captures the work, or queues it after all that it must follow. Blocks while the stream is full.
void submit(Stream& stream, const Work& work);

bool reached(const Mark& mark);
// These let go of the lock while they wait.
void wait_for(const Mark& mark);
void finish_work(Stream& stream);
void finish_work(Context& context);
void synchronize(Context& context);
void close_streams(Context& context);

}  // namespace sim::cuda
