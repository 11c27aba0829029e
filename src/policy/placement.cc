#include "policy/placement.h"

#include <set>
#include <tuple>
#include <utility>

#include "base/text.h"
#include "policy/offer.h"
#include "policy/selection.h"
#include "policy/time_shares.h"

namespace gpuslice {
namespace {

struct Choice {
  Mode mode;
  std::string reason;
  bool is_fallback = false;
};

struct Candidate {
  const GpuState* gpu_state;
  Choice choice;
  Offer offer;
};

struct Rejection {
  const GpuState* gpu_state;
  Obstacle obstacle;
};

Choice first_choice(const Demand& demand, const Policy& policy) {
  if (demand.mode) return {*demand.mode, "as asked"};
  if (demand.may_be_suspended()) return {Mode::kIsolated, "only this mode can be suspended"};
  if (demand.is_whole_gpu() && !demand.preferred_mode) {
    return {Mode::kIsolated, "a whole GPU needs no MPS"};
  }
  if (demand.count() > 1) return {Mode::kIsolated, "the job spans several GPUs"};
  if (demand.burst) return {Mode::kIsolated, "only this mode can burst"};
  if (demand.preferred_mode) {
    return {*demand.preferred_mode,
            policy.scheduled ? "as the scheduler asked" : "the default for a container"};
  }
  if (demand.priority != Priority::kNormal) {
    return {Mode::kIsolated, "only this mode gives spare time by priority"};
  }
  return {policy.preferred_mode, policy.preference_reason};
}

std::variant<Candidate, Rejection> consider(const Demand& demand, const GpuState& gpu_state,
                                            const Policy& policy) {
  Choice choice = first_choice(demand, policy);
  const bool may_fall_back = !demand.mode && choice.mode == Mode::kOverlap;
  if (may_fall_back && gpu_state.has(Mode::kIsolated) && !gpu_state.has(Mode::kOverlap)) {
    choice = {Mode::kIsolated, "the GPU's other jobs are isolated", true};
  }
  auto offer = make_offer(demand, choice.mode, gpu_state, policy);
  if (const auto* obstacle = std::get_if<Obstacle>(&offer);
      obstacle != nullptr && may_fall_back && !choice.is_fallback) {
    choice = {Mode::kIsolated,
              obstacle->code == Code::kMps ? "the GPU " + obstacle->text
                                           : "there is no room for an MPS server as well",
              true};
    offer = make_offer(demand, choice.mode, gpu_state, policy);
  }
  if (auto* obstacle = std::get_if<Obstacle>(&offer))
    return Rejection{&gpu_state, std::move(*obstacle)};
  return Candidate{&gpu_state, std::move(choice), std::get<Offer>(std::move(offer))};
}

// Lower is better.
auto rank(const Candidate& candidate, const Demand& demand, const Policy& policy) {
  const GpuState& gpu_state = *candidate.gpu_state;
  const Mode other = candidate.choice.mode == Mode::kOverlap ? Mode::kIsolated : Mode::kOverlap;
  // A share is cut from what is usable, so the fullest GPU could well give the meanest quarter.
  const Bytes sixteenths_lost =
      demand.memory ? 0 : gpu_state.unmanaged * 16 / std::max(gpu_state.total, kMiB);
  const bool starts_or_stops_mps = gpu_state.mps.has_value() == (other == Mode::kOverlap);
  // Getting a GPU ready changes how it ranks, and a request that moved for that might never settle.
  const bool is_a_move = std::ranges::count(policy.admitted_to, gpu_state.gpu) == 0;
  const bool spreads = demand.spreads();
  return std::tuple(policy.tired_of_draining && !candidate.offer.available_now,
                    starves_a_job(candidate.offer.grant.compute, candidate.choice.mode, gpu_state),
                    gpu_state.has(other), candidate.choice.is_fallback, is_a_move,
                    spreads ? gpu_state.tenants.size() : 0, sixteenths_lost,
                    spreads ? -candidate.offer.left_over : candidate.offer.left_over,
                    starts_or_stops_mps, gpu_state.index);
}

// A GPU has one MPS daemon, so a job in mode overlap takes exactly the GPUs of a daemon that is in
// use, or only GPUs that have none in use. Other jobs have no such constraint: one empty key.
std::vector<GpuUuid> daemon_in_use(const Candidate& candidate) {
  const GpuState& gpu_state = *candidate.gpu_state;
  const bool joins = candidate.choice.mode == Mode::kOverlap && gpu_state.has(Mode::kOverlap);
  return joins && gpu_state.mps ? gpu_state.mps->gpus : std::vector<GpuUuid>();
}

std::optional<Plan> pick(const std::vector<Candidate>& ranked, const Demand& demand) {
  for (const Candidate& first : ranked) {
    Plan plan{first.choice.mode, first.choice.reason, {}, demand.is_whole_gpu()};
    for (const Candidate& candidate : ranked) {
      if (daemon_in_use(candidate) != daemon_in_use(first)) continue;
      plan.grants.push_back(candidate.offer.grant);
      plan.available_now = plan.available_now && candidate.offer.available_now;
      if (std::ssize(plan.grants) == demand.count()) return plan;
    }
  }
  return std::nullopt;
}

// "GPU 0 has 2 GiB free, each of GPUs 1,2 is taken whole"
std::string list_reasons(const std::vector<Rejection>& rejections) {
  std::vector<std::string> parts;
  std::set<std::string> seen;
  for (const Rejection& rejection : rejections) {
    const std::string& text = rejection.obstacle.text;
    if (!seen.insert(text).second) continue;
    std::vector<std::string> indices;
    for (const Rejection& other : rejections) {
      if (other.obstacle.text == text) indices.push_back(other.gpu_state->index.text());
    }
    parts.push_back(fmt::format("{} {} {}", indices.size() == 1 ? "GPU" : "each of GPUs",
                                join(indices, ","), text));
  }
  return join(parts, ", ");
}

Refusal explain(const Demand& demand, const std::vector<Rejection>& rejections,
                std::size_t candidates) {
  const auto count = [&](auto predicate) {
    return std::count_if(rejections.begin(), rejections.end(),
                         [&](const Rejection& rejection) { return predicate(rejection.obstacle); });
  };
  const auto any = [&](Code code) {
    return count([&](const Obstacle& obstacle) { return obstacle.code == code; }) > 0;
  };
  const bool may_pass = count([](const Obstacle& obstacle) { return obstacle.may_pass; }) +
                            std::ptrdiff_t(candidates) >=
                        demand.count();
  const std::string wanted = describe(demand);
  const std::string reasons =
      rejections.empty() ? "the GPUs have different MPS daemons in use" : list_reasons(rejections);
  const auto refuse = [&](Code code, const std::string& summary, const char* next_step) {
    return Refusal{Error(code, fmt::format("{}: {}", summary, reasons), next_step), may_pass};
  };
  if (may_pass && any(Code::kNoCapacity)) {
    return refuse(Code::kNoCapacity, "no room for " + wanted,
                  "ask for less, or add --wait to queue");
  }
  if (any(Code::kMps) || rejections.empty()) {
    return refuse(Code::kMps, "mode overlap is not possible",
                  may_pass ? "use --mode isolated, or add --wait to queue" : "use --mode isolated");
  }
  if (any(Code::kDenied) && !any(Code::kGpuFault) && (may_pass || !any(Code::kInvalid))) {
    return refuse(may_pass ? Code::kNoCapacity : Code::kDenied, "no GPU in service for " + wanted,
                  may_pass ? "use another, or add --wait to queue" : "use another");
  }
  if (may_pass) {
    return refuse(Code::kGpuFault, "no healthy GPU for " + wanted,
                  "see 'gpuslice ls', or add --wait to queue");
  }
  if (any(Code::kUnavailable)) {
    return refuse(Code::kInvalid, "no GPU suits " + wanted,
                  "use another GPU, or see 'gpuslice doctor'");
  }
  return refuse(Code::kInvalid, wanted + " is larger than any GPU that the job may use",
                "ask for less memory: a slice's size is for each GPU, and is never split");
}

// A job with no cap is promised no memory, so its neighbours' appetite cannot keep it out.
std::vector<GpuState> without_overdrafts(std::span<const GpuState> gpu_states) {
  std::vector<GpuState> booked(gpu_states.begin(), gpu_states.end());
  for (GpuState& gpu_state : booked) {
    gpu_state.usable += std::exchange(gpu_state.unmanaged, 0);
    for (Tenant& tenant : gpu_state.tenants) tenant.memory -= tenant.overdraft;
  }
  return booked;
}

}  // namespace

Placement place(const Demand& demand, std::span<const GpuState> gpu_states, const Policy& policy) {
  std::vector<GpuState> booked;
  if (!policy.capped) gpu_states = booked = without_overdrafts(gpu_states);
  std::vector<const GpuState*> selected;
  try {
    selected = select_gpus(demand, gpu_states, !policy.capped);
  } catch (const Error& error) {
    return Refusal{error, false};
  }
  std::vector<Candidate> candidates;
  std::vector<Rejection> rejections;
  for (const GpuState* gpu_state : selected) {
    auto verdict = consider(demand, *gpu_state, policy);
    if (auto* candidate = std::get_if<Candidate>(&verdict)) {
      candidates.push_back(std::move(*candidate));
    } else {
      rejections.push_back(std::get<Rejection>(std::move(verdict)));
    }
  }
  if (demand.gpus.empty()) {
    std::sort(candidates.begin(), candidates.end(), [&](const Candidate& a, const Candidate& b) {
      return rank(a, demand, policy) < rank(b, demand, policy);
    });
  }
  if (auto plan = pick(candidates, demand)) return std::move(*plan);
  return explain(demand, rejections, candidates.size());
}

void move_in(const Plan& plan, Ticket ticket, Tenant tenant, std::span<GpuState> gpu_states) {
  tenant.mode = plan.mode;
  tenant.whole = plan.whole;
  for (const Grant& grant : plan.grants) {
    tenant.memory = grant.memory;
    tenant.compute = grant.compute;
    GpuState& gpu_state = state_of(grant.gpu, gpu_states);
    gpu_state.tenants.push_back(tenant);
    if (gpu_state.reservation && gpu_state.reservation->holder != ticket)
      gpu_state.reservation->draw_down(tenant);
  }
}

}  // namespace gpuslice
