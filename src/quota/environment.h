// The environment that the driver sees when it starts.
#pragma once

#include <optional>
#include <span>

#include "ledger/terms.h"
#include "quota/runtime.h"

namespace gpuslice::quota {

inline constexpr const char* kVisibleDevices = "CUDA_VISIBLE_DEVICES";
inline constexpr const char* kPipeDirectory = "CUDA_MPS_PIPE_DIRECTORY";
inline constexpr const char* kThreadPercentage = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE";

// Nobody can make this pipe directory, so no daemon can capture a process that names it.
inline constexpr const char* kNoDaemon = "/proc/gpuslice-no-mps";

// NAME=value
using Entry = ledger::Text<32 + ledger::kMaxGpus * sizeof(ledger::GpuTerms::uuid)>;

// Indices into a list of GPUs, by CUDA ordinal.
struct Selection {
  std::size_t count = 0;
  std::array<std::size_t, ledger::kMaxGpus> indices{};
};

// Reads a CUDA_VISIBLE_DEVICES against these GPUs as the driver would against a machine's: numbers
// and UUID prefixes, up to the first entry that names nothing. Null selects all of them.
Selection select_gpus(const char* visible_devices, std::span<const ledger::GpuTerms> gpus);

// A CUDA_VISIBLE_DEVICES that names the selected GPUs by UUID.
void write_visible_devices(const ledger::Terms& terms, const Selection& selection, Entry& entry);

// The thread percentage for one MPS client of the slice, given the process's own value (or null).
unsigned thread_percentage(const ledger::Terms& terms, const Selection& selection, const char* own);

// While it lives, the environment holds what the terms ask of the driver, and `pipe_directory`
// unless that is null. A job that may run its own MPS keeps MPS's other variables as they are.
//
// setenv() may free the array that another thread's getenv() is reading. This swaps the whole array
// for a copy and back, and frees neither, so such a thread reads one or the other.
class DriverEnvironment {
 public:
  DriverEnvironment(const ledger::Terms& terms, const Selection& selection,
                    const char* pipe_directory);
  DriverEnvironment(const DriverEnvironment&) = delete;
  ~DriverEnvironment();

  // False if there was no memory for it.
  bool is_in_force() const { return copy_ != nullptr; }

 private:
  static constexpr std::size_t kVariables = 4;

  std::size_t managed_ = 0;  // how many of our variables, from the first, are overridden
  char** original_ = nullptr;
  char** copy_ = nullptr;
  Buffer<char*> snapshot_;                     // of the copy, to notice a change by another thread
  std::array<char*, kVariables> displaced_{};  // the original's entries for our variables
};

}  // namespace gpuslice::quota
