#include "load/workload.h"

#include <algorithm>
#include <array>
#include <csignal>
#include <random>
#include <thread>
#include <vector>

#include "load/driver.h"

namespace gpuslice::load {
namespace {

using Clock = std::chrono::steady_clock;
using Handle = void*;

constexpr char kSpinPtx[] =
#include "spin_ptx.inc"
    ;
constexpr unsigned kThreadsInBlock = 32;

double seconds(Clock::duration length) { return std::chrono::duration<double>(length).count(); }

void open_device(int ordinal) {
  int device = 0;
  Handle context = nullptr;
  Function("cuInit")(0U);
  Function("cuDeviceGet")(&device, ordinal);
  Function("cuDevicePrimaryCtxRetain")(&context, device);
  Function("cuCtxSetCurrent")(context);

  constexpr int kMultiprocessorCount = 16;
  char name[256] = {};
  int multiprocessors = 0;
  Bytes free = 0, total = 0;
  Function("cuDeviceGetName")(name, int{sizeof name}, device);
  Function("cuDeviceGetAttribute")(&multiprocessors, kMultiprocessorCount, device);
  Function("cuMemGetInfo_v2")(&free, &total);
  fmt::print("{}: {} SMs, {} free of {}\n", name, multiprocessors, format_size(free),
             format_size(total));
}

// Launches one spin kernel into the default stream each time that it is called.
class Launcher {
 public:
  explicit Launcher(const Workload& workload)
      : path_(workload.launch),
        nanoseconds_(workload.kernel_time.count()),
        shape_{workload.blocks},
        launch_(std::string(kCalls.at(static_cast<size_t>(path_))) +
                (workload.per_thread_stream ? "_ptsz" : "")) {
    Handle module = nullptr;
    Function("cuModuleLoadData")(&module, kSpinPtx);
    Function("cuModuleGetFunction")(&kernel_, module, "gpuslice_spin");
    if (path_ != Launch::kGraph) return;

    const KernelNode description{kernel_, shape_, &parameter_};
    Handle graph = nullptr, node = nullptr;
    Function("cuGraphCreate")(&graph, 0U);
    Function("cuGraphAddKernelNode")(&node, graph, nullptr, size_t{0}, &description);
    Function("cuGraphInstantiate_v2")(&executable_, graph, nullptr, nullptr, size_t{0});
  }
  Launcher(const Launcher&) = delete;

  void operator()() {
    const unsigned blocks = shape_.blocks;
    const Configuration configuration{shape_};
    switch (path_) {
      case Launch::kPlain:
        return launch_(kernel_, blocks, 1U, 1U, kThreadsInBlock, 1U, 1U, 0U, nullptr, &parameter_,
                       nullptr);
      case Launch::kExtended:
        return launch_(&configuration, kernel_, &parameter_, nullptr);
      case Launch::kCooperative:
        return launch_(kernel_, blocks, 1U, 1U, kThreadsInBlock, 1U, 1U, 0U, nullptr, &parameter_);
      case Launch::kGraph:
        return launch_(executable_, nullptr);
    }
  }

 private:
  static constexpr std::array kCalls = {"cuLaunchKernel", "cuLaunchKernelEx",
                                        "cuLaunchCooperativeKernel", "cuGraphLaunch"};

  struct Shape {
    unsigned blocks, grid_y = 1, grid_z = 1, threads = kThreadsInBlock, block_y = 1, block_z = 1;
    unsigned shared_memory = 0;
  };
  struct Configuration {  // CUlaunchConfig
    Shape shape;
    Handle stream = nullptr, attributes = nullptr;
    unsigned attribute_count = 0;
  };
  struct KernelNode {  // CUDA_KERNEL_NODE_PARAMS_v1
    Handle kernel;
    Shape shape;
    void** parameters;
    void** extra = nullptr;
  };

  Launch path_;
  uint64_t nanoseconds_;
  void* parameter_ = &nanoseconds_;
  Shape shape_;
  Function launch_;
  Handle kernel_ = nullptr, executable_ = nullptr;
};

// Keeps the host two strides ahead of the GPU: far enough that the GPU never runs dry, and near
// enough to know how much has been done.
class Window {
 public:
  explicit Window(const Workload& workload)
      : stride_(std::clamp<int64_t>(
            std::chrono::milliseconds(10) / std::max(workload.kernel_time, Clock::duration(1)), 1,
            256)),
        record_(workload.per_thread_stream ? "cuEventRecord_ptsz" : "cuEventRecord") {
    constexpr unsigned kBlockingAndUntimed = 0x3;
    for (Handle& event : events_) Function("cuEventCreate")(&event, kBlockingAndUntimed);
  }

  // Returns how many kernels are known to have finished, if that has just been learnt.
  std::optional<int64_t> advance(int64_t launched) {
    if (launched % stride_ != 0) return std::nullopt;
    const int64_t strides = launched / stride_;
    record_(events_.at(strides % 2), nullptr);
    wait_(events_.at((strides + 1) % 2));
    return launched - stride_;
  }

 private:
  int64_t stride_;
  Function record_, wait_{"cuEventSynchronize"};
  std::array<Handle, 2> events_{};
};

// The batches of a workload that waits for each.
class Steps {
 public:
  explicit Steps(const Workload& workload) : workload_(workload) {}

  // Call when a batch has finished.
  void wait_for_next() {
    if (workload_.steps) {
      fmt::print("step {:.6f} {:.6f}\n", seconds(began_.time_since_epoch()),
                 seconds(Clock::now().time_since_epoch()));
    }
    std::this_thread::sleep_for(workload_.pause);
    due_ += std::chrono::duration_cast<Clock::duration>(workload_.period * spread_(random_));
    std::this_thread::sleep_until(due_);
    began_ = Clock::now();
  }

 private:
  const Workload& workload_;
  Clock::time_point began_ = Clock::now();
  Clock::time_point due_ = began_;
  std::minstd_rand random_;  // NOLINT(cert-msc32-c,cert-msc51-cpp): runs are to be comparable
  std::uniform_real_distribution<> spread_{0.6, 1.4};
};

void work_on_host(Clock::duration time) {
  for (const auto end = Clock::now() + time; Clock::now() < end;) {
  }
}

void report_progress(int64_t finished) {
  fmt::print("{:.6f} {}\n", seconds(Clock::now().time_since_epoch()), finished);
}

void run_kernels(const Workload& workload) {
  Launcher launch(workload);
  const Function synchronize("cuCtxSynchronize");
  const bool pauses = workload.pause.count() > 0 || workload.period.count() > 0 || workload.steps;
  std::optional<Window> window;
  if (!pauses && (workload.duration || workload.progress)) window.emplace(workload);

  const auto start = Clock::now();
  int64_t launched = 0;
  Steps steps(workload);
  while (launched != workload.kernels &&
         !(workload.duration && Clock::now() - start >= *workload.duration)) {
    if (workload.host_time.count() > 0) work_on_host(workload.host_time);
    launch();
    ++launched;
    auto finished = window ? window->advance(launched) : std::nullopt;
    const bool rests = pauses && launched % workload.batch == 0;
    if (rests) {
      synchronize();
      finished = launched;
    }
    if (workload.progress && finished) report_progress(*finished);
    if (rests) steps.wait_for_next();
  }
  synchronize();
  if (workload.progress) report_progress(launched);
  const double elapsed = seconds(Clock::now() - start);
  const double busy = static_cast<double>(launched) * seconds(workload.kernel_time);
  fmt::print("ran {} kernels of {:g} ms in {:.3f} s, {:.0f}% of the time\n", launched,
             1000 * seconds(workload.kernel_time), elapsed, 100 * busy / elapsed);
}

// Calls `visit` with each part of the memory and what belongs there, which is the same every time.
template <typename Visit>
void for_each_part(Bytes size, const Visit& visit) {
  std::mt19937_64 random;  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  std::vector<uint64_t> words(kMiB / sizeof(uint64_t));
  for (Bytes offset = 0; offset < size; offset += kMiB) {
    std::ranges::generate(words, std::ref(random));
    visit(offset, std::string_view(reinterpret_cast<const char*>(words.data()),
                                   std::min(kMiB, size - offset)));
  }
}

void verify(uint64_t address, Bytes size, const sigset_t& go_on) {
  const Function write("cuMemcpyHtoD_v2");
  const Function read("cuMemcpyDtoH_v2");
  for_each_part(size, [&](Bytes offset, std::string_view bytes) {
    write(address + offset, bytes.data(), bytes.size());
  });
  fmt::print("filled\n");
  int signal = 0;
  sigwait(&go_on, &signal);
  fmt::print("reading\n");
  for_each_part(size, [&](Bytes offset, std::string_view bytes) {
    std::string found(bytes.size(), '\0');
    read(found.data(), address + offset, found.size());
    if (found == bytes) return;
    throw Error(Code::kGpuFault, fmt::format("the memory has changed, in MiB {}", offset / kMiB));
  });
  fmt::print("unchanged\n");
}

}  // namespace

void run(const Workload& workload) {
  sigset_t go_on;
  sigemptyset(&go_on);
  sigaddset(&go_on, SIGUSR1);
  if (workload.verifies) sigprocmask(SIG_BLOCK, &go_on, nullptr);  // before the driver has threads
  open_device(workload.device);
  if (workload.memory > 0) {
    uint64_t address = 0;
    Function("cuMemAlloc_v2")(&address, workload.memory);
    fmt::print("allocated {}\n", format_size(workload.memory));
    if (workload.verifies) verify(address, workload.memory, go_on);
  }
  if (workload.kernels != 0) run_kernels(workload);
}

}  // namespace gpuslice::load
