#include "quota/environment.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <string_view>

#include "quota/hami.h"

namespace gpuslice::quota {
namespace {

// Removed: it is fixed when a client attaches, so it would keep the slice from growing.
constexpr const char* kPinnedLimit = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT";
constexpr std::array kNames{kVisibleDevices, kPipeDirectory, kThreadPercentage, kPinnedLimit};

std::optional<std::size_t> find_gpu(std::string_view name, std::span<const ledger::GpuTerms> gpus) {
  while (name.starts_with(' ')) name.remove_prefix(1);
  while (name.ends_with(' ')) name.remove_suffix(1);
  if (name.starts_with("GPU-") || ledger::is_instance(name)) {
    const auto matches = [&](const ledger::GpuTerms& gpu) {
      return std::string_view(gpu.uuid.data()).starts_with(name);
    };
    if (std::ranges::count_if(gpus, matches) != 1) return std::nullopt;
    return std::ranges::find_if(gpus, matches) - gpus.begin();
  }
  std::size_t index = 0;
  for (const char digit : name) {
    if (digit < '0' || digit > '9' || index >= gpus.size()) return std::nullopt;
    index = index * 10 + (digit - '0');
  }
  if (name.empty() || index >= gpus.size()) return std::nullopt;
  return index;
}

// Which of our variables an entry of the environment sets, if any.
std::optional<std::size_t> variable_of(std::string_view entry) {
  for (std::size_t index = 0; index < kNames.size(); ++index) {
    const std::string_view name = kNames[index];
    if (entry.starts_with(name) && entry.data()[name.size()] == '=') return index;
  }
  return std::nullopt;
}

// Returns how many entries it wrote.
std::size_t write_entries(const ledger::Terms& terms, const Selection& selection,
                          const char* pipe_directory, Entry* entries) {
  write_visible_devices(terms, selection, entries[0]);
  if (pipe_directory == nullptr) return 1;
  std::snprintf(entries[1].data(), sizeof(Entry), "%s=%s", kPipeDirectory, pipe_directory);
  if (terms.mode != ledger::Mode::kOverlap) return 2;
  std::snprintf(entries[2].data(), sizeof(Entry), "%s=%u", kThreadPercentage,
                thread_percentage(terms, selection, std::getenv(kThreadPercentage)));
  return 3;
}

}  // namespace

Selection select_gpus(const char* visible_devices, std::span<const ledger::GpuTerms> gpus) {
  Selection selection;
  if (visible_devices == nullptr) {
    for (; selection.count < gpus.size(); ++selection.count) {
      selection.indices[selection.count] = selection.count;
    }
    return selection;
  }
  for (const char* rest = visible_devices;; ++rest) {
    const std::size_t size = std::strcspn(rest, ",");
    const std::optional<std::size_t> index = find_gpu({rest, size}, gpus);
    if (!index || std::count(selection.indices.begin(), selection.indices.begin() + selection.count,
                             *index) != 0) {
      break;
    }
    selection.indices[selection.count++] = *index;
    rest += size;
    if (*rest == '\0') break;
  }
  return selection;
}

void write_visible_devices(const ledger::Terms& terms, const Selection& selection, Entry& entry) {
  int size = std::snprintf(entry.data(), entry.size(), "%s=", kVisibleDevices);
  for (std::size_t ordinal = 0; ordinal < selection.count; ++ordinal) {
    size += std::snprintf(&entry[size], entry.size() - size, "%s%s", ordinal != 0 ? "," : "",
                          terms.gpus[selection.indices[ordinal]].uuid.data());
  }
}

unsigned thread_percentage(const ledger::Terms& terms, const Selection& selection,
                           const char* own) {
  std::uint64_t share = ledger::kWholeCompute;
  for (std::size_t ordinal = 0; ordinal < selection.count; ++ordinal) {
    const std::uint32_t compute = terms.gpus[selection.indices[ordinal]].compute;
    if (compute != 0) {
      share = std::min<std::uint64_t>(share, compute / std::max(terms.processes, 1U));
    }
  }
  const std::uint64_t chosen = own != nullptr ? hami::parse_percent(own).value_or(0) : 0;
  if (chosen != 0 && chosen != terms.launch_percentage * std::uint64_t{100}) {
    share = std::min(share, chosen);
  }
  return std::max<unsigned>(share / 100, 1);
}

DriverEnvironment::DriverEnvironment(const ledger::Terms& terms, const Selection& selection,
                                     const char* pipe_directory)
    : original_(__environ) {
  static_assert(kNames.size() == kVariables);
  std::size_t size = 0;
  while (original_ != nullptr && original_[size] != nullptr) ++size;
  snapshot_ = Buffer<char*>(size + kVariables + 1);
  char** copy = allocate_for_ever<char*>(snapshot_.size());
  auto* entries = allocate_for_ever<Entry>(kVariables);
  if (copy == nullptr || entries == nullptr) return;

  const std::size_t written = write_entries(terms, selection, pipe_directory, entries);
  managed_ = terms.allows_own_mps() ? written : kVariables;
  char** next = copy;
  for (Entry& entry : std::span(entries, written)) *next++ = entry.data();
  for (char* entry : std::span(original_, size)) {
    const std::optional<std::size_t> variable = variable_of(entry);
    if (!variable || *variable >= managed_) {
      *next++ = entry;
    } else if (displaced_[*variable] == nullptr) {
      displaced_[*variable] = entry;
    }
  }
  std::copy_n(copy, snapshot_.size(), snapshot_.begin());
  copy_ = copy;
  __atomic_store_n(&__environ, copy_, __ATOMIC_RELEASE);
}

DriverEnvironment::~DriverEnvironment() {
  if (copy_ == nullptr) return;
  if (__environ == copy_ && std::equal(snapshot_.begin(), snapshot_.end(), copy_)) {
    __atomic_store_n(&__environ, original_, __ATOMIC_RELEASE);
    return;
  }
  // Somebody has set a variable meanwhile. Going back to the original would lose it, and that array
  // may have been freed.
  for (std::size_t index = 0; index < managed_; ++index) {
    if (displaced_[index] != nullptr) {
      putenv(displaced_[index]);
    } else {
      unsetenv(kNames[index]);
    }
  }
}

}  // namespace gpuslice::quota
