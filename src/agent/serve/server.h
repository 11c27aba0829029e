// The agent's socket. Nothing here waits for a client, so a slow or silent one delays nobody.
#pragma once

#include <map>

#include "agent/serve/caller.h"
#include "agent/serve/listener.h"

namespace gpuslice {

class Server {
 public:
  // For a client to send its call, or to read its reply.
  static constexpr Milliseconds kTimeout = 10s;
  // Connections of one user that are not waiting in the queue.
  static constexpr std::size_t kMostConnections = 512;

  // An exception from `handle` becomes the reply. `on_close` follows each connection's end.
  using Handler = std::function<void(const CallerPtr&, const protocol::Call&)>;
  Server(Loop& loop, std::string path, bool for_all_users, Handler handle,
         std::function<std::size_t(uid_t)> queued_for, Callback on_close);

  bool is_idle() const { return clients_.empty(); }
  void restore();  // Listens, unless it does already at a socket that is still there.
  void stop_listening() { listener_.reset(); }

 private:
  class Client;

  void greet(Fd socket);
  void await_first_word(Client& client);
  void admit(Client& client, const Peer& peer);
  void count(Client& client, const Peer& peer);
  void forget(Client& client);

  Loop& loop_;
  std::string path_;
  bool for_all_users_;
  Handler handle_;
  std::function<std::size_t(uid_t)> queued_for_;
  Callback on_close_;
  std::optional<Listener> listener_;
  std::map<Client*, std::shared_ptr<Client>> clients_;
  std::map<uid_t, std::size_t> connections_;
};

}  // namespace gpuslice
