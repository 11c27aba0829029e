#include "base/error.h"

#include <system_error>

namespace gpuslice {

Error::Error(Code code, const std::string& cause, const std::string& next_step)
    : std::runtime_error(next_step.empty() ? cause : cause + "; " + next_step),
      code_(code),
      cause_(cause),
      next_step_(next_step) {}

std::string describe_errno(int number) { return std::generic_category().message(number); }

bool is_shortage(int number) {
  return number == EMFILE || number == ENFILE || number == ENOMEM || number == ENOBUFS;
}

void throw_if_shortage(std::string_view action, std::string_view object) {
  if (is_shortage(errno)) throw_errno(action, object);
}

void throw_errno(std::string_view action, std::string_view object, int number) {
  throw Error(number == EACCES || number == EPERM ? Code::kDenied : Code::kSystem,
              fmt::format("cannot {} {}: {}", action, object, describe_errno(number)));
}

}  // namespace gpuslice
