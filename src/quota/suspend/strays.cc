#include "quota/suspend/strays.h"

#include <dirent.h>
#include <fcntl.h>
#include <link.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <string_view>

#include "quota/pace/driver.h"

namespace gpuslice::quota::mover {
namespace {

constexpr std::size_t kMostSleepers = 4096;
// Enough to reach past the C library's frames of a wait, and few enough to have little that is old.
constexpr std::size_t kWordsOfStack = 64;

struct CodeRange {
  std::uintptr_t begin;
  std::uintptr_t end;

  bool has(std::uintptr_t address) const { return address >= begin && address < end; }
};

constinit CodeRange driver_code{};

std::size_t read_at(const char* path, void* data, std::size_t size, std::uintptr_t offset) {
  const int fd = open(path, O_RDONLY | O_CLOEXEC);
  if (fd < 0) return 0;
  const ssize_t count = pread(fd, data, size, static_cast<off_t>(offset));
  close(fd);
  return std::max<ssize_t>(count, 0);
}

// Of a thread that is in a system call, or else 0. The line ends with it and the program counter.
std::uintptr_t stack_pointer_of(const char* thread) {
  std::array<char, 320> text{};
  std::snprintf(text.data(), text.size(), "/proc/self/task/%s/syscall", thread);
  std::array<char, 256> line{};
  const std::string_view fields(line.data(), read_at(text.data(), line.data(), line.size() - 1, 0));
  const std::size_t last = fields.rfind(' ');
  const std::size_t before = last != fields.npos ? fields.rfind(' ', last - 1) : fields.npos;
  return before != fields.npos ? std::strtoul(&line[before], nullptr, 16) : 0;
}

// The driver's threads sleep in it as a matter of course. It names them "cuda-EvtHandlr" and
// "cuda00001400006", and any that a checkpoint starts has the mover's name at first.
bool is_the_programs(const char* thread) {
  std::array<char, 320> path{};
  std::snprintf(path.data(), path.size(), "/proc/self/task/%s/comm", thread);
  std::array<char, 16> text{};
  const std::string_view name(text.data(), read_at(path.data(), text.data(), text.size(), 0));
  return !name.starts_with("cuda-") && !name.starts_with("cuda0") &&
         !name.starts_with("gpuslice-mover");
}

template <typename Visit>
void for_each_sleeper(Visit visit) {
  const int threads = open("/proc/self/task", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (threads < 0) return;
  alignas(dirent64) std::array<char, 4096> entries;
  for (long size = 0; (size = syscall(SYS_getdents64, threads, &entries, sizeof entries)) > 0;) {
    for (long at = 0; at < size;) {
      const auto* entry = reinterpret_cast<const dirent64*>(&entries[at]);
      at += entry->d_reclen;
      if (entry->d_name[0] == '.') continue;
      if (const std::uintptr_t stack = stack_pointer_of(entry->d_name)) visit(entry->d_name, stack);
    }
  }
  close(threads);
}

// Through a file, since the thread may end and its stack be unmapped at any moment.
bool returns_to_driver(std::uintptr_t stack) {
  std::array<std::uintptr_t, kWordsOfStack> words{};
  read_at("/proc/self/mem", words.data(), sizeof words, stack);
  return std::ranges::any_of(words, [](std::uintptr_t word) { return driver_code.has(word); });
}

}  // namespace

void Strays::find_driver() {
  const auto look_in = [](dl_phdr_info* object, std::size_t, void* function) {
    for (const ElfW(Phdr) & segment : std::span(object->dlpi_phdr, object->dlpi_phnum)) {
      const std::uintptr_t begin = object->dlpi_addr + segment.p_vaddr;
      const CodeRange range{begin, begin + segment.p_memsz};
      if (segment.p_type == PT_LOAD && range.has(reinterpret_cast<std::uintptr_t>(function))) {
        driver_code = range;
      }
    }
    return 0;
  };
  dl_iterate_phdr(look_in, find_real("cuInit", Loading::kNever));
}

void Strays::take_stock() {
  sleepers_ = Buffer<std::uintptr_t>(kMostSleepers);
  std::size_t count = 0;
  for_each_sleeper([&](const char*, std::uintptr_t stack) {
    if (count < sleepers_.size()) sleepers_[count++] = stack;
  });
  sleepers_.truncate(count);
  looked_at_ = pace::monotonic_now();
}

bool Strays::has_one() {
  const pace::Nanos now = pace::monotonic_now();
  if (now - looked_at_ < pace::kSecond) return false;
  looked_at_ = now;
  bool is_found = false;
  for_each_sleeper([&](const char* thread, std::uintptr_t stack) {
    is_found = is_found || (std::ranges::count(sleepers_, stack) == 0 && returns_to_driver(stack) &&
                            is_the_programs(thread));
  });
  return is_found;
}

}  // namespace gpuslice::quota::mover
