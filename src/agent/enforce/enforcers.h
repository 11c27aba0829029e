#pragma once

#include "agent/enforce/enforcer.h"

namespace gpuslice {

// All of the agent's enforcers, as one.
class Enforcers final : public Enforcer {
 public:
  using List = std::vector<std::unique_ptr<Enforcer>>;

  void enlist(List all) { all_ = std::move(all); }

  void catch_up() override { each(&Enforcer::catch_up); }
  Footprint footprint_on(const GpuUuid& gpu) const override {
    for (const auto& one : all_) {
      if (const Footprint found = one->footprint_on(gpu); found.has_server || found.in_flux) {
        return found;
      }
    }
    return {};
  }
  void describe(const Device& device, GpuState& gpu_state) const override {
    each(&Enforcer::describe, device, gpu_state);
  }
  void maintain(GpuStates gpu_states) override { each(&Enforcer::maintain, gpu_states); }
  void report(const GpuState& gpu_state, GpuStatus& status) const override {
    each(&Enforcer::report, gpu_state, status);
  }
  void restore() override { each(&Enforcer::restore); }

  void vet(const Slice& wanted, pid_t caller, const Completion& done) override {
    each(&Enforcer::vet, wanted, caller, after_all(done));
  }
  std::optional<std::string> prepare(const Plan& plan, const Credentials& owner,
                                     const Policy& policy, GpuStates gpu_states) override {
    for (const auto& one : all_) {
      if (auto why_not = one->prepare(plan, owner, policy, gpu_states)) return why_not;
    }
    return std::nullopt;
  }
  void complete(Slice& slice) const override { each(&Enforcer::complete, slice); }
  void apply(RunningSlice& running) override { each(&Enforcer::apply, running); }
  void confirm(RunningSlice& running, const Occasion& occasion, const Completion& done) override {
    each(&Enforcer::confirm, running, occasion, after_all(done));
  }
  Drain drain_for(const Slice& slice, Milliseconds how_long) override {
    std::vector<Drain> drains;
    for (const auto& one : all_) {
      if (Drain drain = one->drain_for(slice, how_long)) drains.push_back(std::move(drain));
    }
    if (drains.empty()) return {};
    return [drains](const auto& members, int signal) {
      for (const Drain& drain : drains) drain(members, signal);
    };
  }
  bool lets_go(RunningSlice& running) override {
    return std::ranges::all_of(all_, [&](const auto& one) { return one->lets_go(running); });
  }
  void release(RunningSlice& running) override { each(&Enforcer::release, running); }

  void configure(const Config& config) override { each(&Enforcer::configure, config); }
  std::vector<std::string> unapplied(GpuStates gpu_states) const override {
    std::vector<std::string> reasons;
    for (const auto& one : all_) {
      std::ranges::move(one->unapplied(gpu_states), std::back_inserter(reasons));
    }
    return reasons;
  }
  bool has_applied(GpuStates gpu_states) const override {
    return std::ranges::all_of(all_, [&](const auto& one) { return one->has_applied(gpu_states); });
  }
  bool is_applying() const override { return std::ranges::any_of(all_, &Enforcer::is_applying); }

  bool is_idle() const override { return std::ranges::all_of(all_, &Enforcer::is_idle); }
  void wind_down() override { each(&Enforcer::wind_down); }
  bool has_wound_down() const override {
    return std::ranges::all_of(all_, &Enforcer::has_wound_down);
  }

 private:
  template <typename Method, typename... Arguments>
  void each(Method method, Arguments&&... arguments) const {
    for (const auto& one : all_) std::invoke(method, *one, arguments...);
  }

  // Once each enforcer has called the result, `done` gets the first failure.
  Completion after_all(const Completion& done) const {
    struct Answers {
      std::size_t left;
      Failure first;
    };
    const auto answers = std::make_shared<Answers>(Answers{all_.size()});
    return [answers, done](const Failure& failure) {
      if (!answers->first) answers->first = failure;
      if (--answers->left == 0) done(answers->first);
    };
  }

  List all_;
};

}  // namespace gpuslice
