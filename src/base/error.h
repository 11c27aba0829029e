#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <stdexcept>
#include <string>
#include <string_view>

namespace gpuslice {

// What kind of failure, for programs. The numbers cross the agent's socket: only append.
enum class Code {
  kInvalid = 1,      // the request or file makes no sense
  kNotFound = 2,     // no such GPU, slice or server
  kExists = 3,       // the name is taken
  kNoCapacity = 4,   // no room
  kNoDriver = 5,     // no NVIDIA driver, or no GPU
  kMps = 6,          // MPS is missing or does not work
  kDenied = 7,       // not this user's to touch
  kTimeout = 8,      // a deadline passed
  kUnavailable = 9,  // no agent, or one that cannot serve now
  kSystem = 10,      // the operating system refused
  kGpuFault = 11,    // a GPU, or MPS on it, is beyond recovery: the node needs attention
};

// The one exception. what() is the cause and the next step, as one line.
class Error : public std::runtime_error {
 public:
  Error(Code code, const std::string& cause, const std::string& next_step = {});

  Code code() const { return code_; }
  const std::string& cause() const { return cause_; }
  const std::string& next_step() const { return next_step_; }

 private:
  Code code_;
  std::string cause_;
  std::string next_step_;
};

std::string describe_errno(int number);

// Whether an errno says only that the machine could not make the call just then. Such a failure
// tells nothing about the file, process or socket that the call was about.
bool is_shortage(int number);
// For a call that has just failed, before that is taken to mean that something is not there.
void throw_if_shortage(std::string_view action, std::string_view object);

// Throws "cannot ACTION OBJECT: <errno's text>".
[[noreturn]] void throw_errno(std::string_view action, std::string_view object, int number = errno);

}  // namespace gpuslice
