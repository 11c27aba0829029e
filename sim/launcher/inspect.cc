#include <map>
#include <nlohmann/json.hpp>

#include "launcher/commands.h"

namespace sim {
namespace {

using Json = nlohmann::ordered_json;

Json describe_use(uint64_t memory, uint32_t contexts, uint64_t launches, Nanos gpu_time) {
  return {{"memory_held", memory},
          {"contexts", contexts},
          {"launches", launches},
          {"gpu_time_ns", gpu_time}};
}

Json describe_process(Machine& machine, const Account& account,
                      std::map<int, Schedule>& schedules) {
  const char* kind = account.parent != 0 ? "mps_client" : "program";
  Json process = {{"pid", account.pid},
                  {"state", account.life == Life::kAlive ? "running" : "exiting"},
                  {"kind", account.role == Role::kMpsServer ? "mps_server" : kind}};
  if (const auto state = account.checkpoint.load(); state != CheckpointState::kRunning) {
    constexpr std::array kNames{"running", "locked", "checkpointed", "failed"};
    process["checkpoint"] = kNames.at(static_cast<size_t>(state));
  }
  if (account.parent != 0 && machine.alive(account.parent)) {
    process["server_pid"] = machine.account(account.parent).pid;
  }
  for (const int gpu : machine.devices()) {
    const Account::Use& use = account.gpus[gpu];
    process["gpus"].push_back(
        describe_use(machine.held_by(gpu, account.id), use.contexts, use.launches,
                     schedules.at(gpu).served(account.id).value_or(use.gpu_time)));
  }
  return process;
}

}  // namespace

std::string inspect(Machine& machine) {
  Machine::settle();
  Json state = {{"time_ns", now()}, {"gpus", Json::array()}, {"processes", Json::array()}};
  std::map<int, Schedule> schedules;
  for (const int gpu : machine.devices()) {
    schedules.try_emplace(gpu, machine.gpus[gpu].history).first->second.follow();
    state["gpus"].push_back({{"index", machine.board_of(gpu)},
                             {"uuid", machine.uuid(gpu)},
                             {"minor", machine.minor(gpu)},
                             {"pci_bus_id", machine.pci_bus_id(gpu, 8)},
                             {"compute_mode", machine.choice(Knob::compute_mode, gpu)},
                             {"memory_total", machine.gpus[gpu].memory},
                             {"memory_reserved", machine.gpus[gpu].memory - machine.usable(gpu)},
                             {"memory_held", machine.held(gpu)},
                             {"memory_peak", machine.gpus[gpu].memory_peak.load()},
                             {"process_lists", machine.gpus[gpu].process_lists.load()},
                             {"busy_ns", schedules.at(gpu).busy()}});
    Json& described = state["gpus"].back();
    if (is_instance(gpu)) described["instance"] = machine.instance(gpu).index;
    for (const Cap& cap : machine.gpus[gpu].caps) {
      if (cap.cgroup == 0) continue;
      described["caps"].push_back({{"cgroup", cap.cgroup.load()},
                                   {"soft", cap.soft.load()},
                                   {"hard", cap.hard.load()},
                                   {"used", machine.used_under(gpu, cap)}});
    }
  }
  for (const Account& account : machine.used_accounts()) {
    if (account.life == Life::kFree || account.role == Role::kExport ||
        account.role == Role::kMonitor)
      continue;
    state["processes"].push_back(describe_process(machine, account, schedules));
  }
  const size_t kept = std::min<size_t>(machine.departed_count, machine.departed.size());
  for (const Departed& departed : std::span(machine.departed).first(kept)) {
    Json process = {{"pid", departed.pid}, {"state", "exited"}, {"kind", "program"}};
    for (const int gpu : machine.devices()) {
      process["gpus"].push_back(describe_use(0, 0, departed.launches[gpu], departed.gpu_time[gpu]));
    }
    state["processes"].push_back(process);
  }
  return state.dump(2);
}

}  // namespace sim
