// The quota library's side of a slice: the files that its job's processes find.
#pragma once

#include <map>

#include "agent/enforce/enforcer.h"
#include "agent/serve/listener.h"
#include "ledger/terms.h"

namespace gpuslice {

class QuotaEnforcer final : public Enforcer {
 public:
  explicit QuotaEnforcer(Node node);

  void catch_up() override;
  void restore() override;
  void complete(Slice& slice) const override;
  void apply(RunningSlice& running) override;
  void release(RunningSlice& running) override;

 private:
  void provide_turn_page(const GpuUuid& gpu) const;
  void provide_ledger(RunningSlice& running) const;
  void provide_pid_socket(const Slice& slice);
  ledger::Terms terms_of(const Slice& slice) const;

  Node node_;
  int generation_with_pages_ = 0;  // of the list of GPUs
  std::map<SliceId, std::unique_ptr<Listener>> pid_sockets_;
};

}  // namespace gpuslice
