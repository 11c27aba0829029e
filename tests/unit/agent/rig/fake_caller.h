#pragma once

#include "agent/serve/caller.h"
#include "rig/system_calls.h"

namespace gpuslice::rig {

// One call, which is made again to each new agent until it has been answered.
class FakeCaller final : public Caller {
 public:
  FakeCaller(protocol::Call call, Peer peer) : call_(std::move(call)), peer_(peer) {}

  const Peer& peer() const override { return peer_; }
  bool is_connected() const override { return !answer_ && !has_hung_up_; }
  void on_hang_up(Callback callback) override { on_hang_up_ = std::move(callback); }

  void tell(const protocol::Waiting& waiting) override {
    if (can_hear()) why_queued_ = waiting.reason;
  }
  void reply(const protocol::Reply& reply) override {
    if (can_hear()) answer_ = reply;
    on_hang_up_ = nullptr;
  }

  const protocol::Call& call() const { return call_; }
  const std::optional<std::string>& why_queued() const { return why_queued_; }
  const std::optional<protocol::Reply>& answer() const { return answer_; }
  template <typename Answer>
  const Answer* answer_if() const {
    return answer_ ? std::get_if<Answer>(&*answer_) : nullptr;
  }

  void hang_up(Loop& loop) {
    has_hung_up_ = true;
    if (on_hang_up_) loop.post(std::exchange(on_hang_up_, nullptr));
  }
  void forget_agent() { on_hang_up_ = nullptr; }

 private:
  bool can_hear() const { return is_connected() && !system_calls().has_died(); }

  protocol::Call call_;
  Peer peer_;
  Callback on_hang_up_;
  bool has_hung_up_ = false;
  std::optional<std::string> why_queued_;
  std::optional<protocol::Reply> answer_;
};

using FakeCallerPtr = std::shared_ptr<FakeCaller>;

}  // namespace gpuslice::rig
