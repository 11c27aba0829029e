#include "cuda/module.h"

#include <cstring>

#include "cuda/memory.h"

namespace sim::cuda {
namespace {

// A binary is not read, so every variable in one is taken to be this large.
constexpr uint64_t kGlobalSize = 64 << 10;

Behaviour behaviour_of(std::string_view name) {
  if (name == "gpuslice_spin") return Behaviour::kSpin;
  if (name == "sim_compute") return Behaviour::kCompute;
  if (name == "sim_meet") return Behaviour::kMeet;
  return name == "sim_fault" ? Behaviour::kFault : Behaviour::kOther;
}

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

  // Its memory is part of what the module costs.
  Address global(const std::string& name) {
    require(ptx.empty() || ptx.find(name) != std::string::npos, kNotFound);
    if (!globals.contains(name)) {
      globals[name] = add_uncharged(Allocation::kGlobal, charge.gpu(), kGlobalSize, context);
    }
    return globals[name];
  }

  Charge charge;
  std::map<std::string, Address> globals;
};

// Belongs to no context, and is loaded into each as it is first needed there.
std::string ptx_in(const char* image) {
  return std::strstr(&at(image), ".entry") != nullptr ? image : "";
}

// A file is taken to be a binary.
const char* image_in_file(const char* path) {
  return path != nullptr && access(path, R_OK) == 0 ? "" : nullptr;
}

void unload(const Module& module) {
  module.drop_entries();
  for (const auto& [name, address] : module.globals) free_allocation(address);
  process().objects.erase(&module);
}

void report_global(Module& module, const char* name, Address* address, size_t* size) {
  require(address != nullptr || size != nullptr);
  store_if_wanted(address, module.global(&at(name)));
  store_if_wanted(size, kGlobalSize);
}

}  // namespace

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

Function& find_function(Handle handle, Context& context) {
  if (auto* function = try_find<Function>(handle)) return *function;
  const auto& kernel = find<Kernel>(handle);
  return find<Function>(kernel.library.module_in(context).function(kernel.name));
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

ENTRY(cuModuleGetGlobal_v2, 3020,
      (Address * address, size_t* size, Handle module, const char* name)) {
  return call([&] { report_global(find<Module>(module), name, address, size); });
}

ENTRY(cuLibraryGetGlobal, 12000,
      (Address * address, size_t* size, Handle library, const char* name)) {
  return call([&] {
    report_global(find<Library>(library).module_in(current_context()), name, address, size);
  });
}

// A function is loaded by the time that it has a handle.
ENTRY(cuFuncLoad, 12040, (Handle function)) {
  return call([&] { find<Function>(function); });
}

ENTRY(cuModuleGetLoadingMode, 11070, (int* out)) {
  constexpr int kLazy = 2;
  return report(out, [] { return kLazy; });
}

}  // namespace sim::cuda
