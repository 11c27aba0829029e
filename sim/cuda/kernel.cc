// Modules, libraries, and the ways to launch what is in them.
#include "cuda/kernel.h"

#include <algorithm>
#include <cstring>

#include "cuda/capture.h"
#include "cuda/cost.h"
#include "cuda/memory.h"

namespace sim::cuda {
namespace {

enum class Behaviour : uint8_t { kUnknown, kSpin, kMeet, kFault };

Behaviour behaviour_of(std::string_view name) {
  if (name == "gpuslice_spin") return Behaviour::kSpin;
  if (name == "sim_meet") return Behaviour::kMeet;
  return name == "sim_fault" ? Behaviour::kFault : Behaviour::kUnknown;
}

struct Function : Object {
  Function(Behaviour what, int gpu) : behaviour(what), local_memory(gpu) {}

  Behaviour behaviour;
  Charge local_memory;
  bool launched = false;
  // Set ahead of the launch calls from before CUDA 4.
  Dimensions block{1, 1, 1};
  std::array<char, 64> arguments{};
};

// The handles that go with a module or library, by name.
struct Code : Object {
  explicit Code(std::string image) : ptx(std::move(image)) {}

  template <typename Make>
  Handle entry(const std::string& name, Make make) {
    require(ptx.empty() || ptx.find(".entry " + name + "(") != std::string::npos, kNotFound);
    if (!entries.contains(name)) entries[name] = make();
    return entries[name];
  }
  void drop_entries() const {
    for (const auto& [name, handle] : entries) process().objects.erase(handle);
  }

  std::string ptx;  // Empty for a binary, which is taken to hold any name.
  std::map<std::string, Handle> entries;
};

struct Module : Code {
  Module(std::string image, int gpu)
      : Code(std::move(image)), charge(gpu, process().machine.get(Knob::module_memory, gpu)) {}

  Handle function(const std::string& name) {
    return entry(name, [&] {
      return publish(std::make_shared<Function>(behaviour_of(name), charge.gpu()), context);
    });
  }

  Charge charge;
};

// Belongs to no context, and is loaded into each as it is first needed there.
struct Library : Code {
  using Code::Code;

  Module& module_in(Context& target) {
    auto module = modules[target.id].lock();
    if (!module) {
      modules[target.id] = module = std::make_shared<Module>(ptx, target.gpu);
      publish(module, &target);
    }
    return *module;
  }

  std::map<uint64_t, std::weak_ptr<Module>> modules;  // By the context's ID.
};

struct Kernel : Object {
  Kernel(Library& in, std::string called) : library(in), name(std::move(called)) {}

  Library& library;
  std::string name;
};

std::string ptx_in(const char* image) {
  return std::strstr(&at(image), ".entry") != nullptr ? image : "";
}

// A file is taken to be a binary.
const char* image_in_file(const char* path) {
  return path != nullptr && access(path, R_OK) == 0 ? "" : nullptr;
}

void unload(const Module& module) {
  module.drop_entries();
  process().objects.erase(&module);
}

Function& find_function(Handle handle, Context& context) {
  if (auto* function = try_find<Function>(handle)) return *function;
  const auto& kernel = find<Kernel>(handle);
  return find<Function>(kernel.library.module_in(context).function(kernel.name));
}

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
  const uint64_t resident =
      process().sm_count(gpu) * std::min<uint64_t>(32, 2048 / volume(shape.block));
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
  require(volume(launch.shape.grid) > 0 && volume(launch.shape.block) - 1 < 1024);
  const Machine& machine = process().machine;
  if (!function.launched) {
    function.local_memory.resize(machine.get(Knob::launch_memory, context.gpu));
  }
  function.launched = true;
  switch (function.behaviour) {
    case Behaviour::kSpin: {
      constexpr uint64_t kLongest = uint64_t{1} << 48;
      const uint64_t count = waves(launch.shape, context.gpu);
      return work::Run{
          static_cast<Nanos>(std::min(parameter(launch, 0), kLongest / count) * count)};
    }
    case Behaviour::kMeet:
      return work::Meet{static_cast<uint8_t>(parameter(launch, 0)),
                        std::max(static_cast<uint32_t>(parameter(launch, 1)), 1U)};
    case Behaviour::kFault:
      return work::Fault{};
    default:
      return work::Run{machine.get(Knob::kernel_time, context.gpu)};
  }
}

void count_launch(int gpu) {
  std::atomic<uint64_t>& launches = process().account.gpus[gpu].launches;
  launches.store(launches.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
}

ENTRY(cuModuleLoadData, 2000, (Handle * out, const char* image)) {
  return report(out, [&] {
    Context& context = current_context();
    return publish(std::make_shared<Module>(ptx_in(image), context.gpu), &context);
  });
}
ENTRY(cuModuleLoadDataEx, 2010, (Handle * out, const char* image, unsigned, void*, void**)) {
  return cuModuleLoadData(out, image);
}
ENTRY(cuModuleLoadFatBinary, 2000, (Handle * out, const char* image)) {
  return cuModuleLoadData(out, image);
}

ENTRY(cuModuleLoad, 2000, (Handle * out, const char* path)) {
  const char* image = image_in_file(path);
  return image != nullptr ? cuModuleLoadData(out, image) : kFileNotFound;
}

ENTRY(cuModuleUnload, 2000, (Handle module)) {
  return call([&] { unload(find<Module>(module)); });
}

ENTRY(cuModuleGetFunction, 2000, (Handle * out, Handle module, const char* name)) {
  return report(out, [&] { return find<Module>(module).function(&at(name)); });
}

ENTRY(cuLibraryLoadData, 12000,
      (Handle * out, const char* image, void*, void**, unsigned, void*, void**, unsigned)) {
  return report(out, [&] { return publish(std::make_shared<Library>(ptx_in(image)), nullptr); });
}

ENTRY(cuLibraryLoadFromFile, 12000,
      (Handle * out, const char* path, void*, void**, unsigned, void*, void**, unsigned)) {
  const char* image = image_in_file(path);
  if (image == nullptr) return kFileNotFound;
  return cuLibraryLoadData(out, image, nullptr, nullptr, 0, nullptr, nullptr, 0);
}

ENTRY(cuLibraryUnload, 12000, (Handle handle)) {
  return call([&] {
    const auto& library = find<Library>(handle);
    for (const auto& [context, weak] : library.modules) {
      if (const auto module = weak.lock()) unload(*module);
    }
    library.drop_entries();
    process().objects.erase(handle);
  });
}

ENTRY(cuLibraryGetModule, 12000, (Handle * out, Handle library)) {
  return report(out, [&] { return &find<Library>(library).module_in(current_context()); });
}

ENTRY(cuLibraryGetKernel, 12000, (Handle * out, Handle handle, const char* name)) {
  return report(out, [&] {
    auto& library = find<Library>(handle);
    return library.entry(&at(name),
                         [&] { return publish(std::make_shared<Kernel>(library, name), nullptr); });
  });
}

ENTRY(cuKernelGetFunction, 12000, (Handle * out, Handle kernel)) {
  return report(out, [&] { return &find_function(kernel, current_context()); });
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
