#pragma once

#include <memory>

#include "agent/loop.h"
#include "base/socket.h"
#include "protocol/messages.h"

namespace gpuslice {

// Somebody who has made a call, until the reply. Once they have gone, what is said is dropped.
class Caller {
 public:
  virtual ~Caller() = default;

  virtual const Peer& peer() const = 0;
  virtual bool is_connected() const = 0;
  virtual void on_hang_up(Callback callback) = 0;  // Not called after the reply.

  virtual void tell(const protocol::Waiting& waiting) = 0;
  virtual void reply(const protocol::Reply& reply) = 0;  // Only the first counts.
  void fail(const Error& error) { reply(protocol::Failure::from(error)); }
};

using CallerPtr = std::shared_ptr<Caller>;

}  // namespace gpuslice
