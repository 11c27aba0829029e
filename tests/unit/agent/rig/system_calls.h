// Failures of the agent's calls on files and sockets. The linker sends those calls through here.
#pragma once

#include <functional>
#include <optional>

namespace gpuslice::rig {

enum class Resource { kDescriptors, kDisk, kMemory };

const char* name_of(Resource resource);

class SystemCalls {
 public:
  // Only the calls that `work` makes can fail, so the test's own never do.
  void expose(const std::function<void()>& work);

  // Until heal(), every call that needs it fails.
  void run_out_of(Resource resource) { lacking_ = resource; }
  // So many calls succeed, and the next one fails.
  void fail_one_after(int calls) { countdown_ = {calls, false}; }
  // So many calls succeed, and then none has any effect, as if the agent had been killed there.
  void die_after(int calls) { countdown_ = {calls, true}; }
  void heal() { *this = {}; }

  bool is_well() const { return !lacking_ && !countdown_; }
  bool is_counting_down() const { return countdown_.has_value(); }
  bool has_died() const { return has_died_; }

  // Whether a call must fail, in which case errno is set.
  bool refuses(std::optional<Resource> needed);

 private:
  struct Countdown {
    int calls;
    bool is_fatal;
  };

  std::optional<Resource> lacking_;
  std::optional<Countdown> countdown_;
  bool has_died_ = false;
  bool is_exposed_ = false;
};

SystemCalls& system_calls();  // this thread's

}  // namespace gpuslice::rig
