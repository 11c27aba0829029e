// Stands in for many nodes that have no kubelet, with the DRA driver's and the agent's own logic.
// It answers each line of its input with one:
//
//   node NAME UID GPUS MIB MINOR   the ResourceSlice that the driver would publish on
//   Kubernetes 1.MINOR claim JSON                     "granted", or why the node's agent would
//   refuse that claim now
#include <iostream>
#include <sstream>

#include "kubernetes/dra/resource_slice.h"
#include "policy/placement.h"

namespace gpuslice::kubernetes::dra {
namespace {

struct Machine {
  Status status;
  std::vector<GpuState> gpu_states;
};
using Machines = std::map<std::string, Machine>;

std::string add_node(std::istream& line, Machines& machines) {
  constexpr Bytes kReserved = 256 * kMiB;  // by the driver, as in the simulator
  Pool pool;
  int gpus = 0;
  Bytes mib = 0;
  line >> pool.node >> pool.node_uid >> gpus >> mib >> pool.kubernetes_minor;
  Machine& machine = machines[pool.node];
  for (int index = 0; index < gpus; ++index) {
    const GpuUuid uuid{fmt::format("GPU-{:08x}-0000-0000-0000-{:012x}", machines.size(), index)};
    const Bytes total = mib * kMiB;
    machine.status.gpus.push_back(
        {.uuid = uuid, .index = index, .memory_total = total, .memory_usable = total - kReserved});
    machine.gpu_states.push_back(
        {.gpu = uuid, .index = index, .total = total, .usable = total - kReserved});
  }
  return resource_slice(pool, make_offers({}, machine.status, {}));
}

std::string judge(std::istream& line, Machines& machines) {
  const std::optional<Claim> claim = read_claim(std::string(std::istreambuf_iterator(line), {}));
  if (!claim) return "it has no GPU";
  Machine& machine = machines.at(claim->shares.front().pool);
  const Request request = request_for(*claim, {}, machine.status.gpus);
  validate(request);
  const Placement placement = place(request.demand, machine.gpu_states, {.scheduled = true});
  if (const auto* refusal = std::get_if<Refusal>(&placement)) return refusal->error.cause();
  move_in(std::get<Plan>(placement), 0, {}, machine.gpu_states);
  return "granted";
}

}  // namespace
}  // namespace gpuslice::kubernetes::dra

int main() {
  using namespace gpuslice::kubernetes::dra;
  Machines machines;
  // Reading std::cin flushes std::cout.
  for (std::string text; std::getline(std::cin, text);) {
    std::istringstream line(text);
    std::string verb;
    line >> verb;
    try {
      std::cout << (verb == "node" ? add_node(line, machines) : judge(line, machines)) << '\n';
    } catch (const std::exception& error) {
      std::cout << error.what() << '\n';
    }
  }
}
