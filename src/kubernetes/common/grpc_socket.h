// A Unix socket at which kubelet calls. Destroying it waits for calls in progress.
#pragma once

#include <grpcpp/grpcpp.h>

#include "base/deadline.h"
#include "base/error.h"
#include "base/files.h"

namespace gpuslice::kubernetes {

class GrpcSocket {
 public:
  explicit GrpcSocket(std::string path) : path_(std::move(path)) {}
  ~GrpcSocket() { stop(); }

  const std::string& path() const { return path_; }
  // False too if the file has been removed or replaced.
  bool is_listening() const { return server_ && identify() == identity_; }

  void listen(std::initializer_list<grpc::Service*> services) {
    stop();
    grpc::ServerBuilder builder;
    builder.AddListeningPort("unix:" + path_, grpc::InsecureServerCredentials());
    for (grpc::Service* service : services) builder.RegisterService(service);
    server_ = builder.BuildAndStart();
    if (!server_) {
      throw Error(Code::kSystem, fmt::format("cannot listen at {}", path_),
                  "check --kubelet-directory");
    }
    identity_ = identify();
  }

 private:
  // A new file may get the number of one that was just removed, but not its time as well.
  using Identity = std::optional<std::tuple<ino_t, time_t, long>>;

  Identity identify() const {
    const auto status = status_of(path_);
    if (!status) return std::nullopt;
    return std::tuple(status->st_ino, status->st_mtim.tv_sec, status->st_mtim.tv_nsec);
  }

  void stop() {
    if (server_) server_->Shutdown(std::chrono::system_clock::now() + 100ms);
    server_.reset();
  }

  const std::string path_;
  std::unique_ptr<grpc::Server> server_;
  Identity identity_;
};

}  // namespace gpuslice::kubernetes
