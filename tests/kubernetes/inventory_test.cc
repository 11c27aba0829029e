#include "kubernetes/plugin/inventory.h"

#include <gtest/gtest.h>

#include <random>

#include "config/config.h"
#include "policy/placement.h"

namespace gpuslice::kubernetes {
namespace {

constexpr Bytes kUsable = 24 * kGiB - 300 * kMiB;
constexpr const char* kGpu = "nvidia.com/gpu";

std::string replicas(int count, const char* method = "mps") {
  return fmt::format(
      "gpuslice: {{mode: isolated}}\nsharing: {{{}: {{failRequestsGreaterThanOne: false, "
      "resources: [{{name: gpu, replicas: {}}}]}}}}",
      method, count);
}

constexpr const char* kByMemory = "gpuslice: {mode: isolated, kubernetes: {byMemory: all}}";

// Through the agent's own reading of the file, so that the two cannot drift apart.
Catalogue catalogue_for(const std::string& config, Bytes unmanaged = 0) {
  std::vector<GpuStatus> gpus;
  for (const int index : {0, 1}) {
    gpus.push_back({.uuid = {fmt::format("GPU-{}", index == 0 ? "b" : "a")},
                    .index = index,
                    .memory_usable = kUsable - unmanaged,
                    .memory_unmanaged = unmanaged});
  }
  return make_catalogue({"f", settings_of(parse_config(config, "a.yaml"))}, gpus);
}

Ids free_ids(const Catalogue& catalogue, const std::vector<Booking>& held) {
  const std::string& resource = catalogue.resources.front().name;
  const Inventory inventory = take_inventory(catalogue, held, {});
  Ids ids;
  for (const auto& [id, healthy] : inventory.at(resource)) {
    const auto holds = [one = DeviceIds{resource, {id}}](const Booking& booking) {
      return booking.device_ids.overlaps(one);
    };
    if (healthy && std::ranges::none_of(held, holds)) ids.insert(id);
  }
  return ids;
}

// Whether the agent's placement has room for all of them at once.
bool all_fit(const std::vector<Booking>& bookings) {
  std::vector<GpuState> gpu_states{{{"GPU-b"}, 0, kUsable, 0, kUsable},
                                   {{"GPU-a"}, 1, kUsable, 0, kUsable}};
  for (const Booking& booking : bookings) {
    const Placement placement = place(booking.request.demand, gpu_states, {});
    if (!std::holds_alternative<Plan>(placement)) return false;
    move_in(std::get<Plan>(placement), 0, {}, gpu_states);
  }
  return true;
}

TEST(Inventory, WhateverIsOfferedFitsBesideWhatWasAdmittedUnderEarlierConfigurations) {
  const std::vector<Catalogue> catalogues{catalogue_for(replicas(2)), catalogue_for(replicas(3)),
                                          catalogue_for(replicas(7)), catalogue_for(replicas(48)),
                                          catalogue_for(kByMemory),   catalogue_for("version: v1")};
  std::mt19937 random(8);
  std::vector<Booking> held;
  int admitted = 0;
  for (int step = 0; step < 1500; ++step) {
    const Catalogue& catalogue = catalogues[random() % catalogues.size()];
    const Resource& resource = catalogue.resources.front();
    const Ids available = free_ids(catalogue, held);
    std::vector<Booking> full = held;
    for (const std::string& id : available) full.push_back(make_booking(resource, {id}));
    ASSERT_TRUE(all_fit(full)) << "step " << step;

    const Ids ids = prefer(resource, available, {}, static_cast<int>(1 + random() % 5));
    if (by_gpu(ids).size() == 1 && random() % 4 != 0) {
      held.push_back(make_booking(resource, ids));
      ++admitted;
    } else if (!held.empty()) {
      held.erase(held.begin() + static_cast<std::ptrdiff_t>(random() % held.size()));
    }
  }
  EXPECT_GT(admitted, 300);
}

TEST(Inventory, UnderOneConfigurationEveryIdStaysHealthyAsTheNodeFills) {
  for (const std::string& config :
       {replicas(3), replicas(7), replicas(48), std::string(kByMemory)}) {
    const Catalogue catalogue = catalogue_for(config);
    const Inventory empty = take_inventory(catalogue, {}, {});
    std::vector<Booking> held;
    for (Ids ids; !(ids = free_ids(catalogue, held)).empty();) {
      held.push_back(make_booking(catalogue.resources.front(), {*ids.begin()}));
      ASSERT_EQ(take_inventory(catalogue, held, {}), empty) << config;
    }
    EXPECT_EQ(held.size(), empty.begin()->second.size());
  }
}

TEST(Inventory, AnInitContainerAndItsSuccessorAreCountedOnce) {
  const Catalogue catalogue = catalogue_for(replicas(4));
  const Resource& resource = catalogue.resources.front();
  const std::vector held{make_booking(resource, {"GPU-a::0", "GPU-a::1"}),
                         make_booking(resource, {"GPU-a::0"})};
  EXPECT_EQ(free_ids(catalogue, held).size(), 6);
}

TEST(Inventory, ProgramsOutsideGpusliceTakeGibsOffOfferButNotReplicas) {
  EXPECT_EQ(free_ids(catalogue_for(kByMemory, 3 * kGiB), {}).size(), 2 * 20);
  EXPECT_EQ(free_ids(catalogue_for(replicas(4), 3 * kGiB), {}).size(), 2 * 4);
}

TEST(Inventory, MoreIdsThanKubeletCanListAreRefused) {
  EXPECT_THROW(catalogue_for(replicas(40'000, "timeSlicing")), Error);
}

TEST(Preference, TimeSlicesSpreadAndEnforcedReplicasStayTogether) {
  const auto gpus_for_two = [](const char* method) {
    const Catalogue catalogue = catalogue_for(replicas(4, method));
    return by_gpu(prefer(catalogue.resources.front(), free_ids(catalogue, {}), {}, 2)).size();
  };
  EXPECT_EQ(gpus_for_two("timeSlicing"), 2);
  EXPECT_EQ(gpus_for_two("mps"), 1);
}

TEST(Preference, AContainerJoinsItsInitContainersGpuEvenIfAnotherIsTighter) {
  const Ids available{"GPU-a::0", "GPU-a::1", "GPU-a::2", "GPU-a::3", "GPU-b::0"};
  EXPECT_EQ(prefer(catalogue_for(kByMemory).resources.front(), available, {"GPU-a::3"}, 2),
            (Ids{"GPU-a::0", "GPU-a::3"}));
}

TEST(Booking, ReplicasOnSeveralGpusGiveTheLeastOnEachInTheOrderOfTheirIndices) {
  const Catalogue catalogue = catalogue_for(replicas(4));
  const Demand demand =
      make_booking(*catalogue.find(kGpu), {"GPU-a::0", "GPU-a::1", "GPU-b::3"}).request.demand;
  EXPECT_EQ(demand.gpus, (std::vector<std::string>{"GPU-b", "GPU-a"}));
  EXPECT_EQ(demand.share, (Fraction{1, 4}));
  EXPECT_THROW(make_booking(*catalogue.find(kGpu), {"GPU-c::0"}), Error);
  EXPECT_THROW(make_booking(*catalogue.find(kGpu), {}), Error);
}

TEST(Booking, ReplicasOfUnequalGpusGiveTheSmallerShare) {
  const Catalogue catalogue = catalogue_for(R"(
sharing:
  timeSlicing:
    resources: [{name: gpu, devices: 1, replicas: 2}, {name: gpu, replicas: 6}])");
  const Ids ids{"GPU-b::1", "GPU-a::0", "GPU-a::5"};
  EXPECT_EQ(make_booking(*catalogue.find(kGpu), ids).request.demand.share, (Fraction{2, 6}));
}

}  // namespace
}  // namespace gpuslice::kubernetes
