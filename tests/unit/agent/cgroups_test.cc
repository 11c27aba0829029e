// Which cgroup a job is capped in, on a tree of plain files.
#include "agent/enforce/cgroup/cgroups.h"

#include "rig/expect.h"

namespace gpuslice::rig {
namespace {

class CgroupTree : public testing::Test {
 protected:
  CgroupTree() {
    put("root/cgroup.controllers", "cpu memory misc\n");
    put("root/user.slice/shell.scope/cgroup.procs", "6\n7\n");
    put("proc/7/cgroup", "0::/user.slice/shell.scope\n");
  }

  void put(const std::string& name, std::string_view text) const {
    make_directory(parent_path(directory_.path() + "/" + name), 0755);
    replace_file(directory_.path() + "/" + name, text);
  }

  // The directory, below the root; or why there is none.
  std::string place_of_job() const {
    std::string found;
    const Failure failure = failure_of([&] { found = cgroups_.for_job_of(7, "new").directory; });
    return failure ? failure->cause() : found.substr(root_.size());
  }

  const TemporaryDirectory directory_;
  const std::string root_ = directory_.path() + "/root";
  const Cgroups cgroups_{root_, directory_.path() + "/proc"};
};

TEST_F(CgroupTree, AJobLeavesItsCgroupOnlyIfThatHasNoLimitOfItsOwn) {
  const std::map<std::string, std::pair<const char*, const char*>> kFiles{
      {"memory.max", {"max\n", "1073741824\n"}},
      {"memory.high", {"max\n", "0\n"}},
      {"pids.max", {"max\n", "4915\n"}},
      {"cpu.max", {"max 100000\n", "50000 100000\n"}},
      {"cpuset.cpus", {"\n", "0-3\n"}},
      {"io.max", {"", "8:0 rbps=2097152 wbps=max riops=max wiops=max\n"}},
      {"dmem.max", {"nvidia/0/vidmem max\n", "nvidia/0/vidmem max\nnvidia/1/vidmem 4096\n"}},
      {"hugetlb.2MB.max", {"9223372036854771712\n", "2097152\n"}}};
  for (const auto& [name, texts] : kFiles) {
    put("root/user.slice/shell.scope/" + name, texts.second);
    EXPECT_HAS(place_of_job(), "has a limit in " + name);
    put("root/user.slice/shell.scope/" + name, texts.first);
    // Only a privileged process may ask for a cgroup's filters.
    if (geteuid() == 0) {
      EXPECT_EQ(place_of_job(), "/user.slice/new");
    }
  }
}

TEST_F(CgroupTree, AJobThatIsAloneKeepsItsCgroupWithItsLimits) {
  put("root/user.slice/shell.scope/cgroup.procs", "7\n");
  put("root/user.slice/shell.scope/pids.max", "10\n");
  EXPECT_EQ(place_of_job(), "/user.slice/shell.scope");
  put("root/user.slice/shell.scope/inner/cgroup.procs", "8\n");
  EXPECT_HAS(place_of_job(), "no cgroup of its own");
}

TEST_F(CgroupTree, ACgroupThatTheDriverCannotTellIsRefused) {
  put("proc/7/cgroup", "3:misc:/\n0::/user.slice/shell.scope\n");
  EXPECT_HAS(place_of_job(), "mounted as cgroup v1");
  put("proc/7/cgroup", "0::/../../elsewhere\n");
  EXPECT_HAS(place_of_job(), "outside the agent's cgroup namespace");
}

TEST_F(CgroupTree, TheDriversControllerIsTurnedOnAllTheWayDownAndNoOther) {
  put("root/cgroup.subtree_control", "memory\n");
  put("root/user.slice/cgroup.subtree_control", "");
  cgroups_.show_to_driver(root_ + "/user.slice/new");
  EXPECT_EQ(read_file(root_ + "/cgroup.subtree_control"), "memory\n+misc\n");
  EXPECT_EQ(read_file(root_ + "/user.slice/cgroup.subtree_control"), "+misc\n");
}

}  // namespace
}  // namespace gpuslice::rig
