// include/gpuslice.h, translated to the core. No exception gets past guarded().
#include <gpuslice.h>

#include <cstdlib>
#include <cstring>
#include <memory>

#include "base/cold_start.h"
#include "base/text.h"
#include "client/client.h"
#include "entry/enclosing.h"
#include "protocol/json.h"
#include "ranks/gpus.h"
#include "ranks/origin.h"
#include "ranks/rank.h"

using namespace gpuslice;

struct gpuslice_mps_rank {
  ranks::Rank rank;
  std::vector<char*> variables = exec_array(rank.variables());
};

namespace {

static_assert(GPUSLICE_INVALID == int(Code::kInvalid) && GPUSLICE_MPS == int(Code::kMps) &&
              GPUSLICE_GPU_FAULT == int(Code::kGpuFault));

thread_local std::string last_error;

gpuslice_result note_failure() noexcept {
  try {
    try {
      throw;
    } catch (const std::exception& failure) {
      last_error = printable(failure.what());
      const auto* error = dynamic_cast<const Error*>(&failure);
      return error != nullptr ? static_cast<gpuslice_result>(error->code()) : GPUSLICE_SYSTEM;
    }
  } catch (...) {
    last_error = "out of memory";  // This fits inside the string object, so it allocates nothing.
    return GPUSLICE_SYSTEM;
  }
}

template <typename Body>
gpuslice_result guarded(Body body) noexcept {
  try {
    body();
    return GPUSLICE_OK;
  } catch (...) {
    return note_failure();
  }
}

template <typename Pointee>
void require_given(const Pointee* argument, const char* name) {
  if (argument == nullptr) throw Error(Code::kInvalid, fmt::format("`{}` is NULL", name));
}

char* hand_over(const std::string& text) {
  char* copy = strdup(text.c_str());
  if (copy == nullptr) throw std::bad_alloc();
  return copy;
}

std::vector<std::string> gpu_list(const char* gpus) {
  if (gpus == nullptr) return {};
  std::vector<std::string> ids = words(gpus, ", ");
  if (ids.empty()) {
    throw Error(Code::kInvalid, "the list of GPUs is empty", "leave it out to use them all");
  }
  return ids;
}

std::string text_of(const char* option, const char* what) {
  if (option == nullptr) return {};
  if (*option == '\0') {
    throw Error(Code::kInvalid, fmt::format("the {} is empty", what), "leave it out, or give one");
  }
  return option;
}

// `size` tells which members a caller has, so a new one must never fit in the padding at the end.
constexpr std::size_t kFirstSize =
    offsetof(gpuslice_mps_options, thread_percentage) + sizeof(double);
static_assert(sizeof(gpuslice_mps_options) == kFirstSize, "read only the members within `size`");

ranks::Options read_options(const gpuslice_mps_options* given) {
  if (given == nullptr) return {};
  constexpr std::size_t kLargestSize = 4096;
  if (given->size < kFirstSize || given->size > kLargestSize) {
    throw Error(Code::kInvalid, fmt::format("the options' size is {}", given->size),
                "set it to sizeof(gpuslice_mps_options)");
  }
  const std::string_view bytes(reinterpret_cast<const char*>(given), given->size);
  if (bytes.find_first_not_of('\0', sizeof *given) != std::string_view::npos) {
    throw Error(Code::kInvalid, "an option is set that libgpuslice " GPUSLICE_VERSION " lacks",
                "leave it zero, or use a later libgpuslice");
  }
  return {text_of(given->name, "name"), given->thread_percentage, gpu_list(given->gpus),
          text_of(given->pipe_directory, "pipe directory"),
          text_of(given->log_directory, "log directory")};
}

constexpr Milliseconds kTimeout = 20s;
constexpr Compute kOnePercent = kWholeGpu / 100;

mps::Daemon any_daemon() {
  return mps::Daemon({mps::default_pipe_directory(), variable(mps::kLogVariable).value_or("")});
}

mps::Daemon own_daemon() {
  if (const auto terms = enclosing_slice(); terms && !terms->allows_own_mps()) {
    throw Error(Code::kDenied, "inside a slice, MPS belongs to the agent and serves other jobs too",
                "use `gpuslice set` or `gpuslice stop`");
  }
  return any_daemon();
}

pid_t find_or_start_server() {
  if (const mps::Daemon daemon = any_daemon(); is_alive(daemon.presence(Deadline(kTimeout)))) {
    // With a server listed, this only waits for it to be ready.
    const Deadline deadline(daemon.is_starting_server() ? kColdStart : kTimeout);
    if (!daemon.servers(deadline).empty()) return daemon.start_server(deadline).pid;
  }
  const mps::Daemon daemon = own_daemon();
  const mps::Started started = daemon.start({}, Deadline(kTimeout));
  try {
    return daemon.start_server(Deadline(kColdStart)).pid;
  } catch (const Error&) {
    if (started != mps::Started::kReused) daemon.stop(Deadline(kTimeout));
    throw;
  }
}

}  // namespace

const char* gpuslice_version() { return GPUSLICE_VERSION; }

const char* gpuslice_last_error() { return last_error.c_str(); }

void gpuslice_free(char* text) { std::free(text); }

gpuslice_result gpuslice_status(int ended_too, char** json) {
  return guarded([&] {
    require_given(json, "json");
    *json = hand_over(protocol::encode(Client().status({.ended_too = ended_too != 0})));
  });
}

gpuslice_result gpuslice_stop(const char* name) {
  return guarded([&] {
    require_given(name, "name");
    Client().stop(name);
  });
}

gpuslice_result gpuslice_mps_check(const char* gpus) {
  return guarded([&] { ranks::check_available(gpu_list(gpus)); });
}

gpuslice_result gpuslice_mps_enter(const gpuslice_mps_options* options, gpuslice_mps_rank** rank) {
  return guarded([&] {
    require_given(rank, "rank");
    *rank = new gpuslice_mps_rank{ranks::Rank(read_options(options))};
  });
}

const char* const* gpuslice_mps_variables(const gpuslice_mps_rank* rank) {
  return rank != nullptr ? rank->variables.data() : nullptr;
}

gpuslice_result gpuslice_mps_leave(gpuslice_mps_rank* rank) {
  const std::unique_ptr<gpuslice_mps_rank> owned(rank);
  return guarded([&] {
    if (owned) owned->rank.leave();
  });
}

gpuslice_result gpuslice_local_device(int* local_rank, int* device) {
  return guarded([&] {
    require_given(local_rank, "local_rank");
    require_given(device, "device");
    const int rank = *local_rank >= 0 ? *local_rank : ranks::local_rank().value_or(0);
    const int count = ranks::device_count();
    if (count == 0) {
      throw Error(Code::kNoDriver, "CUDA shows this process no GPU", "check CUDA_VISIBLE_DEVICES");
    }
    *local_rank = rank;
    *device = rank % count;
  });
}

gpuslice_result gpuslice_mps_daemon_directory(char** path) {
  return guarded([&] {
    require_given(path, "path");
    *path = hand_over(mps::default_pipe_directory());
  });
}

gpuslice_result gpuslice_mps_daemon_start() {
  return guarded([] { own_daemon().start({}, Deadline(kTimeout + kColdStart)); });
}

gpuslice_result gpuslice_mps_daemon_server(int* server) {
  return guarded([&] {
    require_given(server, "server");
    *server = find_or_start_server();
  });
}

gpuslice_result gpuslice_mps_daemon_stop() {
  return guarded([] { own_daemon().stop(Deadline(kTimeout)); });
}

gpuslice_result gpuslice_mps_daemon_get_percentage(int server, int* percentage) {
  return guarded([&] {
    require_given(percentage, "percentage");
    *percentage = any_daemon().thread_percentage(server, Deadline(kTimeout)) / kOnePercent;
  });
}

gpuslice_result gpuslice_mps_daemon_set_percentage(int server, int percentage) {
  return guarded([&] {
    // The clamp only prevents an overflow: 0 and 101 are still out of range, and are refused.
    const Compute wanted = std::clamp(percentage, 0, 101) * kOnePercent;
    own_daemon().set_thread_percentage(server, wanted, Deadline(kTimeout));
  });
}
