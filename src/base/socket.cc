#include "base/socket.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <array>
#include <cstring>

#include "base/error.h"
#include "base/files.h"

namespace gpuslice {
namespace {

// A socket's address holds 107 bytes. A longer path is reached through its directory's descriptor.
class Address {
 public:
  explicit Address(std::string path) {
    if (path.size() >= sizeof address_.sun_path) {
      directory_ = Fd(open(parent_path(path).c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
      if (!directory_) throw_if_shortage("open", parent_path(path));
      path = fmt::format("/proc/self/fd/{}/{}", directory_.get(), base_name(path));
    }
    path.copy(address_.sun_path, sizeof address_.sun_path - 1);
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address_); }

 private:
  Fd directory_;
  sockaddr_un address_{.sun_family = AF_UNIX};
};

Fd make_socket() {
  Fd made(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!made) throw_errno("create", "a socket");
  return made;
}

}  // namespace

Fd listen_at(const std::string& path, mode_t mode) {
  Fd listener = make_socket();
  const std::string draft = path + ".new";
  unlink(draft.c_str());
  if (bind(listener.get(), Address(draft).get(), sizeof(sockaddr_un)) != 0 ||
      chmod(draft.c_str(), mode) != 0 || listen(listener.get(), SOMAXCONN) != 0 ||
      rename(draft.c_str(), path.c_str()) != 0) {
    throw_errno("listen at", path);
  }
  return listener;
}

Fd listen_at_name(const std::string& name) {
  Fd listener = make_socket();
  if (bind(listener.get(), Address('\0' + name).get(), sizeof(sockaddr_un)) == 0 &&
      listen(listener.get(), SOMAXCONN) == 0) {
    return listener;
  }
  throw_if_shortage("listen at", name);
  return {};
}

Fd connect_to_name(const std::string& name) {
  Fd connection = make_socket();
  if (connect(connection.get(), Address('\0' + name).get(), sizeof(sockaddr_un)) == 0) {
    return connection;
  }
  throw_if_shortage("connect to", name);
  return {};
}

Fd connect_to(const std::string& path, Deadline deadline) {
  Fd connection = make_socket();
  const Address address(path);
  int failure = 0;
  deadline.ask_until([&] {
    failure = connect(connection.get(), address.get(), sizeof(sockaddr_un)) == 0 ? 0 : errno;
    return failure != EAGAIN;
  });
  if (failure == ENOENT || failure == ECONNREFUSED) return {};
  if (failure != 0) throw_errno("connect to", path, failure);
  return connection;
}

Fd accept_from(int listener) {
  return Fd(accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
}

std::optional<Peer> peer_of(int socket) {
  ucred credentials{};
  socklen_t size = sizeof credentials;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &credentials, &size) != 0) {
    throw_errno("identify", "the other end of a socket");
  }
  if (credentials.pid == getpid()) return std::nullopt;  // No program of ours calls itself.
  return Peer{credentials.pid, credentials.uid, credentials.gid};
}

uid_t listener_of(int socket, const std::string& path) {
  if (const auto peer = peer_of(socket)) return peer->uid;
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) throw_errno("identify the listener at", path);
  return status.st_uid;
}

void pass_credentials(int socket) {
  const int on = 1;
  setsockopt(socket, SOL_SOCKET, SO_PASSCRED, &on, sizeof on);  // If not, sender_on() shows it.
}

std::optional<Peer> sender_on(int socket) {
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(ucred))> control{};
  msghdr message{.msg_iov = &data,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = control.size()};
  const cmsghdr* header = recvmsg(socket, &message, MSG_PEEK | MSG_CMSG_CLOEXEC) == 1
                              ? CMSG_FIRSTHDR(&message)
                              : nullptr;
  if (header == nullptr || header->cmsg_type != SCM_CREDENTIALS) return std::nullopt;
  ucred credentials{};
  std::memcpy(&credentials, CMSG_DATA(header), sizeof credentials);
  if (credentials.pid == 0) return std::nullopt;  // what is filled in for a sender that gave none
  return Peer{credentials.pid, credentials.uid, credentials.gid};
}

}  // namespace gpuslice
