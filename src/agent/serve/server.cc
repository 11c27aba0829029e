#include "agent/serve/server.h"

#include <sys/socket.h>
#include <sys/stat.h>

#include <array>

#include "protocol/json.h"

namespace gpuslice {

std::optional<FileIdentity> identity_of(const std::string& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) return std::nullopt;
  return FileIdentity(status.st_dev, status.st_ino);
}

Caller::Caller(Server& server, Fd socket) : server_(server), socket_(std::move(socket)) {}

void Caller::receive() {
  const CallerPtr self = server_.callers_.at(this);
  std::array<char, protocol::kMaxCallSize> buffer;
  const ssize_t count = recv(socket_.get(), buffer.data(), buffer.size(), 0);
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
  if (count <= 0 || has_called_) return close();  // A connection carries one call.
  received_.append(buffer.data(), count);
  const std::size_t end = received_.find('\n');
  if (std::min(end, received_.size()) >= protocol::kMaxCallSize) {
    return fail(
        Error(Code::kInvalid, fmt::format("a call is at most {} bytes", protocol::kMaxCallSize)));
  }
  if (end == std::string::npos) return;
  has_called_ = true;
  timer_.reset();
  std::string line;
  line.swap(received_);  // A queued request should not keep its buffer.
  line.resize(end);
  try {
    server_.handle_(self, protocol::decode<protocol::Call>(line));
  } catch (const Error& error) {
    fail(error);
  } catch (const std::exception& error) {
    fail(Error(Code::kSystem, error.what()));
  }
}

void Caller::tell(const protocol::Waiting& waiting) {
  if (!socket_ || has_reply_) return;
  // Whatever the socket does not take goes out with the reply.
  unsent_ += protocol::encode<protocol::Reply>(waiting);
  const ssize_t count = send(socket_.get(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
  unsent_.erase(0, std::max<ssize_t>(count, 0));
  unsent_.shrink_to_fit();
}

void Caller::reply(const protocol::Reply& reply) {
  if (!socket_ || has_reply_) return;
  has_reply_ = true;
  on_hang_up_ = nullptr;
  io_.reset();
  unsent_ += protocol::encode(reply);
  flush();
}

void Caller::flush() {
  const ssize_t count = send(socket_.get(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
  if (count == std::ssize(unsent_) || (count < 0 && errno != EAGAIN && errno != EINTR)) {
    return close();
  }
  unsent_.erase(0, std::max<ssize_t>(count, 0));
  if (io_) return;
  io_ = server_.loop_.when_writable(socket_.get(), [this] { flush(); });
  give_up_after(Server::kPatience);
}

void Caller::give_up_after(Milliseconds patience) {
  timer_ = server_.loop_.after(patience, [this] { close(); });
}

void Caller::close() {
  const CallerPtr self = server_.callers_.at(this);
  io_.reset();
  timer_.reset();
  socket_ = Fd();
  server_.forget(*this);
  if (on_hang_up_) std::exchange(on_hang_up_, nullptr)();
}

Server::Server(EventLoop& loop, const std::string& path, bool for_all_users, Handler handle,
               std::function<std::size_t(uid_t)> queued_for, std::function<void()> on_close)
    : loop_(loop),
      path_(path),
      for_all_users_(for_all_users),
      handle_(std::move(handle)),
      queued_for_(std::move(queued_for)),
      on_close_(std::move(on_close)) {
  bind();
}

void Server::bind() {
  stop_listening();
  listener_ = listen_at(path_, for_all_users_ ? 0666 : 0600);
  socket_file_ = identity_of(path_);
  listen();
}

void Server::listen() {
  listening_ = loop_.when_readable(listener_.get(), [this] { accept_some(); });
}

void Server::stop_listening() {
  listening_.reset();
  listener_ = Fd();
}

void Server::accept_some() {
  constexpr int kBatch = 64;  // Then others get a turn, however fast somebody connects.
  for (int i = 0; i < kBatch && listener_; ++i) {
    Fd socket = accept_from(listener_.get());
    if (!socket) {
      if (errno == EMFILE || errno == ENFILE) listening_ = loop_.after(100ms, [this] { listen(); });
      return;
    }
    const std::optional<Peer> peer = peer_of(socket.get());
    const auto caller = std::make_shared<Caller>(*this, std::move(socket));
    callers_[caller.get()] = caller;
    caller->give_up_after(kPatience);
    peer ? admit(*caller, *peer) : await_first_word(*caller);
  }
}

// The kernel has not named the peer, but it will name the sender of the call.
void Server::await_first_word(Caller& caller) {
  if (!count_in(caller)) return;
  pass_credentials(caller.socket_.get());
  caller.io_ = loop_.when_readable(caller.socket_.get(), [this, &caller] {
    if (!Deadline(0ms).wait_for(caller.socket_.get(), POLLIN)) return;  // a false alarm
    const CallerPtr keep = callers_.at(&caller);
    const std::optional<Peer> sender = sender_on(caller.socket_.get());
    if (!sender) {
      return caller.fail(Error(
          Code::kDenied, "this kernel does not tell the agent who is calling",
          "use the agent's own release of gpuslice, or a gVisor from November 2025 or later"));
    }
    caller.io_.reset();
    count_out(caller);
    admit(caller, *sender);
  });
}

void Server::admit(Caller& caller, const Peer& peer) {
  caller.peer_ = peer;
  if (!count_in(caller)) return;
  if (!for_all_users_ && peer.uid != geteuid() && peer.uid != 0) {
    return caller.fail(Error(Code::kDenied, "this agent serves only the user who started it"));
  }
  caller.io_ = loop_.when_readable(caller.socket_.get(), [&caller] { caller.receive(); });
  caller.receive();  // The call is usually there already.
}

// False if the caller has been turned away.
bool Server::count_in(Caller& caller) {
  const uid_t uid = caller.peer().uid;
  if (++connections_[uid] <= kMostConnections + queued_for_(uid)) return true;
  caller.fail(
      Error(Code::kUnavailable,
            fmt::format("user {} has over {} connections to the agent", uid, kMostConnections),
            "try again when some have ended"));
  return false;
}

void Server::count_out(const Caller& caller) {
  if (--connections_[caller.peer().uid] == 0) connections_.erase(caller.peer().uid);
}

void Server::forget(Caller& caller) {
  count_out(caller);
  callers_.erase(&caller);
  on_close_();
}

}  // namespace gpuslice
