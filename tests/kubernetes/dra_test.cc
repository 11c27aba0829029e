#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <random>

#include "../unit/samples.h"
#include "kubernetes/dra/resource_slice.h"
#include "policy/placement.h"

namespace gpuslice::kubernetes::dra {
namespace {

using Json = nlohmann::json;

constexpr Bytes kTotal = 16 * kGiB;
constexpr Bytes kUsableMemory = kTotal - 300 * kMiB;
constexpr const char* kWithMps = "gpuslice: {mps: {multiUser: true, keepUp: true}}";

Config config(const char* text = "version: v1") { return parse_config(text, "a.yaml"); }

// GPU 0 is GPU-b, so that the order of indices is not that of UUIDs.
Status two_gpus() {
  Status status;
  for (const int index : {0, 1}) {
    status.gpus.push_back({.uuid = {index == 0 ? "GPU-b" : "GPU-a"},
                           .index = index,
                           .memory_total = kTotal,
                           .memory_usable = kUsableMemory,
                           .mps = MpsStatus{.state = "running"}});
  }
  return status;
}

struct Result {
  const char* device = "gpu-a";
  std::string memory = "4Gi";
  std::string compute = "0";
  const char* request = "sized";  // or "unsized", or "list/small"
};

Json document(const std::vector<Result>& results, const char* configs = "[]") {
  Json json = Json::parse(R"({
    "metadata": {"namespace": "team", "name": "claim", "uid": "1234",
                 "ownerReferences": [{"kind": "Pod", "name": "train", "uid": "5678"}]},
    "spec": {"devices": {"requests": [
      {"name": "sized", "exactly": {"capacity": {"requests": {"memory": "4Gi"}}}},
      {"name": "unsized", "exactly": {}},
      {"name": "list", "firstAvailable": [
        {"name": "large"}, {"name": "small", "capacity": {"requests": {"memory": "4Gi"}}}]}]}}})");
  Json& devices = json["status"]["allocation"]["devices"];
  devices["config"] = Json::parse(configs);
  devices["results"].push_back({{"driver", "net.example.com"}, {"device", "eth1"}});
  for (const Result& result : results) {
    devices["results"].push_back(
        {{"driver", kDriverName},
         {"request", result.request},
         {"pool", "node"},
         {"device", result.device},
         {"shareID", "share"},
         {"consumedCapacity", {{"memory", result.memory}, {"compute", result.compute}}}});
  }
  return json;
}

std::string with(const char* parameters, const char* more = R"("source": "FromClaim")") {
  return fmt::format(R"({{{}, "opaque": {{"driver": "gpu.gpuslice.io", "parameters": {}}}}})", more,
                     parameters);
}

Claim claim_of(const Json& json) { return read_claim(json.dump()).value_or(Claim()); }

Request request_of(const std::vector<Result>& results, const std::string& configs = "",
                   const char* file = kWithMps) {
  const Json json = document(results, ("[" + configs + "]").c_str());
  return request_for(claim_of(json), config(file), two_gpus().gpus);
}

testing::AssertionResult refuses(std::string_view cause, const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    if (std::string_view(error.what()).find(cause) != std::string::npos)
      return testing::AssertionSuccess();
    return testing::AssertionFailure() << error.what();
  }
  return testing::AssertionFailure() << "it was accepted";
}

Json devices_for(int minor, const Status& status) {
  const Pool pool{.node = "node", .node_uid = "1", .kubernetes_minor = minor};
  return Json::parse(resource_slice(pool, make_offers(config(), status, {})))["spec"]["devices"];
}

// A driver must find the same lease for it, or it would release that and ask for another.
TEST(Claim, OneThatAnEarlierDriverKeptHasTheSameKeyAndTerms) {
  const Claim claim = read_claim(sample("claim-1.json")).value_or(Claim());
  ASSERT_EQ(claim.shares.size(), 1);
  EXPECT_EQ(claim.key(),
            "kubernetes/claim/f20e166c-5f20-40a6-a365-297804403e47/"
            "2288f93a-b57b-44b8-a505-8734e2c19f95");
  EXPECT_EQ(claim.shares[0].gpu.text, "GPU-49706112-cb79-a020-e8fa-a86f470ddc23");
  EXPECT_EQ(claim.shares[0].memory, 10 * kGiB);
  EXPECT_EQ(claim.parameters, (Parameters{.burst = true, .priority = Priority::kHigh}));
}

TEST(Claim, OneThatHasBeenAllocatedAfreshIsAnother) {
  Json json = document({{}});
  const Claim claim = claim_of(json);
  EXPECT_TRUE(has_allocation_of(json.dump(), claim));
  json["status"]["allocation"]["devices"]["results"][1]["shareID"] = "another";
  EXPECT_FALSE(has_allocation_of(json.dump(), claim));
  EXPECT_FALSE(has_allocation_of(document({{"padding-0"}}).dump(), claim));
  EXPECT_FALSE(has_allocation_of(document({}).dump(), claim));
}

TEST(Claim, ItsSizeIsWhatTheSchedulerCharged) {
  const Request request =
      request_of({{.memory = "3815Mi", .compute = "30", .request = "list/small"}});
  EXPECT_EQ(request.demand.memory, 3815 * kMiB);
  EXPECT_EQ(request.demand.compute, 3000);
  EXPECT_EQ(request.name, "team/claim");
  EXPECT_EQ(request.labels, (Labels{{"namespace", "team"}, {"claim", "claim"}, {"pod", "train"}}));
  for (const char* spelling : {"1073741824", "1048576Ki", "1Gi"}) {
    EXPECT_EQ(request_of({{.memory = spelling}}).demand.memory, kGiB);
  }
  for (const char* nonsense : {"", "-1", "1x", "nan", "1e99"}) {
    EXPECT_TRUE(refuses("is not an amount", [&] { request_of({{.memory = nonsense}}); }));
  }
  EXPECT_EQ(claim_of(document({{.request = "list/small"}})).shares.at(0).request, "list");
}

TEST(Claim, OneThatNamesNoMemoryTakesWholeGpusUnlessItLimitsItsCompute) {
  const Demand whole =
      request_of({{.request = "unsized"}, {"gpu-b", "4Gi", "100", "list/large"}}).demand;
  EXPECT_TRUE(whole.is_whole_gpu());
  EXPECT_EQ(whole.gpus, (std::vector<std::string>{"GPU-b", "GPU-a"}));
  EXPECT_EQ(request_of({{.request = "unsized"}}).demand.mode, Mode::kIsolated);
  EXPECT_EQ(request_of({{.compute = "30", .request = "unsized"}}).demand.compute, 3000);
}

TEST(Claim, SharesOfOneGpuAddUpAndEachGpuGetsItsOwnSize) {
  const Request request =
      request_of({{"gpu-a", "4Gi", "10"}, {"gpu-b", "1Gi"}, {"gpu-a", "4Gi", "10"}});
  validate(request);
  const std::vector<GpuState> gpu_states{{{"GPU-b"}, 0, kTotal, 0, 2 * kGiB},
                                         {{"GPU-a"}, 1, kTotal, 0, kTotal}};
  const std::vector<Grant> grants = std::get<Plan>(place(request.demand, gpu_states, {})).grants;
  EXPECT_EQ(std::pair(grants.at(0).memory, grants.at(0).compute), std::pair(kGiB, 0));
  EXPECT_EQ(std::pair(grants.at(1).memory, grants.at(1).compute), std::pair(8 * kGiB, 2000));
}

TEST(Claim, ItNamesItsPodForTheDriversCap) {
  EXPECT_EQ(request_of({{}}).lease.value_or(Lease()).pod, "5678");
}

TEST(Claim, AMigInstanceIsPublishedAndGrantedAlone) {
  Status status = two_gpus();
  status.gpus[1].uuid = {"MIG-c"};
  status.gpus[1].mig = MigInstance{.parent = {"GPU-a"}, .profile = "3g.8gb", .mps_clients = 20};
  const Json device = devices_for(36, status).at(1);
  EXPECT_EQ(device["name"], "mig-c");
  EXPECT_EQ(device["attributes"]["type"]["string"], "mig");
  EXPECT_EQ(device["attributes"]["parentUUID"]["string"], "GPU-a");
  EXPECT_EQ(make_offers(config(), status, {}).at(1).shares, 20);

  const auto asking = [&](const std::vector<Result>& results) {
    return request_for(claim_of(document(results)), config(), status.gpus);
  };
  EXPECT_EQ(asking({{"mig-c"}, {"mig-c"}}).demand.gpus, std::vector<std::string>{"MIG-c"});
  EXPECT_TRUE(refuses("no other GPU", [&] { asking({{"mig-c"}, {"gpu-b"}}); }));
}

TEST(Offers, AGpuThatCannotHaveARequiredCapIsWithdrawn) {
  Status status = two_gpus();
  status.gpus[0].why_no_driver_cap = "the driver has none for MIG";
  const auto required = make_offers(config("gpuslice: {driverCap: true}"), status, {});
  EXPECT_TRUE(required.at(0).problem.ends_with("requires: the driver has none for MIG"));
  EXPECT_EQ(required.at(1).problem, "");
  const auto optional = make_offers(config("gpuslice: {driverCap: wherePossible}"), status, {});
  EXPECT_EQ(optional.at(0).problem, "");
}

TEST(Claim, ItsOwnParametersReplaceItsClassesKeyByKey) {
  const std::string of_class =
      with(R"({"mode": "overlap", "priority": "low"})", R"("source": "FromClass")");
  const std::string foreign =
      R"({"opaque": {"driver": "net.example.com", "parameters": {"mtu": 1}}})";
  const Demand demand =
      request_of({{.compute = "5"}},
                 of_class + "," + foreign + "," + with(R"({"mode": "auto", "burst": true})"))
          .demand;
  EXPECT_EQ(std::tuple(demand.mode, demand.burst, demand.priority),
            std::tuple(Mode::kIsolated, true, Priority::kLow));
}

TEST(Claim, ItsModeIsTheNodesUnlessItSays) {
  EXPECT_EQ(request_of({{}}).demand.mode, Mode::kOverlap);
  EXPECT_EQ(request_of({{}}, "", "version: v1").demand.mode, Mode::kIsolated);
  EXPECT_EQ(request_of({{}, {"gpu-b"}}).demand.mode, Mode::kIsolated);
  const char* cautious = "gpuslice: {mode: isolated, mps: {multiUser: true, keepUp: true}}";
  EXPECT_EQ(request_of({{}}, "", cautious).demand.mode, Mode::kIsolated);
  EXPECT_EQ(request_of({{}}, with(R"({"mode": "overlap"})"), cautious).demand.mode, Mode::kOverlap);
}

TEST(Claim, WhatCannotBeASliceIsRefusedWithItsCause) {
  for (const auto& entry : std::map<const char*, const char*>{
           {R"({"mode": "mps"})", "'mps' is not a mode"},
           {R"({"priority": 3})", "'3' is not a priority"},
           {R"({"memory": "1Gi"})", "memory: there is no such key"},
           {R"({"apiVersion": "resource.nvidia.com/v1beta1"})", "write gpu.gpuslice.io/v1"},
           {R"({"burst": true})", "burst needs a share of compute"}}) {
    EXPECT_TRUE(refuses(entry.second, [&] { request_of({{}}, with(entry.first)); }));
  }
  const std::string overlap = with(R"({"mode": "overlap"})");
  EXPECT_TRUE(refuses("cannot burst", [&] {
    request_of({{.compute = "5"}}, overlap + "," + with(R"({"burst": true})"));
  }));
  EXPECT_TRUE(refuses("cannot span GPUs", [&] { request_of({{}, {"gpu-b"}}, overlap); }));
  EXPECT_TRUE(refuses("gpuslice.mps.keepUp", [&] { request_of({{}}, overlap, "version: v1"); }));
  EXPECT_TRUE(refuses("different parameters", [&] {
    request_of({{}, {.request = "list/small"}},
               with(R"({"priority": "low"})", R"("source": "FromClaim", "requests": ["list"])"));
  }));
  EXPECT_TRUE(refuses("padding-0, which is no GPU", [] { request_of({{"padding-0"}}); }));
  EXPECT_TRUE(refuses("does not have GPU-c", [] { request_of({{"gpu-c"}}); }));
  EXPECT_TRUE(refuses("no ResourceClaim", [] { read_claim("{"); }));

  Json json = document({{}});
  Json& result = json["status"]["allocation"]["devices"]["results"][1];
  result.erase("consumedCapacity");
  EXPECT_TRUE(refuses("DRAConsumableCapacity", [&] { claim_of(json); }));
  result["adminAccess"] = true;
  EXPECT_TRUE(refuses("adminAccess", [&] { claim_of(json); }));
  json.erase("status");
  EXPECT_FALSE(read_claim(json.dump()));
}

TEST(Offers, WhateverTheSchedulerFitsBesideOtherJobsTheAgentAccepts) {
  std::mt19937 random(17);
  const auto up_to = [&](std::int64_t most) {
    return static_cast<std::int64_t>(random() % (most + 1));
  };
  int placed = 0;
  for (int trial = 0; trial < 100; ++trial) {
    const Tenant other{.memory = 1 + up_to(8 * kGiB / 1000) * 1000,
                       .compute = static_cast<Compute>(up_to(kWholeGpu / 2))};
    Status status = two_gpus();
    status.slices.push_back({.gpus = {{.uuid = {"GPU-a"},
                                       .memory_limit = other.memory,
                                       .compute_limit = Percent{other.compute}}}});
    GpuOffer left = make_offers(config(kWithMps), status, {}).at(1);
    EXPECT_GT(left.whole_memory, left.memory);

    // What is usable may have drifted by the time that the claims are prepared.
    std::vector<GpuState> gpu_states{
        {{"GPU-a"}, 1, kTotal, 0, kUsableMemory - up_to(32) * kMiB, 0, false, {other}}};
    for (; left.memory >= kLeastMemory; ++placed) {
      const Bytes memory = std::min(left.memory, kLeastMemory + up_to(6000) * kMiB);
      const auto percent = static_cast<int>(std::min<std::int64_t>(left.percent, up_to(50)));
      left.memory -= memory;
      left.percent -= percent;
      const Request request = request_of(
          {{"gpu-a", std::to_string(memory), std::to_string(percent)}}, "", "version: v1");
      const Placement placement = place(request.demand, gpu_states, {.scheduled = true});
      ASSERT_TRUE(std::holds_alternative<Plan>(placement))
          << std::get<Refusal>(placement).error.what();
      move_in(std::get<Plan>(placement), 0, {}, gpu_states);
    }
  }
  EXPECT_GT(placed, 300);
}

TEST(Offers, AClaimsOwnSliceChangesNothingEvenIfItTakesTheGpuFromMps) {
  const GpuOffer before = make_offers(config(kWithMps), two_gpus(), {}).at(1);
  EXPECT_EQ(before.whole_memory, before.memory);
  for (const char* request : {"sized", "unsized"}) {
    const Claim claim =
        claim_of(document({{.memory = std::to_string(before.memory), .request = request}}));
    Status status = two_gpus();
    status.slices.push_back(
        {.lease = claim.key(), .gpus = {{.uuid = {"GPU-a"}, .memory_limit = before.memory}}});
    if (claim.takes_whole_gpus()) {
      status.gpus[1].mps.reset();
      status.gpus[1].memory_unmanaged = kTotal - kGiB;
      status.gpus[1].memory_usable = 300 * kMiB;
    }
    const GpuOffer after = make_offers(config(kWithMps), status, {claim}).at(1);
    EXPECT_EQ(
        std::tie(after.problem, after.memory, after.whole_memory, after.percent, after.shares),
        std::tie(before.problem, before.memory, before.whole_memory, before.percent,
                 before.shares));
    EXPECT_NE(make_offers(config(kWithMps), status, {}).at(1).problem, "");
  }
}

TEST(Offers, AGpuThatLacksItsMpsIsWithdrawnOnlyWhereClaimsMayUseMps) {
  Status status = two_gpus();
  status.gpus[0].mps = MpsStatus{.state = "starting"};
  EXPECT_EQ(make_offers(config(kWithMps), status, {}).at(0).problem, "its MPS is not running");
  EXPECT_EQ(make_offers(config(), status, {}).at(0).problem, "");
}

TEST(ResourceSlice, OnlyASchedulerThatMayNeedPaddingGetsIt) {
  Status status = two_gpus();
  status.gpus[0].healthy = false;
  for (const int minor : {0, 34}) {
    const Json devices = devices_for(minor, status);
    ASSERT_EQ(devices.size(), 32 + 1);  // A claim has at most 32 devices.
    EXPECT_EQ(devices[31]["attributes"]["type"]["string"], "padding");
  }
  for (const int minor : {35, 36}) {
    const Json devices = devices_for(minor, status);
    ASSERT_EQ(devices.size(), 1);
    EXPECT_EQ(gpu_named(devices[0]["name"]), GpuUuid{"GPU-a"});
  }
  status.gpus[1].drained = "";
  EXPECT_EQ(devices_for(34, status), Json::array());
}

TEST(ResourceSlice, AttributesAreOnesThatTheApiServerTakes) {
  Status status = two_gpus();
  status.gpus[0].name = std::string(63, 'x') + "é";
  status.gpus[0].compute_capability = "8.9";
  status.gpus[0].driver_version = "535.104.05";
  status.gpus[0].cuda_version = "twelve";
  const Json attributes = devices_for(36, status)[0]["attributes"];
  EXPECT_LE(attributes["productName"]["string"].get<std::string>().size(), 64);
  EXPECT_EQ(attributes["architecture"]["string"], "Ada Lovelace");
  EXPECT_EQ(attributes["driverVersion"]["version"], "535.104.5");
  EXPECT_FALSE(attributes.contains("cudaDriverVersion"));
  EXPECT_LE(Pool(std::string(253, 'n'), "1").slice_name().size(), 253);
}

}  // namespace
}  // namespace gpuslice::kubernetes::dra
