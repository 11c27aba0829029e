#include "cuda/engine.h"

#include <algorithm>

#include "cuda/process.h"

namespace sim::cuda {

Engine& Engine::of(int gpu) {
  static std::array<Engine*, kMaxDevices> engines;
  if (engines[gpu] == nullptr) engines[gpu] = new Engine(gpu);
  return *engines[gpu];
}

Engine::Engine(int gpu) : gpu_(gpu), schedule_(process().machine.gpus[gpu].history) {}

void Engine::update() {
  const AccountId self = process().id();
  const auto stamp_through = [&](Position last, auto time_at) {
    while (!unstamped_.empty() && unstamped_.begin()->first <= last) {
      const auto entry = unstamped_.extract(unstamped_.begin());
      entry.mapped()->time = time_at(entry.key());
    }
  };
  const auto on_run = [&](const Schedule::Queue& queue, Nanos start, Nanos length) {
    if (queue.account != self) return;
    stamp_through(queue.served + length,
                  [&](Position at) { return start + std::max<Nanos>(at - queue.served, 0); });
  };
  schedule_.follow(unstamped_.empty() ? Schedule::Observer() : std::cref(on_run));
  served_ = std::max(served_, schedule_.served(self).value_or(demand_));
  // Any that are left were reached longer ago than the history goes back.
  stamp_through(served_, [&](Position) { return schedule_.time(); });
}

Position Engine::run(Position after, Nanos length) {
  Process& self = process();
  const AccountId server = self.account.parent;
  while (true) {
    update();
    const Position end = std::max(after, served_) + length;
    if (end <= demand_) return end;
    const Schedule::Queue queue{self.id(), server != 0 ? server : self.id(), served_, end};
    if (!schedule_.submit(queue, self.machine.get(Knob::time_slice, gpu_))) continue;
    self.account.gpus[gpu_].gpu_time = demand_ = end;
    return end;
  }
}

bool Engine::reached(Position position) {
  if (position > served_) update();
  return position <= served_ && !process().account.hung;
}

Nanos Engine::time_until(Position position, Nanos horizon) const {
  Nanos arrival = schedule_.time() + horizon;
  Schedule(schedule_).run_until(arrival,
                                [&](const Schedule::Queue& queue, Nanos start, Nanos length) {
                                  if (queue.account == process().id() && queue.served < position &&
                                      position <= queue.served + length) {
                                    arrival = start + position - queue.served;
                                  }
                                });
  return arrival - now();
}

}  // namespace sim::cuda
