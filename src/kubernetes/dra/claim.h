// An allocated ResourceClaim, and the one slice that it comes to.
#pragma once

#include "config/config.h"
#include "protocol/status.h"

namespace gpuslice::kubernetes::dra {

inline constexpr const char* kDriverName = "gpu.gpuslice.io";

// All that kubelet tells a driver about a claim.
struct ClaimId {
  std::string claim_namespace;
  std::string name;
  std::string uid;

  std::string describe() const { return claim_namespace + "/" + name; }
};

// What the scheduler set aside on one GPU, for one of the claim's requests. A claim may have
// several on the same GPU.
struct Share {
  std::string request;  // of a prioritized list, the list's name
  std::string pool;
  std::string device;
  std::string id;
  GpuUuid gpu;
  Bytes memory = 0;
  Compute compute = 0;
  bool is_sized = false;  // The request named its memory. If not, it was given all that there was.
};

// The opaque parameters of the claim and its class.
struct Parameters {
  std::optional<Mode> mode;
  bool burst = false;
  Priority priority = Priority::kNormal;

  bool operator==(const Parameters&) const = default;
};

struct Claim {
  ClaimId id;
  std::optional<std::string> pod;  // the one that it was generated for
  std::string pod_uid;
  std::vector<Share> shares;  // never empty
  Parameters parameters;

  // Of its lease. A claim that is allocated afresh has another.
  std::string key() const;
  bool takes_whole_gpus() const;
  // If not, its GPUs are booked and its containers are left alone, as under the device plugin.
  bool is_enforced() const { return !takes_whole_gpus() || parameters.mode == Mode::kOverlap; }
};

// From the API server's JSON. Nothing if the claim has no devices of this driver. Throws
// Error(kInvalid) for one that cannot be a slice, naming the cause.
std::optional<Claim> read_claim(std::string_view json);

// Whether the API server's JSON still has the allocation that `claim` was read from.
bool has_allocation_of(std::string_view json, const Claim& claim);

// A pod may have any uid, and the MPS server's memory must be known before claims are placed.
inline bool has_mps_for_claims(const Config& config) {
  return config.mps.multi_user && config.mps.keep_up;
}

// Throws Error(kInvalid) or Error(kMps) for what this node cannot give under that configuration.
Request request_for(const Claim& claim, const Config& config, const std::vector<GpuStatus>& gpus);

}  // namespace gpuslice::kubernetes::dra
