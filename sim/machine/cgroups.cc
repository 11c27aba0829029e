// The cap that drivers from 615 keep for a cgroup. The cgroups are the kernel's real ones.
#include <fts.h>
#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <set>
#include <sstream>

#include "machine/machine.h"

namespace sim {
namespace {

// The directory of the cgroup at `path`, or nothing if no mount shows it.
std::optional<std::string> cgroup_directory(const std::string& path) {
  std::ifstream mounts("/proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    if (line.find(" - cgroup2 ") == line.npos) continue;
    std::string skipped, root, place;
    std::istringstream(line) >> skipped >> skipped >> skipped >> root >> place;
    if (root == "/") return place + (path == "/" ? "" : path);
  }
  return std::nullopt;
}

}  // namespace

CgroupPath cgroups_of(const std::string& process) {
  std::ifstream memberships("/proc/" + process + "/cgroup");
  std::string line;
  while (std::getline(memberships, line) && !line.starts_with("0::")) {
  }
  CgroupPath path{};
  std::string directory = line.empty() ? "" : cgroup_directory(line.substr(3)).value_or("");
  for (uint64_t& cgroup : path) {
    if (access((directory + "/cgroup.type").c_str(), F_OK) != 0) break;  // The root has none.
    struct stat status {};
    stat(directory.c_str(), &status);
    cgroup = status.st_ino;
    directory.resize(directory.rfind('/'));
  }
  return path;
}

// The driver's records go with their cgroups. These stay until there is no room, so that a test can
// see a cap that was never cleared.
void Machine::forget_removed_cgroups(int gpu) {
  std::set<uint64_t> present;
  std::string root = cgroup_directory("/").value_or("");
  char* const roots[] = {root.data(), nullptr};
  FTS* walk = fts_open(roots, FTS_NOCHDIR | FTS_PHYSICAL, nullptr);
  if (walk == nullptr) return;
  while (const FTSENT* entry = fts_read(walk)) {
    if (entry->fts_info == FTS_D) present.insert(entry->fts_statp->st_ino);
  }
  fts_close(walk);
  for (Cap& cap : gpus[gpu].caps) {
    if (!present.contains(cap.cgroup)) cap.cgroup = 0;
  }
}

Cap* Machine::cap_of(int gpu, uint64_t cgroup) {
  const auto found =
      std::ranges::find(gpus[gpu].caps, cgroup, [](const Cap& cap) { return cap.cgroup.load(); });
  return found != gpus[gpu].caps.end() ? &*found : nullptr;
}

// Without dmem the driver keeps the count itself, and only for the nearest cap.
std::vector<Cap*> Machine::caps_on(int gpu, const CgroupPath& path) {
  std::vector<Cap*> caps;
  for (const uint64_t cgroup : path) {
    if (cgroup == 0 || (!caps.empty() && choice(Knob::cgroup_backend) == "misc")) break;
    if (Cap* cap = cap_of(gpu, cgroup)) caps.push_back(cap);
  }
  return caps;
}

uint64_t Machine::used_under(int gpu, const Cap& cap) {
  uint64_t sum = 0;
  for (const Account& account : used_accounts()) {
    if (std::ranges::count(caps_on(gpu, account.cgroups), &cap) == 0) continue;
    const uint64_t held = balance(gpu, account.id);
    sum += held - std::min(held, account.gpus[gpu].managed + account.gpus[gpu].before_cap);
    if (account.is(Role::kProgram) && account.parent != 0 && held != 0 &&
        choice(Knob::cgroup_mps_server) == "charged") {
      sum += get(Knob::mps_server_memory, gpu);
    }
  }
  return sum;
}

bool Machine::is_over_a_cap(int gpu, AccountId id) {
  if (account(id).cgroups[0] == 0) return false;
  return std::ranges::any_of(caps_on(gpu, account(id).cgroups),
                             [&](const Cap* cap) { return used_under(gpu, *cap) > cap->hard; });
}

// A cap on an ancestor is enforced, and does not show.
Figures Machine::as_shown_in(uint64_t cgroup, int gpu, Figures figures) {
  const Cap* cap = cgroup != 0 ? cap_of(gpu, cgroup) : nullptr;
  if (cap == nullptr) return figures;
  const uint64_t hard = cap->hard;
  return {hard, std::min(figures.free, hard - std::min(hard, used_under(gpu, *cap)))};
}

}  // namespace sim
