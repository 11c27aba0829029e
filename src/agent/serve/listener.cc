#include "agent/serve/listener.h"

#include "base/socket.h"

namespace gpuslice {

Listener::Listener(Loop& loop, Fd socket, OnConnection on_connection)
    : loop_(loop),
      socket_(std::move(socket)),
      on_connection_(std::move(on_connection)),
      watch_(loop_.when_readable(socket_.get(), [this] { accept_some(); })) {}

Listener::Listener(Loop& loop, const std::string& path, mode_t mode, OnConnection on_connection)
    : Listener(loop, listen_at(path, mode), std::move(on_connection)) {
  file_ = identity_of(path);
}

void Listener::accept_some() {
  constexpr int kBatch = 64;  // Then others get a turn, however fast somebody connects.
  const std::weak_ptr<void> alive = watch_;  // A connection can lead to this listener's end.
  const OnConnection on_connection = on_connection_;
  for (int i = 0; i < kBatch && !alive.expired(); ++i) {
    Fd connection = accept_from(socket_.get());
    if (!connection) return is_shortage(errno) ? pause() : void();
    on_connection(std::move(connection));
  }
}

void Listener::pause() {
  watch_ = loop_.after(100ms, [this] {
    pause();  // again, unless the next line succeeds
    watch_ = loop_.when_readable(socket_.get(), [this] { accept_some(); });
  });
}

}  // namespace gpuslice
