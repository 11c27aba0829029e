// The claims that kubelet takes to be prepared, and their files. Safe from several threads.
//
// kubelet does not ask again when a container restarts, but the runtime reads the claim's CDI spec
// again. So each claim is kept on disk, as the API server gave it, and its slice and its spec can
// be made again from that while the API server is away.
#pragma once

#include <mutex>

#include "kubernetes/common/node.h"
#include "kubernetes/dra/claim.h"

namespace gpuslice::kubernetes::dra {

// The CDI devices for a container that has that share: the claim's slice, GPUs and the driver.
std::vector<std::string> cdi_names_of(const Claim& claim, const Share& share);

class PreparedClaims {
 public:
  // Adopts the last driver's.
  explicit PreparedClaims(const Node& node);

  // `json` is what the claim was read from. It replaces an earlier allocation of the same claim.
  void add(const Claim& claim, const std::string& json, const Entry& entry);
  // For a claim whose slice has been found, or granted again. It may have been removed meanwhile.
  void set_entry(const Claim& claim, const Entry& entry);
  // Returns the key of its lease, if it was prepared.
  std::optional<std::string> remove(const std::string& uid);

  // Writes again any spec that has been removed.
  void restore() const;

  std::vector<Claim> all() const;
  bool has_entry(const Claim& claim) const;

 private:
  struct Record {
    Claim claim;
    std::string spec;  // empty until its slice is known
  };

  std::string directory_of(const std::string& uid) const;
  std::string spec_path(const std::string& uid) const;
  void adopt(const std::string& uid);
  void write_spec(Record& record, Entry entry) const;

  const Node& node_;
  mutable std::mutex mutex_;
  std::map<std::string, Record> records_;  // by UID
};

}  // namespace gpuslice::kubernetes::dra
