// The few calls that the driver makes to Kubernetes's API server, as its pod's service account.
// Each has a deadline, and throws an Error that has the server's reason. Safe from several threads.
#pragma once

#include "kubernetes/dra/resource_slice.h"

namespace gpuslice::kubernetes::dra {

class ApiServer {
 public:
  // The directory holds `token` and `ca.crt`, and a pod's variables give the address. Call this
  // before starting threads.
  explicit ApiServer(std::string service_account);

  // The node is the one that the token was issued for, which takes no right to read nodes.
  Pool identify_pool() const;

  // Its JSON. Nothing only if the server says that there is no claim of that name and UID.
  std::optional<std::string> find_claim(const ClaimId& id) const;

  void apply_slice(const Pool& pool, const std::string& json) const;
  // Throws unless the server would keep what lets that slice's devices be shared. It stores
  // nothing.
  void require_consumable_capacity(const Pool& pool, const std::string& json) const;

 private:
  struct Call;
  struct Answer;
  Answer send(const Call& call) const;

  std::string service_account_;
  std::string address_;
};

}  // namespace gpuslice::kubernetes::dra
