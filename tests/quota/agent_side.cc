// The agent's side of a ledger as a command, so that the library can be tested by itself.
//
//   quota-agent-side create|update LEDGER MODE PIPE_DIRECTORY PROCESSES [UUID BYTES COMPUTE]...
//   quota-agent-side read|close LEDGER

#include "ledger/agent_side.h"

#include <fcntl.h>

#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace {

using namespace gpuslice::ledger;

Terms parse_terms(std::span<char*> words) {
  Terms terms{.name = {"test"},
              .mode = std::string_view(words[0]) == "overlap" ? Mode::kOverlap : Mode::kIsolated,
              .processes = static_cast<std::uint32_t>(std::strtoul(words[2], nullptr, 10))};
  std::string_view(words[1]).copy(terms.mps_pipe_directory.data(), terms.mps_pipe_directory.size());
  for (words = words.subspan(3); words.size() >= 3; words = words.subspan(3)) {
    GpuTerms& gpu = terms.gpus[terms.gpu_count++];
    std::string_view(words[0]).copy(gpu.uuid.data(), gpu.uuid.size());
    gpu.memory_limit = std::strtoull(words[1], nullptr, 10);
    gpu.compute = std::strtoul(words[2], nullptr, 10);
  }
  return terms;
}

void print_usage(int fd) {
  static std::array<ProcessUsage, kMaxProcesses> processes;
  const Usage usage = read(fd, processes);
  std::printf(R"({"intact": %d, "mps_failures": %u, "last_mps_failure": %d, "gpus": [)",
              usage.intact, usage.mps_failures, usage.last_mps_failure);
  for (const GpuUsage& gpu : usage.gpus) {
    std::printf(R"({"memory": %)" PRIu64 R"(, "peak": %)" PRIu64 R"(, "refusals": %)" PRIu64 "},",
                gpu.memory, gpu.peak_memory, gpu.refusals);
  }
  std::printf(R"(], "processes": {)");
  for (const ProcessUsage& process : std::span(processes).first(usage.process_count)) {
    std::printf(R"(%d: {"nvml_pid": %u, "context_mask": %u},)", process.pid, process.nvml_pid,
                process.context_mask);
  }
  std::puts("}}");
}

}  // namespace

int main(int argc, char** argv) {
  const std::span words(argv, argc);
  if (words.size() < 3) return EXIT_FAILURE;
  const std::string_view command = words[1];
  const int fd = open(words[2], O_RDWR | O_CREAT, 0666);
  if (command == "create") return create(fd, parse_terms(words.subspan(3)));
  if (command == "update") return update(fd, parse_terms(words.subspan(3)));
  if (command == "close") return close_if_unused(fd) ? EXIT_SUCCESS : EXIT_FAILURE;
  print_usage(fd);
}
