// A pod's own variables override these, and a process can drop them all. So the limits rest on
// mounts alone: the loader reads /etc/ld.so.preload, and the library looks at a fixed path.
#include "kubernetes/plugin/container.h"

#include <sys/statvfs.h>

#include "base/files.h"
#include "base/text.h"
#include "client/job.h"
#include "ledger/terms.h"

namespace gpuslice::kubernetes {
namespace {

constexpr const char* kContainerLibrary = "/run/gpuslice-lib/libgpuslice-quota.so";
constexpr const char* kDeviceMounts = "/var/run/nvidia-container-devices";

void name_gpus(const Delivery& delivery, const std::vector<const ResourceOnGpu*>& gpus,
               Entry& entry) {
  std::vector<std::string> names;
  for (const ResourceOnGpu* stock : gpus) {
    names.push_back(delivery.by_index ? std::to_string(stock->index) : stock->gpu.text);
    if (delivery.as_mounts) {
      entry.mounts.push_back({fmt::format("{}/{}", kDeviceMounts, names.back()), "/dev/null"});
    }
  }
  entry.variables["NVIDIA_VISIBLE_DEVICES"] =
      delivery.in_variable ? join(names, ",") : kDeviceMounts;
}

// MPS's own limits are the second line, for a program that ignores /etc/ld.so.preload.
void add_mps_variables(const Demand& demand, const ResourceOnGpu& stock, Entry& entry) {
  const Fraction share = demand.share.value_or(Fraction{});
  Slice slice{.grants = {{stock.gpu, demand.memory.value_or(share.of(stock.memory)),
                          demand.compute.value_or(share.of(kWholeGpu))}},
              .mode = Mode::kOverlap,
              .mps_pipe_directory = stock.mps_pipe_directory};
  slice.launch_percentage = slice.thread_percentage();
  for (const auto& [name, value] : job_environment(slice, kContainerLibrary, {})) {
    if (value && name.starts_with("CUDA_MPS_")) entry.variables[name] = *value;
  }
}

}  // namespace

void install_library(const Node& node) {
  if (struct statvfs volume{};
      statvfs(node.directory.c_str(), &volume) == 0 && (volume.f_flag & ST_NOEXEC) != 0) {
    throw Error(Code::kInvalid,
                fmt::format("{} is mounted noexec, so pods could not load the quota library and "
                            "would have no limits",
                            node.directory),
                "choose another --directory");
  }
  const std::string source = preloadable_quota_library();
  const auto library = read_file(source, SIZE_MAX);
  if (!library) throw_errno("read", source);
  // Replaced and not rewritten: running containers keep the copy that they have mounted.
  replace_file(node.library(), *library, 0755);
  replace_file(node.preload_list(), fmt::format("{}\n", kContainerLibrary), 0644);
}

Entry fit_out(const Node& node, const Catalogue& catalogue, const Booking& booking,
              const std::string& slice_link) {
  const Resource& offer = *catalogue.find(booking.device_ids.resource);
  const Demand& demand = booking.request.demand;
  std::vector<const ResourceOnGpu*> gpus;
  gpus.reserve(demand.gpus.size());
  for (const std::string& uuid : demand.gpus) gpus.push_back(offer.find({uuid}));
  Entry entry;
  name_gpus(catalogue.delivery, gpus, entry);
  if (offer.unit == Unit::kGpu) {
    // No library, so that it can run MPS or gpuslice itself. The mount shows that it is running.
    entry.mounts.push_back({"/run/gpuslice-lease", slice_link});
    return entry;
  }

  const auto ledger_in = [](const std::string& path) { return path + "/" + ledger::kLedgerFile; };
  // The directory is read-only, so that even root in the container cannot swap the agent's files.
  entry.mounts.insert(entry.mounts.end(),
                      {{"/etc/ld.so.preload", node.preload_list()},
                       {"/etc/ld-nix.so.preload", node.preload_list()},  // for Nix's glibc
                       {kContainerLibrary, node.library()},
                       {ledger::kContainerSlice, slice_link},
                       {ledger_in(ledger::kContainerSlice), ledger_in(slice_link), false}});
  const auto share = [&](const std::string& path) { entry.mounts.push_back({path, path, false}); };
  if (demand.mode == Mode::kIsolated) {
    for (const ResourceOnGpu* stock : gpus) share(node.state.turn_page(stock->gpu));
    return entry;
  }
  const ResourceOnGpu& stock = *gpus.front();
  if (stock.mps_pipe_directory.empty()) {
    throw Error(Code::kMps, stock.problem, "create the pod again");
  }
  share(stock.mps_pipe_directory);
  add_mps_variables(demand, stock, entry);
  if (catalogue.delivery.mps_shm) entry.mounts.push_back({"/dev/shm", node.mps_shm, false});
  return entry;
}

}  // namespace gpuslice::kubernetes
