// The kernel's cgroups, version 2, as far as the driver's cap needs them. Every call can block, and
// throws an Error whose cause completes "the driver cannot cap it, since ...".
#pragma once

#include <string>

#include "slices/slice.h"

namespace gpuslice {

class Cgroups {
 public:
  // Where this process has the whole hierarchy mounted.
  static Cgroups mounted();
  Cgroups(std::string root, std::string proc) : root_(std::move(root)), proc_(std::move(proc)) {}

  // These give directories, and change nothing.
  std::string of_process(pid_t pid) const;
  std::string of_container(pid_t leader) const;  // before its program starts
  std::string of_slurm_job(pid_t task, const std::string& key) const;
  std::string of_pod(const std::string& uid) const;
  // The process's own cgroup if it is alone there, and otherwise one to be made for it.
  CappedCgroup for_job_of(pid_t leader, const std::string& name) const;

  // The driver knows a process by its cgroup under the dmem or the misc controller. Unless those
  // are on all the way down, it takes the process for an ancestor's, and the cap holds nobody.
  void show_to_driver(const std::string& directory) const;
  void move(pid_t pid, const std::string& directory) const;
  // Removes a cgroup that was made for a job, and puts back whatever is left in it. If the cgroup
  // that the job came from has gone, they both stay.
  void dissolve(const CappedCgroup& cgroup) const;

 private:
  std::string root_;
  std::string proc_;
};

}  // namespace gpuslice
