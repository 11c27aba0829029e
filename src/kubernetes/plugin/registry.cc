// A booking's file has two lines: kFormat, the resource and the IDs; then the call for its lease.
#include "kubernetes/plugin/registry.h"

#include <array>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/files.h"
#include "base/text.h"
#include "ledger/terms.h"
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

std::string spell(const Allotment& allotment) {
  return allotment.resource + " " + join({allotment.ids.begin(), allotment.ids.end()}, " ");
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
  const Allotment allotment{head[1], {head.begin() + 2, head.end()}};
  entries_[allotment] = {{allotment, acquire->request}};
}

void Registry::save(const Booking& booking) const {
  replace_file(stem(booking.allotment) + kSuffix,
               fmt::format("{} {}\n{}", kFormat, spell(booking.allotment),
                           protocol::encode<protocol::Call>(protocol::Acquire{booking.request})));
}

// kubelet keeps this path for as long as a pod lives, so it must not change between releases.
std::string Registry::stem(const Allotment& allotment) const {
  const std::string text = spell(allotment);
  return fmt::format("{}/{:016x}", directory_, XXH64(text.data(), text.size(), 0));
}

std::string Registry::link(const Allotment& allotment) const { return stem(allotment) + ".slice"; }

std::optional<std::string> Registry::slice_directory(const Allotment& allotment) const {
  std::array<char, PATH_MAX> target{};
  if (readlink(link(allotment).c_str(), target.data(), target.size() - 1) <= 0) return std::nullopt;
  const std::string ledger = fmt::format("{}/{}", target.data(), ledger::kLedgerFile);
  return access(ledger.c_str(), F_OK) == 0 ? std::optional(target.data()) : std::nullopt;
}

void Registry::touch(Entry& entry) {
  entry.held = true;
  entry.touched = Clock::now();
  entry.benefit_of_doubt = Deadline(kTimeToAppear);
}

// The link goes first, so that one which is there always leads to a lease that is being kept.
void Registry::drop_lease(Booking& booking) const {
  remove_tree(link(booking.allotment));
  if (!std::exchange(booking.request.key, {}).empty()) save(booking);
}

void Registry::add(Booking booking) {
  remove_tree(link(booking.allotment));
  save(booking);
  Entry& entry = entries_[booking.allotment];
  entry.booking = std::move(booking);
  touch(entry);
}

// The agent would let the two kinds in together. Only a pod that overtook a change gets this far.
void Registry::require_own_kind(const Booking& booking) const {
  for (const auto& [allotment, entry] : entries_) {
    const Booking& other = entry.booking;
    if (other.request.key.empty() || other.is_enforced() == booking.is_enforced()) continue;
    for (const std::string& gpu : booking.request.demand.gpus) {
      if (!other.is_on({gpu})) continue;
      throw Error(Code::kNoCapacity,
                  fmt::format("containers with and without a memory cap cannot share {}", gpu),
                  "the container will start when those of the other configuration have ended");
    }
  }
}

std::optional<Request> Registry::begin_start(const Allotment& allotment) {
  Entry& entry = entries_.at(allotment);
  touch(entry);
  // No two running containers share an ID: these were an earlier pod's, or an init container's.
  for (auto& [theirs, other] : entries_) {
    if (&other == &entry || !theirs.overlaps(allotment)) continue;
    other.benefit_of_doubt = Deadline(0ms);
    drop_lease(other.booking);
  }
  if (slice_directory(allotment)) return std::nullopt;
  Request& request = entry.booking.request;
  if (request.key.empty()) {
    require_own_kind(entry.booking);
    request.key = fmt::format("{}{}", kKeyPrefix,
                              std::chrono::system_clock::now().time_since_epoch().count());
  }
  save(entry.booking);
  return request;
}

void Registry::finish_start(const Allotment& allotment, const Slice& slice, bool listed) {
  const auto found = entries_.find(allotment);
  if (found == entries_.end() || found->second.booking.request.key != slice.key) {
    throw Error(Code::kUnavailable, "the container's devices were taken back as it started");
  }
  touch(found->second);
  if (listed) found->second.benefit_of_doubt = Deadline(0ms);
  if (slice_directory(allotment) == slice.directory) return;  // A retry has overtaken this call.
  const std::string path = link(allotment);
  remove_tree(path);
  if (symlink(slice.directory.c_str(), path.c_str()) != 0) throw_errno("create", path);
}

void Registry::review(const Holders& holders, Clock::time_point asked_at) {
  for (auto& [allotment, entry] : entries_) {
    if (entry.touched > asked_at) continue;
    if (holders.contains(allotment)) {
      entry = {std::move(entry.booking), true, asked_at};
    } else if (entry.held && entry.benefit_of_doubt.passed()) {
      const auto directory = slice_directory(allotment);
      if (directory && is_mounted(*directory)) {
        entry.benefit_of_doubt = Deadline(kMountCheckInterval);
        continue;
      }
      drop_lease(entry.booking);
      entry = {std::move(entry.booking), false, asked_at};
    }
  }
  std::erase_if(entries_, [&](const auto& pair) {
    const auto& [allotment, entry] = pair;
    const bool expired = !entry.held && asked_at - entry.touched > kRetention;
    if (expired) remove_tree(stem(allotment) + kSuffix);
    return expired;
  });
}

std::vector<Booking> Registry::held() const {
  std::vector<Booking> bookings;
  for (const auto& [allotment, entry] : entries_) {
    if (entry.held) bookings.push_back(entry.booking);
  }
  return bookings;
}

bool Registry::has_lease(const std::string& key) const {
  return std::ranges::any_of(
      entries_, [&](const auto& pair) { return pair.second.booking.request.key == key; });
}

}  // namespace gpuslice::kubernetes
