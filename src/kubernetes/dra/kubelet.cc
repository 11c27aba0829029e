#include "kubernetes/dra/kubelet.h"

#include "base/log.h"
#include "dra_plugin.grpc.pb.h"
#include "kubernetes/common/grpc_socket.h"
#include "kubernetes/dra/prepared_claims.h"
#include "registration.grpc.pb.h"

namespace gpuslice::kubernetes::dra {
namespace {

namespace api = k8s::io::kubelet::pkg::apis::dra::v1;

// The successor of a pod that was deleted with no grace is prepared some seconds before that pod is
// unprepared. kubelet allows a call 45 s, and tries again after a refusal.
constexpr Milliseconds kTimeToWaitForRoom = 20s;

class RegistrationService final : public pluginregistration::Registration::Service {
 public:
  explicit RegistrationService(Preparer& preparer) : preparer_(preparer) {}

 private:
  // With no endpoint in the answer, kubelet makes its other calls at this same socket.
  grpc::Status GetInfo(grpc::ServerContext*, const pluginregistration::Empty*,
                       pluginregistration::Info* info) override {
    info->set_type("DRAPlugin");
    info->set_name(kDriverName);
    info->add_supported_versions("v1.DRAPlugin");
    return grpc::Status::OK;
  }

  grpc::Status NotifyRegistrationStatus(grpc::ServerContext*,
                                        const pluginregistration::Outcome* outcome,
                                        pluginregistration::Empty*) override {
    if (outcome->registered()) {
      log("registered with kubelet");
      preparer_.note_registration();
    } else {
      log("kubelet refuses the driver: {}", outcome->error());
    }
    return grpc::Status::OK;
  }

  Preparer& preparer_;
};

class ClaimService final : public api::DRAPlugin::Service {
 public:
  explicit ClaimService(Preparer& preparer) : preparer_(preparer) {}

 private:
  // One claim's failure is not the call's.
  template <typename Answers, typename Work>
  static grpc::Status for_each_claim(const api::Claims& claims, Answers& answers, Work work) {
    for (const api::Claims::Claim& claim : claims.claims()) {
      const ClaimId id{claim.namespace_(), claim.name(), claim.uid()};
      auto& answer = (*answers.mutable_claims())[id.uid];
      try {
        work(id, answer);
      } catch (const std::exception& error) {
        log("{}: {}", id.describe(), error.what());
        answer.set_error(fmt::format("gpuslice: {}", error.what()));
      }
    }
    return grpc::Status::OK;
  }

  grpc::Status NodePrepareResources(grpc::ServerContext*, const api::Claims* claims,
                                    api::Prepared* answers) override {
    const Deadline deadline(kTimeToWaitForRoom);
    return for_each_claim(*claims, *answers, [&](const ClaimId& id, api::Prepared::Claim& answer) {
      const Claim claim = preparer_.prepare(id, deadline);
      for (const Share& share : claim.shares) {
        api::Prepared::Device& device = *answer.add_devices();
        device.add_request_names(share.request);
        device.set_pool_name(share.pool);
        device.set_device_name(share.device);
        device.set_share_id(share.id);
        for (const std::string& name : cdi_names_of(claim, share)) device.add_cdi_device_ids(name);
      }
    });
  }

  grpc::Status NodeUnprepareResources(grpc::ServerContext*, const api::Claims* claims,
                                      api::Unprepared* answers) override {
    return for_each_claim(*claims, *answers, [&](const ClaimId& id, api::Unprepared::Claim&) {
      preparer_.unprepare(id);
    });
  }

  Preparer& preparer_;
};

}  // namespace

struct Endpoint::Services {
  Services(const Node& node, Preparer& preparer)
      : registration(preparer),
        claims(preparer),
        socket(fmt::format("{}/plugins_registry/{}.sock", node.kubelet, kDriverName)) {}

  RegistrationService registration;
  ClaimService claims;
  GrpcSocket socket;  // last, so that calls end before the rest goes
};

Endpoint::Endpoint(const Node& node, Preparer& preparer)
    : services_(std::make_unique<Services>(node, preparer)) {}

Endpoint::~Endpoint() = default;

void Endpoint::listen() {
  if (services_->socket.is_listening()) return;
  services_->socket.listen({&services_->registration, &services_->claims});
}

}  // namespace gpuslice::kubernetes::dra
