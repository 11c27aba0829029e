// The bookings of a node's containers, kept on disk for the next plugin. Not for several threads.
//
// A booking lasts from a container's admission until it is gone, and holds a lease from its first
// start. kubelet saves the container's mounts at admission, so they name a link, which is pointed
// at the lease's slice before each start.
#pragma once

#include "kubernetes/plugin/kubelet.h"

namespace gpuslice::kubernetes {

class Registry {
 public:
  // Adopts the last plugin's bookings.
  explicit Registry(std::string directory);

  // Replaces any earlier booking of the same IDs.
  void add(Booking booking);
  bool contains(const DeviceIds& device_ids) const { return records_.contains(device_ids); }
  bool empty() const { return records_.empty(); }
  std::string link(const DeviceIds& device_ids) const;

  // For a container that is about to start. Returns the lease to ask for, unless it has its slice.
  // Throws while it has to wait for other containers to end.
  std::optional<Request> begin_start(const DeviceIds& device_ids);
  // `listed` says whether kubelet lists the container. Throws if the lease was dropped meanwhile.
  void finish_start(const DeviceIds& device_ids, const Slice& slice, bool listed);

  // Ends the bookings of containers that have gone, given what kubelet said at `asked_at`.
  void review(const Holders& holders, Clock::time_point asked_at);

  std::vector<Booking> held() const;
  // A lease of ours that no booking has is to be released.
  bool has_lease(const std::string& key) const;

 private:
  struct Record {
    Booking booking;
    bool held = true;
    Clock::time_point touched = Clock::now();
    Deadline benefit_of_doubt{0ms};  // until when it is held although kubelet does not list it
  };

  std::string stem(const DeviceIds& device_ids) const;
  std::optional<std::string> slice_directory(const DeviceIds& device_ids) const;
  void adopt(const std::string& path);
  void save(const Booking& booking) const;
  void require_own_kind(const Booking& booking) const;
  void touch(Record& record);
  void drop_lease(Booking& booking) const;

  std::string directory_;
  std::map<DeviceIds, Record> records_;
};

}  // namespace gpuslice::kubernetes
