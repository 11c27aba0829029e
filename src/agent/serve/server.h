// The agent's socket. Nothing here waits for a client, so a slow or silent one delays nobody.
#pragma once

#include <functional>
#include <map>
#include <memory>

#include "agent/event_loop.h"
#include "base/socket.h"
#include "protocol/messages.h"

namespace gpuslice {

// Equal for two paths only if they lead to the same file. Nothing if there is none.
using FileIdentity = std::pair<dev_t, ino_t>;
std::optional<FileIdentity> identity_of(const std::string& path);

class Server;

// One connection, from its call to its reply. Once it has closed, anything said to it is dropped.
class Caller {
 public:
  Caller(Server& server, Fd socket);

  const Peer& peer() const { return peer_; }
  bool is_connected() const { return bool(socket_); }
  void on_hang_up(std::function<void()> callback) { on_hang_up_ = std::move(callback); }

  void tell(const protocol::Waiting& waiting);
  void reply(const protocol::Reply& reply);
  void fail(const Error& error) { reply(protocol::Failure::from(error)); }

 private:
  friend class Server;

  static constexpr uid_t kUnidentified = -1;

  void receive();
  void flush();
  void give_up_after(Milliseconds patience);
  void close();

  Server& server_;
  Fd socket_;
  Peer peer_{0, kUnidentified, 0};
  std::string received_;
  std::string unsent_;
  bool has_called_ = false;
  bool has_reply_ = false;
  std::function<void()> on_hang_up_;
  Watch io_;
  Watch timer_;
};

using CallerPtr = std::shared_ptr<Caller>;

class Server {
 public:
  // For a client to send its call, or to read its reply.
  static constexpr Milliseconds kPatience = 10s;
  // Connections of one user that are not waiting in the queue.
  static constexpr std::size_t kMostConnections = 512;

  // An exception from `handle` becomes the reply. `on_close` follows each connection's end.
  using Handler = std::function<void(const CallerPtr&, const protocol::Call&)>;
  Server(EventLoop& loop, const std::string& path, bool for_all_users, Handler handle,
         std::function<std::size_t(uid_t)> queued_for, std::function<void()> on_close);

  bool is_idle() const { return callers_.empty(); }
  bool has_its_socket() const { return identity_of(path_) == socket_file_; }
  void bind();
  void stop_listening();

 private:
  friend class Caller;

  void listen();
  void accept_some();
  void await_first_word(Caller& caller);
  void admit(Caller& caller, const Peer& peer);
  bool count_in(Caller& caller);
  void count_out(const Caller& caller);
  void forget(Caller& caller);

  EventLoop& loop_;
  std::string path_;
  std::optional<FileIdentity> socket_file_;
  bool for_all_users_;
  Handler handle_;
  std::function<std::size_t(uid_t)> queued_for_;
  std::function<void()> on_close_;
  Fd listener_;
  Watch listening_;
  std::map<Caller*, CallerPtr> callers_;
  std::map<uid_t, std::size_t> connections_;
};

}  // namespace gpuslice
