#include "base/resource_limits.h"

#include <sys/resource.h>

#include <algorithm>

namespace gpuslice {
namespace {

struct Need {
  decltype(RLIMIT_NOFILE) resource;
  rlim_t enough;
};

constexpr Need kNeeds[] = {{RLIMIT_NOFILE, 65536},       {RLIMIT_NPROC, 65536},
                           {RLIMIT_STACK, 8 << 20},      {RLIMIT_AS, RLIM_INFINITY},
                           {RLIMIT_DATA, RLIM_INFINITY}, {RLIMIT_CPU, RLIM_INFINITY},
                           {RLIMIT_FSIZE, RLIM_INFINITY}};

}  // namespace

void lift_soft_limits() noexcept {
  for (const auto& [resource, enough] : kNeeds) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0) continue;
    limit.rlim_cur = std::max(limit.rlim_cur, std::min(limit.rlim_max, enough));
    setrlimit(resource, &limit);
  }
}

bool could_give_higher_limits_than(pid_t daemon) {
  bool has_more = false;
  for (const auto& [resource, enough] : kNeeds) {
    rlimit ours{};
    rlimit its{};
    if (getrlimit(resource, &ours) != 0 || prlimit(daemon, resource, nullptr, &its) != 0)
      return false;
    if (ours.rlim_max < std::min(its.rlim_max, enough)) return false;
    has_more = has_more || its.rlim_max < std::min(ours.rlim_max, enough);
  }
  return has_more;
}

}  // namespace gpuslice
