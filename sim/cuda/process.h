// The driver's state in one process. One lock covers all of it, and only waits let go of the lock.
// A call that fails throws its CUresult, which `call` returns.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <type_traits>
#include <typeinfo>
#include <unordered_map>
#include <vector>

#include "cuda/entry.h"
#include "machine/mps_protocol.h"

namespace sim::cuda {

struct Failure {
  Result result;
};
[[noreturn]] void fail(Result result);

inline void require(bool condition, Result otherwise = kInvalidValue) {
  if (!condition) fail(otherwise);
}

// What a caller's pointer points to.
template <typename T>
T& at(T* pointer) {
  require(pointer != nullptr);
  return *pointer;
}

constexpr uint64_t round_up(uint64_t size, uint64_t unit) {
  return (size + unit - 1) / unit * unit;
}

// For state that must outlast the program's exit handlers, which may still call the driver.
template <typename T>
T& immortal() noexcept {
  return *new (std::nothrow) T;
}

struct Context;

// Whatever a Handle can name.
struct Object {
  virtual ~Object() = default;
  Context* context = nullptr;  // Destroying it destroys this.
};

struct Process {
  Machine& machine;
  Membership membership;
  Account& account;
  std::vector<int> gpus;  // By CUDA's ordinal.

  Fd mps_connection;
  double thread_percentage = 100;
  MemoryLimits memory_limits{};

  std::mutex mutex;
  std::condition_variable_any changed;
  std::unordered_map<Handle, std::shared_ptr<Object>> objects;

  AccountId id() const { return membership.id; }
  int gpu(int ordinal) const;
  int ordinal(int gpu) const;
  // Nothing for a place on the host.
  std::optional<int> gpu_at(const Location& location) const;
  int sm_count(int gpu) const;
  uint64_t free_memory(int gpu) const;
};

// Null before cuInit, and for ever in the child of a fork after it. Never destroyed.
extern std::atomic<Process*> the_process;
inline Process& process() { return *the_process.load(std::memory_order_relaxed); }

inline thread_local bool in_host_function = false;

// Waits while the process is locked for a checkpoint, and then keeps a lock from being taken.
class CallInProgress {
 public:
  explicit CallInProgress(Account& account) : account_(account) {
    ++account_.calls;
    if (account_.checkpoint != CheckpointState::kRunning) wait_while_locked();
  }
  CallInProgress(const CallInProgress&) = delete;
  ~CallInProgress() { --account_.calls; }

 private:
  void wait_while_locked();

  Account& account_;
};

// Runs the body of a driver call, which returns nothing or a Result.
template <typename Body>
Result call(Body body) {
  Process* self = the_process;
  if (self == nullptr) return kNotInitialized;
  if (self->account.id != self->id()) return kDeinitialized;  // Our descriptor has been closed.
  if (in_host_function) return kNotPermitted;
  const CallInProgress in_progress(self->account);
  const std::lock_guard lock(self->mutex);
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return kSuccess;
    } else {
      return body();
    }
  } catch (const Failure& failure) {
    return failure.result;
  }
}

// A call that only stores `value()`.
template <typename T, typename Value>
Result report(T* out, Value value) {
  return call([&] {
    T& place = at(out);
    place = static_cast<T>(value());
  });
}

template <typename T>
Handle publish(const std::shared_ptr<T>& object, Context* owner) {
  object->context = owner;
  process().objects[object.get()] = object;
  return object.get();
}

template <typename T>
T* try_find(Handle handle) {
  const auto found = process().objects.find(handle);
  Object* object = found == process().objects.end() ? nullptr : found->second.get();
  return object != nullptr && typeid(*object) == typeid(T) ? static_cast<T*>(object) : nullptr;
}

template <typename T>
T& find(Handle handle, Result otherwise = kInvalidHandle) {
  T* object = try_find<T>(handle);
  if (object == nullptr) fail(otherwise);
  return *object;
}

template <typename T>
std::shared_ptr<T> share(Handle handle, Result otherwise = kInvalidHandle) {
  T& object = find<T>(handle, otherwise);
  return {process().objects[handle], &object};
}

template <typename T>
Result destroy(Handle handle, Result otherwise = kInvalidHandle) {
  return call([&] {
    const auto last = share<T>(handle, otherwise);
    process().objects.erase(handle);
  });
}

// Memory that this process holds on a GPU.
class Charge {
 public:
  enum Kind : uint8_t { kPinned, kManaged };

  explicit Charge(int gpu, uint64_t bytes = 0) : gpu_(gpu) { resize(bytes); }
  Charge(int gpu, Kind kind) : gpu_(gpu), kind_(kind) {}
  Charge(const Charge&) = delete;
  ~Charge() { shrink_to(0); }

  // Fails as out of memory, and then changes nothing.
  void resize(uint64_t bytes);
  void shrink_to(uint64_t bytes) noexcept;
  uint64_t bytes() const { return bytes_; }
  int gpu() const { return gpu_; }

 private:
  int gpu_;
  Kind kind_ = kPinned;
  uint64_t bytes_ = 0;
};

}  // namespace sim::cuda
