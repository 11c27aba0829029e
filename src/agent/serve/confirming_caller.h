#pragma once

#include "agent/serve/caller.h"

namespace gpuslice {

// Stands in for a caller, so that a grant is not told until its limits are in force.
class ConfirmingCaller final : public Caller {
 public:
  using Confirm = std::function<void(const protocol::Granted&)>;
  ConfirmingCaller(CallerPtr caller, Confirm confirm)
      : caller_(std::move(caller)), confirm_(std::move(confirm)) {}

  const Peer& peer() const override { return caller_->peer(); }
  bool is_connected() const override { return caller_->is_connected(); }
  void on_hang_up(Callback callback) override { caller_->on_hang_up(std::move(callback)); }
  void tell(const protocol::Waiting& waiting) override { caller_->tell(waiting); }

  void reply(const protocol::Reply& reply) override {
    const auto* granted = std::get_if<protocol::Granted>(&reply);
    if (granted == nullptr) return caller_->reply(reply);
    caller_->on_hang_up([] {});
    confirm_(*granted);
  }

 private:
  CallerPtr caller_;
  Confirm confirm_;
};

}  // namespace gpuslice
