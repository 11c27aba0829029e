// A booking's file has two lines: kFormat, the resource and the IDs; then the call for its lease.
#include "kubernetes/plugin/registry.h"

#include <array>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/files.h"
#include "base/text.h"
#include "entry/enclosing.h"
#include "kubernetes/common/offering.h"
#include "policy/sharing.h"
#include "protocol/json.h"

namespace gpuslice::kubernetes {
namespace {

constexpr const char* kFormat = "gpuslice-booking-1";
constexpr const char* kSuffix = ".booking";
// From a call about a container until kubelet lists it or, for an init container, it is running.
constexpr Milliseconds kTimeToAppear = 60s;
constexpr Milliseconds kMountCheckInterval = 2s;
// An init container that was taken for gone can turn up again: after a long one before it, or when
// its pod's sandbox is replaced.
constexpr std::chrono::days kRetention{30};

std::string spell(const DeviceIds& device_ids) {
  return device_ids.resource + " " + join({device_ids.ids.begin(), device_ids.ids.end()}, " ");
}

}  // namespace

Registry::Registry(std::string directory) : directory_(std::move(directory)) {
  make_directory(directory_, 0700);
  for (const std::string& name : list_directory(directory_)) {
    try {
      if (name.ends_with(kSuffix)) adopt(directory_ + "/" + name);
    } catch (const Error& error) {
      // Starting without it would release a lease that may well be in use.
      throw Error(error.code(),
                  fmt::format("cannot read the booking {}/{}: {}", directory_, name, error.cause()),
                  "run the release that wrote it, or delete its pod and then the file");
    }
  }
}

void Registry::adopt(const std::string& path) {
  const std::string text = read_file(path).value_or("");
  // Nothing, or only zeros: the power failed, which ended its pod too.
  if (text.find_first_not_of('\0') == std::string::npos) return remove_tree(path);
  const std::vector<std::string> lines = split(text, '\n');
  const std::vector<std::string> head = words(lines[0]);
  if (lines.size() < 2 || head.size() < 3 || head[0] != kFormat) {
    throw Error(Code::kInvalid, "it is damaged, or of a later version");
  }
  const auto call = protocol::decode<protocol::Call>(lines[1]);
  const auto* acquire = std::get_if<protocol::Acquire>(&call);
  if (acquire == nullptr) throw Error(Code::kInvalid, "it holds no request");
  const DeviceIds device_ids{head[1], {head.begin() + 2, head.end()}};
  records_[device_ids] = {{device_ids, acquire->request}};
}

void Registry::save(const Booking& booking) const {
  replace_file(stem(booking.device_ids) + kSuffix,
               fmt::format("{} {}\n{}", kFormat, spell(booking.device_ids),
                           protocol::encode<protocol::Call>(protocol::Acquire{booking.request})));
}

// kubelet keeps this path for as long as a pod lives, so it must not change between releases.
std::string Registry::stem(const DeviceIds& device_ids) const {
  const std::string text = spell(device_ids);
  return fmt::format("{}/{:016x}", directory_, XXH64(text.data(), text.size(), 0));
}

std::string Registry::link(const DeviceIds& device_ids) const {
  return stem(device_ids) + ".slice";
}

std::optional<std::string> Registry::slice_directory(const DeviceIds& device_ids) const {
  std::array<char, PATH_MAX> target{};
  if (readlink(link(device_ids).c_str(), target.data(), target.size() - 1) <= 0)
    return std::nullopt;
  return is_live_slice(target.data()) ? std::optional(target.data()) : std::nullopt;
}

void Registry::touch(Record& record) {
  record.held = true;
  record.touched = Clock::now();
  record.benefit_of_doubt = Deadline(kTimeToAppear);
}

// The link goes first, so that one which is there always leads to a lease that is being kept.
void Registry::drop_lease(Booking& booking) const {
  remove_tree(link(booking.device_ids));
  if (!std::exchange(booking.request.key, {}).empty()) save(booking);
}

void Registry::add(Booking booking) {
  remove_tree(link(booking.device_ids));
  save(booking);
  Record& record = records_[booking.device_ids];
  record.booking = std::move(booking);
  touch(record);
}

// Only a pod that overtook a change of configuration gets this far.
void Registry::require_own_kind(const Booking& booking) const {
  for (const auto& [device_ids, record] : records_) {
    const Booking& other = record.booking;
    if (other.request.key.empty() || may_share(other.is_enforced(), booking.is_enforced()))
      continue;
    for (const std::string& gpu : booking.request.demand.gpus) {
      if (!other.is_on({gpu})) continue;
      throw Error(Code::kNoCapacity,
                  fmt::format("containers with and without a memory cap cannot share {}", gpu),
                  "the container will start when those of the other configuration have ended");
    }
  }
}

std::optional<Request> Registry::begin_start(const DeviceIds& device_ids) {
  Record& record = records_.at(device_ids);
  touch(record);
  // No two running containers share an ID: these were an earlier pod's, or an init container's.
  for (auto& [theirs, other] : records_) {
    if (&other == &record || !theirs.overlaps(device_ids)) continue;
    other.benefit_of_doubt = Deadline(0ms);
    drop_lease(other.booking);
  }
  if (slice_directory(device_ids)) return std::nullopt;
  Request& request = record.booking.request;
  if (request.key.empty()) {
    require_own_kind(record.booking);
    request.key = fmt::format("{}{}", kLeasePrefix,
                              std::chrono::system_clock::now().time_since_epoch().count());
  }
  save(record.booking);
  return request;
}

void Registry::finish_start(const DeviceIds& device_ids, const Slice& slice, bool listed) {
  const auto found = records_.find(device_ids);
  if (found == records_.end() || found->second.booking.request.key != slice.key) {
    throw Error(Code::kUnavailable, "the container's devices were taken back as it started");
  }
  touch(found->second);
  if (listed) found->second.benefit_of_doubt = Deadline(0ms);
  if (slice_directory(device_ids) == slice.directory) return;  // A retry has overtaken this call.
  const std::string path = link(device_ids);
  remove_tree(path);
  if (symlink(slice.directory.c_str(), path.c_str()) != 0) throw_errno("create", path);
}

void Registry::review(const Holders& holders, Clock::time_point asked_at) {
  for (auto& [device_ids, record] : records_) {
    if (record.touched > asked_at) continue;
    if (holders.contains(device_ids)) {
      record = {std::move(record.booking), true, asked_at};
    } else if (record.held && record.benefit_of_doubt.passed()) {
      const auto directory = slice_directory(device_ids);
      if (directory && is_mounted(*directory)) {
        record.benefit_of_doubt = Deadline(kMountCheckInterval);
        continue;
      }
      drop_lease(record.booking);
      record = {std::move(record.booking), false, asked_at};
    }
  }
  std::erase_if(records_, [&](const auto& pair) {
    const auto& [device_ids, record] = pair;
    const bool expired = !record.held && asked_at - record.touched > kRetention;
    if (expired) remove_tree(stem(device_ids) + kSuffix);
    return expired;
  });
}

std::vector<Booking> Registry::held() const {
  std::vector<Booking> bookings;
  for (const auto& [device_ids, record] : records_) {
    if (record.held) bookings.push_back(record.booking);
  }
  return bookings;
}

bool Registry::has_lease(const std::string& key) const {
  return std::ranges::any_of(
      records_, [&](const auto& pair) { return pair.second.booking.request.key == key; });
}

}  // namespace gpuslice::kubernetes
