// What the library has in place of a C++ runtime.
//
// Rules for all of src/quota. It runs inside other people's programs, on their glibc, possibly
// before their constructors and after their destructors:
// - No constructors or destructors of statics, no exceptions, no `new`. Only the libc functions in
//   imports.txt; the link fails on anything else.
// - Failure is a CUresult and a line on stderr. Leave errno, signals, umask and stdout alone.
// - Do nothing until the program calls CUDA or NVML, unless it is MPS's control program
//   (own_mps.cc), or is about to leave its slice behind (hooks/ways_out.cc).
#pragma once

#include <sys/mman.h>

#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <ctime>
#include <new>
#include <utility>

namespace gpuslice::quota {

inline constexpr std::uint64_t kMiB = 1 << 20;

class KeepErrno {
 public:
  KeepErrno() = default;
  KeepErrno(const KeepErrno&) = delete;
  ~KeepErrno() { errno = saved_; }

 private:
  int saved_ = errno;
};

// Before glibc 2.33 free() may set errno. Compilers assume otherwise, and would drop a KeepErrno.
inline void deallocate(void* memory) {
  volatile int& error = errno;
  const int saved = error;
  std::free(memory);
  error = saved;
}

// Zeroed memory to be given to deallocate(), or null.
template <typename T>
T* allocate(std::size_t count) {
  const KeepErrno keep;
  return static_cast<T*>(std::calloc(count, sizeof(T)));  // NOLINT(bugprone-sizeof-expression)
}

// Zeroed memory that is never freed, and that a leak checker in the program does not see; or null.
template <typename T>
T* allocate_for_ever(std::size_t count) {
  const KeepErrno keep;
  // NOLINTNEXTLINE(bugprone-sizeof-expression)
  void* memory =
      mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return memory != MAP_FAILED ? static_cast<T*>(memory) : nullptr;
}

// A new object to be given to deallocate(), or null.
template <typename T, typename... Arguments>
T* make(Arguments&&... arguments) {
  T* memory = allocate<T>(1);
  return memory != nullptr ? new (memory) T{std::forward<Arguments>(arguments)...} : nullptr;
}

// An array that lasts for a scope. It is empty if there was no memory for it.
template <typename T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(std::size_t size)
      : data_(allocate<T>(size)), size_(data_ != nullptr ? size : 0) {}
  Buffer(Buffer&& other) noexcept { *this = std::move(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Buffer() { deallocate(static_cast<void*>(data_)); }

  T* begin() const { return data_; }
  T* end() const { return data_ + size_; }
  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T& operator[](std::size_t index) const { return data_[index]; }
  void truncate(std::size_t size) { size_ = size < size_ ? size : size_; }

 private:
  T* data_ = nullptr;
  std::size_t size_ = 0;
};

// Between the threads of one process. Unlocking is a plain store, which makes it half the price of
// a mutex; in return, a waiter polls.
class Lock {
 public:
  void lock() {
    if (taken_.exchange(true, std::memory_order_acquire)) [[unlikely]]
      wait();
  }
  void unlock() { taken_.store(false, std::memory_order_release); }

 private:
  [[gnu::cold, gnu::noinline]] void wait() {
    const KeepErrno keep;
    timespec nap{.tv_nsec = 1000};
    for (int spins = 0; taken_.load(std::memory_order_relaxed) ||
                        taken_.exchange(true, std::memory_order_acquire);) {
      if (spins < 1000) {
        ++spins;
        continue;
      }
      nanosleep(&nap, nullptr);
      if (nap.tv_nsec < 500'000) nap.tv_nsec *= 2;
    }
  }

  std::atomic<bool> taken_ = false;
};

class Locked {
 public:
  explicit Locked(Lock& lock) : lock_(lock) { lock_.lock(); }
  Locked(const Locked&) = delete;
  ~Locked() { lock_.unlock(); }

 private:
  Lock& lock_;
};

constexpr std::uint64_t minus(std::uint64_t a, std::uint64_t b) { return a > b ? a - b : 0; }

// Sizes come from the program. One that overflows stays huge, and is refused.
constexpr std::uint64_t times(std::uint64_t a, std::uint64_t b) {
  std::uint64_t product = 0;
  return __builtin_mul_overflow(a, b, &product) ? UINT64_MAX : product;
}
constexpr std::uint64_t plus(std::uint64_t a, std::uint64_t b) {
  return a + b < a ? UINT64_MAX : a + b;
}
constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t unit) {
  return plus(value, unit - 1) / unit * unit;
}

}  // namespace gpuslice::quota
