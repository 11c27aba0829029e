#include "agent/serve/server.h"

#include <sys/socket.h>

#include <array>

#include "protocol/json.h"

namespace gpuslice {
namespace {

constexpr Peer kUnidentified{0, static_cast<uid_t>(-1), 0};

bool may_try_again(int error) { return error == EAGAIN || error == EINTR || is_shortage(error); }

}  // namespace

// One connection, from its call to its reply.
class Server::Client final : public Caller {
 public:
  Client(Server& server, Fd socket) : server_(server), socket_(std::move(socket)) {}

  const Peer& peer() const override { return peer_; }
  bool is_connected() const override { return bool(socket_); }
  void on_hang_up(Callback callback) override { on_hang_up_ = std::move(callback); }
  void tell(const protocol::Waiting& waiting) override;
  void reply(const protocol::Reply& reply) override;

 private:
  friend class Server;

  void receive();
  void flush();
  void start_timeout();
  void close();

  // What `work` throws becomes the reply.
  template <typename Work>
  void attempt(const Work& work) {
    const CallerPtr keep = server_.clients_.at(this);
    if (const Failure failure = failure_of(work)) fail(*failure);
  }

  Server& server_;
  Fd socket_;
  Peer peer_ = kUnidentified;
  std::string received_;
  std::string unsent_;
  bool has_called_ = false;
  bool has_reply_ = false;
  Callback on_hang_up_;
  Watch io_;
  Watch timer_;
};

void Server::Client::receive() {
  std::array<char, protocol::kMaxCallSize> buffer;
  const ssize_t count = recv(socket_.get(), buffer.data(), buffer.size(), 0);
  if (count < 0 && may_try_again(errno)) return;
  if (count <= 0 || has_called_) return close();  // A connection carries one call.
  received_.append(buffer.data(), count);
  const std::size_t end = received_.find('\n');
  if (std::min(end, received_.size()) >= protocol::kMaxCallSize) {
    throw Error(Code::kInvalid, fmt::format("a call is at most {} bytes", protocol::kMaxCallSize));
  }
  if (end == std::string::npos) return;
  has_called_ = true;
  timer_.reset();
  std::string line;
  line.swap(received_);  // A queued request should not keep its buffer.
  line.resize(end);
  server_.handle_(CallerPtr(server_.clients_.at(this)), protocol::decode<protocol::Call>(line));
}

void Server::Client::tell(const protocol::Waiting& waiting) {
  if (!socket_ || has_reply_) return;
  // Whatever the socket does not take goes out with the reply.
  unsent_ += protocol::encode<protocol::Reply>(waiting);
  const ssize_t count = send(socket_.get(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
  unsent_.erase(0, std::max<ssize_t>(count, 0));
  unsent_.shrink_to_fit();
}

void Server::Client::reply(const protocol::Reply& reply) {
  if (!socket_ || has_reply_) return;
  has_reply_ = true;
  on_hang_up_ = nullptr;
  io_.reset();
  unsent_ += protocol::encode(reply);
  flush();
}

void Server::Client::flush() {
  const ssize_t count = send(socket_.get(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
  if (count == std::ssize(unsent_) || (count < 0 && !may_try_again(errno))) return close();
  unsent_.erase(0, std::max<ssize_t>(count, 0));
  if (io_) return;
  start_timeout();
  const auto wait = [this] {
    io_ = server_.loop_.when_writable(socket_.get(), [this] { flush(); });
  };
  if (failure_of(wait)) close();  // The client will ask again.
}

void Server::Client::start_timeout() {
  timer_ = server_.loop_.after(kTimeout, [this] { close(); });
}

void Server::Client::close() {
  const CallerPtr keep = server_.clients_.at(this);
  io_.reset();
  timer_.reset();
  socket_ = Fd();
  server_.forget(*this);
  if (on_hang_up_) std::exchange(on_hang_up_, nullptr)();
}

Server::Server(Loop& loop, std::string path, bool for_all_users, Handler handle,
               std::function<std::size_t(uid_t)> queued_for, Callback on_close)
    : loop_(loop),
      path_(std::move(path)),
      for_all_users_(for_all_users),
      handle_(std::move(handle)),
      queued_for_(std::move(queued_for)),
      on_close_(std::move(on_close)) {}

void Server::restore() {
  if (listener_ && listener_->is_at(path_)) return;
  listener_.emplace(loop_, path_, for_all_users_ ? 0666 : 0600,
                    [this](Fd socket) { greet(std::move(socket)); });
}

void Server::greet(Fd socket) {
  const auto client = std::make_shared<Client>(*this, std::move(socket));
  clients_[client.get()] = client;
  ++connections_[client->peer_.uid];
  client->start_timeout();
  client->attempt([&] {
    const std::optional<Peer> peer = peer_of(client->socket_.get());
    peer ? admit(*client, *peer) : await_first_word(*client);
  });
}

// The kernel has not named the peer, but it will name the sender of the call.
void Server::await_first_word(Client& client) {
  count(client, kUnidentified);
  pass_credentials(client.socket_.get());
  const auto identify = [this, &client] {
    if (!Deadline(0ms).wait_for(client.socket_.get(), POLLIN)) return;  // a false alarm
    const std::optional<Peer> sender = sender_on(client.socket_.get());
    if (!sender) {
      throw Error(
          Code::kDenied, "this kernel does not tell the agent who is calling",
          "use the agent's own release of gpuslice, or a gVisor from November 2025 or later");
    }
    client.io_.reset();
    admit(client, *sender);
  };
  client.io_ =
      loop_.when_readable(client.socket_.get(), [&client, identify] { client.attempt(identify); });
}

void Server::admit(Client& client, const Peer& peer) {
  count(client, peer);
  if (!for_all_users_ && peer.uid != geteuid() && peer.uid != 0) {
    throw Error(Code::kDenied, "this agent serves only the user who started it");
  }
  client.io_ = loop_.when_readable(client.socket_.get(),
                                   [&client] { client.attempt([&] { client.receive(); }); });
  client.receive();  // The call is usually there already.
}

// Puts the connection down to `peer`, and throws if that user has too many.
void Server::count(Client& client, const Peer& peer) {
  --connections_[std::exchange(client.peer_, peer).uid];
  if (++connections_[peer.uid] <= kMostConnections + queued_for_(peer.uid)) return;
  throw Error(
      Code::kUnavailable,
      fmt::format("user {} has over {} connections to the agent", peer.uid, kMostConnections),
      "try again when some have ended");
}

void Server::forget(Client& client) {
  if (--connections_[client.peer_.uid] == 0) connections_.erase(client.peer_.uid);
  clients_.erase(&client);
  on_close_();
}

}  // namespace gpuslice
