#include "containers/setup.h"

#include "base/error.h"
#include "base/files.h"
#include "base/installation.h"
#include "base/text.h"
#include "containers/names.h"
#include "entry/cdi.h"
#include "entry/container.h"
#include "ledger/terms.h"

namespace gpuslice::containers {
namespace {

// A device's name, and the option of `gpuslice run` that it stands for.
using Devices = std::vector<std::pair<std::string, std::string>>;

Devices memory_devices() {
  constexpr int kLargestGpu = 288;  // GiB
  Devices devices;
  const auto add = [&](const std::string& size) { devices.emplace_back(size, "--memory=" + size); };
  add("512m");
  for (int size = 1; size <= kLargestGpu; size += size < 48 ? 1 : size < 96 ? 2 : 8) {
    add(fmt::format("{}g", size));
  }
  return devices;
}

Devices share_devices() {
  Devices devices;
  for (const int parts : {1, 2, 3, 4, 5, 6, 7, 8, 10, 16}) {
    for (int taken = 1; taken < std::max(parts, 2); ++taken) {
      devices.emplace_back(fmt::format("{}of{}", taken, parts),
                           fmt::format("--share={}/{}", taken, parts));
    }
  }
  return devices;
}

// Engines give a hook an environment of their own choosing. Where root has chosen a state
// directory, the hook needs that, and what it takes to start an agent there.
std::vector<std::string> hook_environment() {
  std::vector<std::string> entries;
  if (!variable(StateDirectory::kVariable)) return entries;
  entries.push_back(
      fmt::format("{}={}", StateDirectory::kVariable, StateDirectory::for_system().path()));
  for (const char* name : {"PATH", "LD_LIBRARY_PATH"}) {
    if (const auto value = variable(name)) entries.push_back(fmt::format("{}={}", name, *value));
  }
  return entries;
}

// A spec is fixed and a slice is not. So the spec mounts the library, and its hook the slice.
std::string spec_of(const std::string& kind, const Devices& devices) {
  cdi::Spec spec{.kind = fmt::format("{}/{}", kVendor, kind)};
  spec.common.entry.mounts = library_mounts();
  spec.common.entry.mounts.push_back(slice_placeholder());
  for (const auto& [name, option] : devices) {
    cdi::Hook hook{
        "createRuntime", {installed_program("gpuslice"), kOciHookCommand}, hook_environment()};
    if (!option.empty()) hook.arguments.push_back(option);
    spec.devices.push_back({name, {.hooks = {hook}}});
  }
  return cdi::to_json(spec);
}

std::string spec_path(const std::string& kind) {
  return fmt::format("{}/{}-{}.json", cdi::kStaticDirectory, kVendor, kind);
}

std::string enroot_hook() {
  return fmt::format(R"(#!/bin/sh
# Written by 'gpuslice setup containers'. A container that is started in a slice stays in it.
[ -z "${{{}-}}" ] || exec {} {} >>"$ENROOT_MOUNTS"
)",
                     ledger::kSliceVariable, shell_quote(installed_program("gpuslice")),
                     kEnrootHookCommand);
}

void require_writable(const std::string& directory) {
  const bool is_there = status_of(directory).has_value();
  if (access((is_there ? directory : parent_path(directory)).c_str(), W_OK) == 0) return;
  throw Error(Code::kDenied,
              fmt::format("cannot write to {}: {}", directory, describe_errno(errno)),
              geteuid() != 0 ? "run this command with sudo" : "");
}

}  // namespace

std::vector<std::string> enroot_hook_paths() {
  std::vector<std::string> paths;
  for (const char* directory : {"/etc/enroot/hooks.d", "/usr/local/etc/enroot/hooks.d"}) {
    if (status_of(directory)) paths.push_back(fmt::format("{}/50-gpuslice.sh", directory));
  }
  return paths;
}

std::vector<std::string> set_up() {
  require_writable(cdi::kStaticDirectory);
  const std::pair<const char*, Devices> kinds[] = {
      {"memory", memory_devices()}, {"share", share_devices()}, {"slice", {{"custom", ""}}}};
  std::vector<std::string> written;
  for (const auto& [kind, devices] : kinds) {
    const std::string spec = spec_of(kind, devices);
    make_directory(cdi::kStaticDirectory, 0755);
    replace_file(written.emplace_back(spec_path(kind)), spec, 0644);
  }
  for (const std::string& path : enroot_hook_paths()) {
    replace_file(written.emplace_back(path), enroot_hook(), 0755);
  }
  return written;
}

std::vector<std::string> remove_setup() {
  std::vector<std::string> paths = enroot_hook_paths();
  for (const char* kind : {"memory", "share", "slice"}) paths.push_back(spec_path(kind));
  std::erase_if(paths, [](const std::string& path) { return !status_of(path); });
  for (const std::string& path : paths) {
    require_writable(parent_path(path));
    if (unlink(path.c_str()) != 0) throw_errno("remove", path);
  }
  return paths;
}

}  // namespace gpuslice::containers
