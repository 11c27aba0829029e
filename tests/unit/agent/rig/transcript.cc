#include "rig/transcript.h"

#include <gtest/gtest.h>

namespace gpuslice {
namespace {

rig::Transcript* current = nullptr;

}  // namespace

void log_line(std::string_view message) {
  if (current != nullptr) current->add(message);
}

namespace rig {

Transcript::Transcript(const Loop& loop) : loop_(loop) { current = this; }

Transcript::~Transcript() {
  constexpr std::size_t kLinesShown = 200;
  current = nullptr;
  if (std::uncaught_exceptions() == 0 && !testing::Test::HasFailure()) return;
  for (std::size_t i = lines_.size() - std::min(lines_.size(), kLinesShown); i < lines_.size();
       ++i) {
    fmt::print("{}\n", lines_[i]);
  }
}

void Transcript::add(std::string_view line) {
  const std::lock_guard lock(mutex_);
  const auto elapsed = loop_.since(began_).count();
  lines_.push_back(fmt::format("{:5}.{:03} {}", elapsed / 1000, elapsed % 1000, line));
}

int Transcript::count(std::string_view text) const {
  const std::lock_guard lock(mutex_);
  return static_cast<int>(std::ranges::count_if(
      lines_, [&](const std::string& line) { return line.find(text) != std::string::npos; }));
}

}  // namespace rig
}  // namespace gpuslice
