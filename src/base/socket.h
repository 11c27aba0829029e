// Unix stream sockets, at paths of any length. All of them are non-blocking.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "base/deadline.h"
#include "base/fd.h"

namespace gpuslice {

// Replaces whatever is at `path` in one step: a caller never finds it missing, or with another
// mode.
Fd listen_at(const std::string& path, mode_t mode);

// A name that is in no file system, and that lasts as long as the socket. Empty if it is taken.
Fd listen_at_name(const std::string& name);
Fd connect_to_name(const std::string& name);  // Empty if nobody listens, or has room for a caller.

// Empty if nobody listens there. Waits only while the listener's backlog is full.
Fd connect_to(const std::string& path, Deadline deadline);

// Empty if nobody is waiting.
Fd accept_from(int listener);

// Who is at the other end, according to the kernel.
struct Peer {
  pid_t pid;  // in our PID namespace; 0 if outside it
  uid_t uid;
  gid_t gid;
};
// Nothing where the kernel names the asker instead, as gVisor did until November 2025.
std::optional<Peer> peer_of(int socket);

// The user who listens at `path`, which `socket` is connected to: the peer, or the file's owner.
uid_t listener_of(int socket, const std::string& path);

// Where there is no peer to be had, the kernel can still say who sent a message, provided that both
// ends have called this, the sender before it sent.
void pass_credentials(int socket);
// Of the next message, which stays unread. Nothing if there is none, or it does not say.
std::optional<Peer> sender_on(int socket);

}  // namespace gpuslice
