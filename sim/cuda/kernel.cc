// The ways to launch a kernel.
#include "cuda/kernel.h"

#include <algorithm>
#include <cstring>

#include "cuda/capture.h"
#include "cuda/cost.h"
#include "cuda/device.h"
#include "cuda/module.h"

namespace sim::cuda {
namespace {

// Every parameter of the known kernels has 64 bits.
uint64_t parameter(const KernelLaunch& launch, size_t index) {
  constexpr uintptr_t kBufferKey = 1;
  const void* source = launch.parameters != nullptr ? launch.parameters[index] : nullptr;
  for (void** pair = launch.extra; pair != nullptr && *pair != nullptr; pair += 2) {
    if (reinterpret_cast<uintptr_t>(*pair) == kBufferKey) {
      source = static_cast<const char*>(pair[1]) + 8 * index;
    }
  }
  if (source == nullptr) fail(kInvalidValue);
  uint64_t value = 0;
  std::memcpy(&value, source, sizeof value);
  return value;
}

uint64_t volume(const Dimensions& size) { return uint64_t{size.x} * size.y * size.z; }

// Blocks that do not fit on the multiprocessors wait for those that do.
uint64_t waves(const LaunchShape& shape, int gpu) {
  const uint64_t resident = process().sm_count(gpu) * resident_blocks(volume(shape.block));
  return round_up(volume(shape.grid), resident) / resident;
}

Result launch(const KernelLaunch& kernel, Handle handle) {
  return call([&] {
    spend(cost::kLaunch);
    Stream& stream = find_stream(handle);
    const Work work = prepare_kernel(stream.context->owner(), kernel);
    if (!stream.capture) count_launch(stream.gpu);
    submit(stream, work);
  });
}

struct LaunchConfig {
  LaunchShape shape;
  Handle stream;
};

Result launch_configured(const LaunchConfig* config, Handle function, void** parameters,
                         void** extra, Handle null_stream) {
  if (config == nullptr) return kInvalidValue;
  return launch({function, config->shape, parameters, extra},
                config->stream != nullptr ? config->stream : null_stream);
}

struct DeviceLaunch {
  Handle function;
  LaunchShape shape;
  Handle stream;
  void** parameters;
};

}  // namespace

Work prepare_kernel(Context& context, const KernelLaunch& launch) {
  Function& function = find_function(launch.function, context);
  require(function.context == &context, kInvalidHandle);
  require(volume(launch.shape.grid) > 0 && volume(launch.shape.block) - 1 < kThreadsInBlock);
  const Machine& machine = process().machine;
  if (!function.launched) {
    function.local_memory.resize(machine.get(Knob::launch_memory, context.gpu));
  }
  function.launched = true;
  switch (function.behaviour) {
    case Behaviour::kSpin:
    case Behaviour::kCompute: {
      constexpr uint64_t kLongest = uint64_t{1} << 48;
      const uint64_t count = waves(launch.shape, context.gpu);
      return work::Run{
          .length = static_cast<Nanos>(std::min(parameter(launch, 0), kLongest / count) * count),
          .unknown = function.behaviour == Behaviour::kCompute};
    }
    case Behaviour::kMeet:
      return work::Meet{static_cast<uint8_t>(parameter(launch, 0)),
                        std::max(static_cast<uint32_t>(parameter(launch, 1)), 1U)};
    case Behaviour::kFault:
      return work::Fault{};
    default:
      return work::Run{.length = machine.get(Knob::kernel_time, context.gpu), .unknown = true};
  }
}

void count_launch(int gpu) {
  std::atomic<uint64_t>& launches = process().account.gpus[gpu].launches;
  launches.store(launches.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
}

STREAM_ENTRY(cuLaunchKernel, 4000, 7000,
             (Handle function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
              unsigned bz, unsigned shared, Handle stream, void** parameters, void** extra),
             (function, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra)) {
  return launch({function, {{gx, gy, gz}, {bx, by, bz}, shared}, parameters, extra}, stream);
}

STREAM_ENTRY(cuLaunchCooperativeKernel, 9000, 9000,
             (Handle function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
              unsigned bz, unsigned shared, Handle stream, void** parameters),
             (function, gx, gy, gz, bx, by, bz, shared, stream, parameters)) {
  return launch({function, {{gx, gy, gz}, {bx, by, bz}, shared}, parameters}, stream);
}

ENTRY(cuLaunchKernelEx, 11060,
      (const LaunchConfig* config, Handle function, void** parameters, void** extra)) {
  return launch_configured(config, function, parameters, extra, kLegacyStream);
}

ENTRY(cuLaunchKernelEx_ptsz, 11060,
      (const LaunchConfig* config, Handle function, void** parameters, void** extra)) {
  return launch_configured(config, function, parameters, extra, kPerThreadStream);
}

ENTRY(cuLaunchCooperativeKernelMultiDevice, 9000,
      (const DeviceLaunch* launches, unsigned count, unsigned /*flags*/)) {
  if (launches == nullptr) return kInvalidValue;
  for (const auto& [function, shape, stream, parameters] : std::span(launches, count)) {
    if (const Result result = launch({function, shape, parameters}, stream); result != kSuccess) {
      return result;
    }
  }
  return kSuccess;
}

ENTRY(cuFuncSetBlockShape, 2000, (Handle function, unsigned x, unsigned y, unsigned z)) {
  return call([&] { find<Function>(function).block = {x, y, z}; });
}

ENTRY(cuParamSetv, 2000, (Handle function, unsigned offset, const char* bytes, unsigned size)) {
  return call([&] {
    auto& arguments = find<Function>(function).arguments;
    require(uint64_t{offset} + size <= arguments.size());
    std::copy_n(&at(bytes), size, arguments.begin() + offset);
  });
}

ENTRY(cuParamSetSize, 2000, (Handle function, unsigned size)) {
  return call([&] { require(size <= find<Function>(function).arguments.size()); });
}

ENTRY(cuLaunchGridAsync, 2000, (Handle handle, unsigned width, unsigned height, Handle stream)) {
  Function* function = nullptr;
  const Result found = report(&function, [&] { return &find<Function>(handle); });
  if (function == nullptr) return found;
  void* parameters[] = {&function->arguments[0], &function->arguments[8]};
  return launch({handle, {{width, height, 1}, function->block}, parameters},
                stream != nullptr ? stream : kLegacyStream);
}
ENTRY(cuLaunchGrid, 2000, (Handle function, unsigned width, unsigned height)) {
  return cuLaunchGridAsync(function, width, height, nullptr);
}
ENTRY(cuLaunch, 2000, (Handle function)) { return cuLaunchGrid(function, 1, 1); }

}  // namespace sim::cuda
