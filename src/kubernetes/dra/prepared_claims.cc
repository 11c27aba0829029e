#include "kubernetes/dra/prepared_claims.h"

#include "base/files.h"
#include "kubernetes/common/gpu_devices.h"

namespace gpuslice::kubernetes::dra {
namespace {

constexpr const char* kClaimKind = "k8s.gpuslice.io/claim";
constexpr const char* kClaimFile = "/claim.json";

// A container has one slice. Given two claims, it would silently be held to whichever the runtime
// mounts last, and a driver is not told which containers a claim is for. So each claim has two
// mounts that only fit each other: a tree, at one path for all claims, and a directory deep inside
// it that is named after the claim, as in 3/f/0/…. Every other branch of the tree is a plain file.
// With another claim's tree on top, the runtime cannot mount the directory, and fails with this
// path in its error. A read-only tree would not do, since crun makes it so only at the end.
constexpr const char* kOneClaimOnly = "/run/gpuslice-allows-one-claim-in-a-container";

std::vector<Mount> make_exclusive_mounts(const std::string& tree, const std::string& uid) {
  constexpr std::size_t kDepth = 8;  // A UID begins with so many random hexadecimal digits.
  std::string branch;
  for (const char own : uid.substr(0, kDepth)) {
    make_directory(fmt::format("{}{}/{}", tree, branch, own), 0755);
    for (const char other : std::string_view("0123456789abcdef")) {
      if (other != own) open_file(fmt::format("{}{}/{}", tree, branch, other), O_RDONLY | O_CREAT);
    }
    branch += {'/', own};
  }
  return {{kOneClaimOnly, tree}, {kOneClaimOnly + branch, tree + branch}};
}

}  // namespace

// A slice is enforced as one, so a container with any share of it needs all of its GPUs. Whole GPUs
// go only where they were asked for: the limits of all of a pod's containers become one claim.
std::vector<std::string> cdi_names_of(const Claim& claim, const Share& share) {
  std::set<std::string> names{fmt::format("{}={}", kClaimKind, claim.id.uid)};
  for (const Share& other : claim.shares) {
    if (claim.is_enforced() || other.gpu == share.gpu) names.insert(cdi_name_of(other.gpu));
  }
  return {names.begin(), names.end()};
}

PreparedClaims::PreparedClaims(const Node& node) : node_(node) {
  make_directory(node_.claims(), 0700);
  for (const std::string& uid : list_directory(node_.claims())) {
    try {
      adopt(uid);
    } catch (const Error& error) {
      // Starting without it would release a lease that may well be in use.
      throw Error(error.code(),
                  fmt::format("cannot read the claim in {}: {}", directory_of(uid), error.cause()),
                  "run the release that wrote it, or delete its pod and then the directory");
    }
  }
}

void PreparedClaims::adopt(const std::string& uid) {
  const std::string path = directory_of(uid) + kClaimFile;
  const auto text = read_file(path, SIZE_MAX);
  if (!text && errno != ENOENT) throw_errno("read", path);
  // Nothing, or only zeros: the driver or the power failed as it was written, and kubelet asks
  // again.
  if (!text || text->find_first_not_of('\0') == std::string::npos)
    return remove_tree(directory_of(uid));
  std::optional<Claim> claim = read_claim(*text);
  if (!claim || claim->id.uid != uid) throw Error(Code::kInvalid, "it is damaged");
  records_[uid] = {*std::move(claim)};
}

std::string PreparedClaims::directory_of(const std::string& uid) const {
  return node_.claims() + "/" + uid;
}

std::string PreparedClaims::spec_path(const std::string& uid) const {
  return fmt::format("{}/k8s.gpuslice.io-claim_{}.json", node_.cdi_specs(), uid);
}

void PreparedClaims::write_spec(Record& record, Entry entry) const {
  const std::string& uid = record.claim.id.uid;
  std::ranges::move(make_exclusive_mounts(directory_of(uid) + "/tree", uid),
                    std::back_inserter(entry.mounts));
  record.spec = cdi::to_json({.kind = kClaimKind, .devices = {{uid, {std::move(entry)}}}});
  provide_cdi_spec(spec_path(uid), record.spec);
}

void PreparedClaims::add(const Claim& claim, const std::string& json, const Entry& entry) {
  const std::lock_guard lock(mutex_);
  const std::string& uid = claim.id.uid;
  make_directory(directory_of(uid), 0700);
  replace_file(directory_of(uid) + kClaimFile, json);
  write_spec(records_[uid] = {claim}, entry);
}

void PreparedClaims::set_entry(const Claim& claim, const Entry& entry) {
  const std::lock_guard lock(mutex_);
  const auto found = records_.find(claim.id.uid);
  if (found != records_.end() && found->second.claim.key() == claim.key()) {
    write_spec(found->second, entry);
  }
}

std::optional<std::string> PreparedClaims::remove(const std::string& uid) {
  const std::lock_guard lock(mutex_);
  const auto removed = records_.extract(uid);
  if (!removed) return std::nullopt;
  remove_tree(spec_path(uid));
  remove_tree(directory_of(uid));
  return removed.mapped().claim.key();
}

void PreparedClaims::restore() const {
  const std::lock_guard lock(mutex_);
  for (const auto& [uid, record] : records_) {
    if (!record.spec.empty()) provide_cdi_spec(spec_path(uid), record.spec);
  }
}

std::vector<Claim> PreparedClaims::all() const {
  const std::lock_guard lock(mutex_);
  std::vector<Claim> claims;
  claims.reserve(records_.size());
  for (const auto& [uid, record] : records_) claims.push_back(record.claim);
  return claims;
}

bool PreparedClaims::has_entry(const Claim& claim) const {
  const std::lock_guard lock(mutex_);
  const auto found = records_.find(claim.id.uid);
  return found != records_.end() && !found->second.spec.empty();
}

}  // namespace gpuslice::kubernetes::dra
