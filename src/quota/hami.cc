#include "quota/hami.h"

#include <fcntl.h>
#include <strings.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

#include "ledger/locks.h"
#include "quota/log.h"
#include "quota/runtime.h"

namespace gpuslice::quota::hami {
namespace {

constexpr const char* kMemoryVariable = "CUDA_DEVICE_MEMORY_LIMIT";
constexpr const char* kComputeVariable = "CUDA_DEVICE_SM_LIMIT";
constexpr const char* kPolicyVariable = "GPU_CORE_UTILIZATION_POLICY";
constexpr const char* kLedgerVariable = "CUDA_DEVICE_MEMORY_SHARED_CACHE";
constexpr const char* kDefaultLedger = "/tmp/cudevshr.cache";

constexpr const char* kOverrideFile = "/overrideEnv";
// What HAMi-core reads besides, or HAMi's device plugin sets for it.
constexpr std::array kIgnoredVariables{"ACTIVE_OOM_KILLER",  "CUDA_DISABLE_CONTROL",
                                       "CUDA_OVERSUBSCRIBE", "CUDA_REDIRECT",
                                       "CUDA_TASK_PRIORITY", "RECORD_KERNEL_INTERVAL"};

using Limits = std::array<std::uint64_t, ledger::kMaxGpus>;
using Parser = std::optional<std::uint64_t> (*)(std::string_view);

// Empty is the same as unset.
const char* variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : nullptr;
}

// Removes a letter, in either case, from the front of the text.
bool skip(std::string_view& text, char lower) {
  const bool found =
      !text.empty() && (text[0] == lower || (lower >= 'a' && text[0] == lower - 'a' + 'A'));
  if (found) text.remove_prefix(1);
  return found;
}

struct Decimal {
  std::uint64_t digits = 0;
  std::uint64_t divisor = 1;

  // Rounds down, but never to zero, which would mean no limit.
  std::optional<std::uint64_t> scaled(std::uint64_t unit) const {
    const __uint128_t value = static_cast<__uint128_t>(digits) * unit / divisor;
    if (value > UINT64_MAX || (value == 0 && digits != 0)) return std::nullopt;
    return value;
  }
};

// Removes a number, and the spaces after it, from the front of the text.
std::optional<Decimal> take_decimal(std::string_view& text) {
  Decimal number;
  int count = 0;
  const auto take_digits = [&](std::uint64_t step) {
    for (; !text.empty() && text[0] >= '0' && text[0] <= '9'; text.remove_prefix(1), ++count) {
      number.digits = number.digits * 10 + (text[0] - '0');
      number.divisor *= step;
    }
  };
  take_digits(1);
  if (skip(text, '.')) take_digits(10);
  while (skip(text, ' ')) {
  }
  if (count == 0 || count > 19) return std::nullopt;
  return number;
}

bool complain(const char* name, const char* value, const char* expected) {
  log(Level::kError, "cannot read %s=\"%.100s\": expected %s", name, value, expected);
  return false;
}

// NAME is the limit for every GPU, and NAME_i overrides it unless it is 0.
bool read_limits(const char* name, Parser parse, const char* expected, Limits& limits) {
  const auto read = [&](const char* full_name, std::uint64_t& limit) {
    const char* text = variable(full_name);
    if (text == nullptr) return true;
    const std::optional<std::uint64_t> value = parse(text);
    if (!value) return complain(full_name, text, expected);
    if (*value != 0) limit = *value;
    return true;
  };
  std::uint64_t general = 0;
  if (!read(name, general)) return false;
  limits.fill(general);
  for (unsigned ordinal = 0; ordinal < limits.size(); ++ordinal) {
    ledger::Text<48> numbered;
    std::snprintf(numbered.data(), numbered.size(), "%s_%u", name, ordinal);
    if (!read(numbered.data(), limits[ordinal])) return false;
  }
  return true;
}

bool apply_policy(Limits& compute) {
  const char* policy = variable(kPolicyVariable);
  if (policy == nullptr || strcasecmp(policy, "default") == 0 || strcasecmp(policy, "force") == 0) {
    return true;
  }
  compute.fill(0);
  return strcasecmp(policy, "disable") == 0 ||
         complain(kPolicyVariable, policy, "default, force or disable");
}

bool check_log_level() {
  const char* level = variable(kLogLevelVariable);
  return level == nullptr || level[std::strspn(level, "0123456789")] == '\0' ||
         complain(kLogLevelVariable, level, "a number from 0 to 4");
}

// HAMi-core's own state file begins with this number.
bool is_hami_state(const char* path) {
  constexpr std::int32_t kMark = 19920718;
  const int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY | O_NOFOLLOW);
  if (fd < 0) return false;
  std::int32_t mark = 0;
  const bool found = pread(fd, &mark, sizeof mark, 0) == sizeof mark && mark == kMark;
  close(fd);
  return found;
}

bool is_in_use(const char* path) {
  const int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY | O_NOFOLLOW);
  if (fd < 0) return false;
  const bool found =
      ledger::find_lock(fd, ledger::slot_bytes(0, ledger::kMaxProcesses)).has_value();
  close(fd);
  return found;
}

bool is_limit(std::string_view entry) {
  return (entry.starts_with(kMemoryVariable) || entry.starts_with(kComputeVariable)) &&
         !entry.ends_with('=');
}

bool is_pacing_disabled() {
  const char* policy = variable(kPolicyVariable);
  return policy != nullptr && strcasecmp(policy, "disable") == 0;
}

}  // namespace

std::optional<std::uint64_t> parse_size(std::string_view text) {
  const std::optional<Decimal> number = take_decimal(text);
  if (!number) return std::nullopt;
  const int shift = skip(text, 'k')   ? 10
                    : skip(text, 'm') ? 20
                    : skip(text, 'g') ? 30
                    : skip(text, 't') ? 40
                                      : 0;
  if (shift != 0) skip(text, 'i');
  skip(text, 'b');
  if (!text.empty() || (shift == 0 && number->divisor != 1)) return std::nullopt;
  return number->scaled(std::uint64_t{1} << shift);
}

std::optional<std::uint64_t> parse_percent(std::string_view text) {
  const std::optional<Decimal> number = take_decimal(text);
  skip(text, '%');
  return number && text.empty() ? number->scaled(100) : std::nullopt;
}

bool is_wanted() {
  for (char** entry = __environ; entry != nullptr && *entry != nullptr; ++entry) {
    if (is_limit(*entry)) return true;
  }
  return variable(kLedgerVariable) != nullptr || is_in_use(ledger_path().data());
}

bool read_terms(ledger::Terms& terms) {
  Limits memory;
  Limits compute;
  if (!read_limits(kMemoryVariable, parse_size, "a size, such as 512m or 1.5g", memory) ||
      !read_limits(kComputeVariable, parse_percent, "a percentage, such as 25", compute) ||
      !apply_policy(compute) || !check_log_level()) {
    return false;
  }
  terms = {.mode = ledger::Mode::kIsolated};
  for (std::size_t ordinal = 0; ordinal < ledger::kMaxGpus; ++ordinal) {
    terms.gpus[ordinal].memory_limit = memory[ordinal] != 0 ? memory[ordinal] : ledger::kUncapped;
    terms.gpus[ordinal].compute = compute[ordinal] < ledger::kWholeCompute ? compute[ordinal] : 0;
  }
  return true;
}

void take_jobs_limits(ledger::View& view, ledger::Terms& terms) {
  if (!view.has_members()) return;
  for (std::size_t ordinal = 0; ordinal < ledger::kMaxGpus; ++ordinal) {
    ledger::GpuTerms& left = view.head().terms[0].terms.gpus[ordinal];
    ledger::GpuTerms& own = terms.gpus[ordinal];
    const std::uint64_t memory = std::atomic_ref(left.memory_limit);
    const std::uint32_t compute = std::atomic_ref(left.compute);
    if (own.memory_limit == ledger::kUncapped && memory != 0) own.memory_limit = memory;
    if (own.compute == 0 && compute < ledger::kWholeCompute && !is_pacing_disabled()) {
      own.compute = compute;
    }
  }
}

void leave_limits(ledger::View& view, const ledger::Terms& terms) {
  const bool is_first = !view.has_members();
  bool differs = false;
  const auto leave = [&](auto& field, auto own, auto none) {
    const std::atomic_ref left(field);
    if (is_first || left == none || left == 0) left = own;
    differs = differs || (left != own && own != none);
  };
  for (std::size_t ordinal = 0; ordinal < ledger::kMaxGpus; ++ordinal) {
    ledger::GpuTerms& left = view.head().terms[0].terms.gpus[ordinal];
    leave(left.memory_limit, terms.gpus[ordinal].memory_limit, ledger::kUncapped);
    leave(left.compute, terms.gpus[ordinal].compute, 0U);
  }
  if (!differs) return;
  log(Level::kWarning,
      "this process keeps to its own limits, which are not those of the job that is running on %s",
      view.path());
}

void name_ignored(bool in_slice) {
  for (const char* name : kIgnoredVariables) {
    if (variable(name) == nullptr) continue;
    log(Level::kWarning, "%s is ignored: this library does not have that part of HAMi-core", name);
  }
  if (access(kOverrideFile, F_OK) == 0) {
    log(Level::kWarning, "%s is ignored: put its variables in the environment", kOverrideFile);
  }
  for (char** entry = __environ; in_slice && entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (!is_limit(text) && !text.starts_with(kLedgerVariable) && !text.starts_with(kPolicyVariable))
      continue;
    log(Level::kWarning, "%.*s is ignored: in a slice, the slice's limits hold",
        static_cast<int>(std::strcspn(*entry, "=")), *entry);
  }
}

ledger::Text<PATH_MAX> ledger_path() {
  const char* path = secure_getenv(kLedgerVariable);
  if (path == nullptr || *path == '\0') path = kDefaultLedger;
  ledger::Text<PATH_MAX> text;
  // A file that HAMi-core has written, and may still be using, is left to it.
  std::snprintf(text.data(), text.size(), "%s%s", path, is_hami_state(path) ? ".gpuslice" : "");
  return text;
}

}  // namespace gpuslice::quota::hami
