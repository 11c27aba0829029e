#include "kubernetes/dra/claim.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "config/field.h"
#include "kubernetes/common/offering.h"
#include "kubernetes/dra/resource_slice.h"

namespace gpuslice::kubernetes::dra {
namespace {

using Json = nlohmann::json;
using Path = Json::json_pointer;

constexpr const char* kParametersVersion = "gpu.gpuslice.io/v1";
constexpr const char* kParametersKind = "SliceConfig";

Json list_at(const Json& json, const char* path) { return json.value(Path(path), Json::array()); }

// A quantity as the API server writes it, such as "20Gi", "4G" or "30".
std::int64_t parse_quantity(const std::string& text) {
  static const std::map<std::string_view, double> kFactors{
      {"", 1},     {"m", 1e-3},    {"k", 1e3},     {"M", 1e6},     {"G", 1e9},
      {"T", 1e12}, {"Ki", 0x1p10}, {"Mi", 0x1p20}, {"Gi", 0x1p30}, {"Ti", 0x1p40}};
  const char* end = text.data() + text.size();
  double number = 0;
  const auto [rest, error] = std::from_chars(text.data(), end, number);
  const auto factor = kFactors.find({rest, end});
  if (error == std::errc() && factor != kFactors.end()) {
    const double value = std::ceil(number * factor->second);
    if (value >= 0 && value <= 0x1p50) return static_cast<std::int64_t>(value);
  }
  throw Error(Code::kInvalid, fmt::format("'{}' is not an amount of a GPU", printable(text)));
}

// `name` is a request's, or "LIST/ITEM" for a choice from a prioritized list.
bool names_its_memory(const Json& claim, const std::string& name) {
  const auto has_memory = [](const Json& request) {
    return request.contains(Path("/capacity/requests/memory"));
  };
  for (const Json& request : list_at(claim, "/spec/devices/requests")) {
    const auto own_name = request.at("name").get<std::string>();
    if (own_name == name) return has_memory(request.at("exactly"));
    for (const Json& item : list_at(request, "/firstAvailable")) {
      if (own_name + "/" + item.at("name").get<std::string>() == name) return has_memory(item);
    }
  }
  throw Error(Code::kInvalid, fmt::format("it has no request named {}", printable(name)));
}

Share read_share(const Json& claim, const Json& result) {
  const auto request = result.at("request").get<std::string>();
  const auto device = result.at("device").get<std::string>();
  const std::optional<GpuUuid> gpu = gpu_named(device);
  if (!gpu) {
    throw Error(Code::kInvalid, fmt::format("it was given {}, which is no GPU", printable(device)),
                "have its DeviceClass select only devices whose type is 'gpu' or 'mig'");
  }
  if (result.value("adminAccess", false)) {
    throw Error(Code::kInvalid, "it asks for adminAccess, which would give a GPU with no limits",
                "leave that out");
  }
  if (!result.contains("consumedCapacity")) {
    throw Error(Code::kInvalid, "the scheduler did not say how much of the GPU it has",
                "turn on the scheduler's feature gate DRAConsumableCapacity");
  }
  const Json& consumed = result.at("consumedCapacity");
  const std::int64_t percent = std::min<std::int64_t>(parse_quantity(consumed.at("compute")), 100);
  return {.request = request.substr(0, request.find('/')),
          .pool = result.at("pool"),
          .device = device,
          .id = result.at("shareID"),
          .gpu = *gpu,
          .memory = parse_quantity(consumed.at("memory")),
          .compute = static_cast<Compute>(percent) * kOnePercent,
          .is_sized = names_its_memory(claim, request)};
}

void read_parameters(const Json& json, const std::string& source, Parameters& parameters) {
  const Field root(yaml::parse(json.dump(), source), source);
  root.allow({"apiVersion", "kind", "mode", "burst", "priority"});
  for (const auto& [key, only] :
       {std::pair("apiVersion", kParametersVersion), std::pair("kind", kParametersKind)}) {
    if (const Field field = root[key]; field && field.text() != only) {
      field.reject("one that this gpuslice reads", fmt::format("write {}", only));
    }
  }
  if (const Field field = root["mode"]) {
    const std::string name = lower_case(field.text());
    parameters.mode = mode_named(name);
    if (!parameters.mode && name != "auto")
      field.reject("a mode", "write auto, overlap or isolated");
  }
  if (const Field field = root["burst"]) parameters.burst = field.boolean();
  if (const Field field = root["priority"]) {
    const auto priority = priority_named(lower_case(field.text()));
    if (!priority) field.reject("a priority", "write low, normal or high");
    parameters.priority = *priority;
  }
}

// The class's come before the claim's, and each key that is given replaces an earlier one.
Parameters parameters_for(const Json& claim, const std::string& request) {
  Parameters parameters;
  for (const Json& config : list_at(claim, "/status/allocation/devices/config")) {
    const Json requests = list_at(config, "/requests");
    const auto names_it = [&](const std::string& name) {
      return name == request || request.starts_with(name + "/");
    };
    if (config.value(Path("/opaque/driver"), "") != kDriverName) continue;
    if (!requests.empty() && std::none_of(requests.begin(), requests.end(), names_it)) continue;
    const bool from_class = config.at("source") == "FromClass";
    read_parameters(config.at("opaque").at("parameters"),
                    from_class ? "its class's parameters" : "its parameters", parameters);
  }
  return parameters;
}

std::optional<Claim> read_document(const Json& json) {
  const Json& metadata = json.at("metadata");
  Claim claim{.id = {metadata.at("namespace"), metadata.at("name"), metadata.at("uid")}};
  for (const Json& owner : list_at(metadata, "/ownerReferences")) {
    if (owner.at("kind") != "Pod") continue;
    claim.pod = owner.at("name").get<std::string>();
    claim.pod_uid = owner.value("uid", "");
  }
  for (const Json& result : list_at(json, "/status/allocation/devices/results")) {
    if (result.at("driver") != kDriverName) continue;
    const Parameters parameters = parameters_for(json, result.at("request"));
    if (!claim.shares.empty() && parameters != claim.parameters) {
      throw Error(Code::kInvalid,
                  "its requests have different parameters, but a claim is one slice",
                  "give them the same, or use a claim for each container");
    }
    claim.parameters = parameters;
    claim.shares.push_back(read_share(json, result));
  }
  return claim.shares.empty() ? std::nullopt : std::optional(std::move(claim));
}

// In the order of their indices, which is the order in which the container's NVML has them.
std::vector<std::string> gpus_in_order(const Claim& claim, const std::vector<GpuStatus>& gpus) {
  for (const Share& share : claim.shares) {
    if (std::ranges::count(gpus, share.gpu, &GpuStatus::uuid) != 0) continue;
    throw Error(Code::kInvalid, fmt::format("this node does not have {} now", share.gpu.text),
                "create the pod again");
  }
  std::vector<std::string> uuids;
  for (const GpuStatus& gpu : gpus) {
    if (std::ranges::count(claim.shares, gpu.uuid, &Share::gpu) != 0)
      uuids.push_back(gpu.uuid.text);
  }
  return uuids;
}

void add_up_shares(const Claim& claim, Demand& demand) {
  GpuSize largest;
  for (const Share& share : claim.shares) {
    GpuSize& size = demand.sizes[share.gpu.text];
    size = {size.memory + share.memory, size.compute + share.compute};
    largest = {std::max(largest.memory, size.memory), std::max(largest.compute, size.compute)};
  }
  demand.memory = largest.memory;
  if (largest.compute != 0) demand.compute = largest.compute;
  std::erase_if(demand.sizes, [&](const auto& entry) { return entry.second == largest; });
}

Mode mode_for(const Claim& claim, const Demand& demand, const Config& config) {
  if (claim.parameters.mode) return *claim.parameters.mode;
  if (demand.is_whole_gpu() || demand.count() > 1 || demand.burst) return Mode::kIsolated;
  return config.mode.value_or(has_mps_for_claims(config) ? Mode::kOverlap : Mode::kIsolated);
}

// The agent would say the same in the words of the command line.
void refuse_what_cannot_be(const Demand& demand, const Config& config) {
  const auto refuse_if = [](bool wrong, const std::string& cause, const char* next_step) {
    if (wrong) throw Error(Code::kInvalid, cause, next_step);
  };
  const bool is_overlap = demand.mode == Mode::kOverlap;
  refuse_if(demand.count() > kMaxGpusInSlice,
            fmt::format("it has {} GPUs, and a slice at most {}", demand.count(), kMaxGpusInSlice),
            "ask for fewer");
  const auto is_instance = [](const std::string& uuid) { return GpuUuid{uuid}.is_instance(); };
  refuse_if(demand.count() > 1 && std::ranges::any_of(demand.gpus, is_instance),
            "it was given a MIG instance, and a container can have no other GPU beside one",
            "ask for one device, or select those whose type is 'gpu'");
  refuse_if(demand.burst && !demand.compute, "burst needs a share of compute to guarantee",
            "request the capacities memory and compute");
  refuse_if(demand.burst && is_overlap,
            "mode overlap cannot burst, because MPS fixes a process's SMs when it starts",
            "use mode isolated, or leave out burst");
  refuse_if(demand.count() > 1 && is_overlap,
            "mode overlap cannot span GPUs, since each has an MPS daemon of its own",
            "use mode isolated");
  if (is_overlap && !has_mps_for_claims(config)) {
    throw Error(Code::kMps, "mode overlap needs MPS, which this node does not keep for pods",
                "use mode isolated, or turn on gpuslice.mps.multiUser and gpuslice.mps.keepUp");
  }
}

}  // namespace

std::string Claim::key() const {
  return fmt::format("{}claim/{}/{}", kLeasePrefix, id.uid, shares.front().id);
}

bool Claim::takes_whole_gpus() const {
  return std::ranges::all_of(shares, [](const Share& share) {
    return !share.is_sized && (share.compute == 0 || share.compute == kWholeGpu);
  });
}

std::optional<Claim> read_claim(std::string_view json) {
  try {
    return read_document(Json::parse(json));
  } catch (const Json::exception& error) {
    throw Error(Code::kInvalid, printable(fmt::format("it is no ResourceClaim: {}", error.what())));
  }
}

bool has_allocation_of(std::string_view json, const Claim& claim) {
  try {
    const std::optional<Claim> now = read_claim(json);
    return now && now->key() == claim.key();
  } catch (const Error&) {
    return false;  // That one could be read, and an allocation never changes.
  }
}

Request request_for(const Claim& claim, const Config& config, const std::vector<GpuStatus>& gpus) {
  Request request{.key = claim.key(), .name = claim.id.describe().substr(0, kMaxNameLength)};
  request.command = "ResourceClaim";
  request.lease = Lease{.any_user = true, .enforced = claim.is_enforced(), .pod = claim.pod_uid};
  request.labels = {{"namespace", claim.id.claim_namespace}, {"claim", claim.id.name}};
  if (claim.pod) request.labels["pod"] = *claim.pod;

  Demand& demand = request.demand;
  demand.gpus = gpus_in_order(claim, gpus);
  demand.priority = claim.parameters.priority;
  if (!claim.takes_whole_gpus()) {
    add_up_shares(claim, demand);
    demand.burst = claim.parameters.burst;  // A whole GPU has all of the time already.
  }
  demand.mode = mode_for(claim, demand, config);
  refuse_what_cannot_be(demand, config);
  return request;
}

}  // namespace gpuslice::kubernetes::dra
