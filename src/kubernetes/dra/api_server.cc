#include "kubernetes/dra/api_server.h"

#include <curl/curl.h>

#include <array>
#include <nlohmann/json.hpp>

#include "base/environment.h"
#include "base/files.h"
#include "base/text.h"
#include "base/utf8.h"

namespace gpuslice::kubernetes::dra {
namespace {

using Json = nlohmann::json;

constexpr const char* kResourceApi = "/apis/resource.k8s.io/v1";
constexpr const char* kApplyType = "application/apply-patch+yaml";
constexpr Milliseconds kApiTimeout = 8s;
constexpr std::size_t kLargestAnswer = 16 << 20;

// Empty unless there is a string at that path.
std::string text_at(const Json& json, const char* path) {
  const Json::json_pointer pointer(path);
  return json.contains(pointer) && json[pointer].is_string() ? json[pointer].get<std::string>()
                                                             : "";
}

std::size_t collect(char* data, std::size_t /*one*/, std::size_t size, void* body) {
  return static_cast<std::string*>(body)->append(data, size).size() <= kLargestAnswer ? size : 0;
}

std::string apply_path(const Pool& pool) {
  return fmt::format("{}/resourceslices/{}?fieldManager=gpuslice&force=true", kResourceApi,
                     pool.slice_name());
}

}  // namespace

struct ApiServer::Call {
  const char* purpose;  // follows "cannot"
  const char* method = "GET";
  std::string path;
  std::string body;
  const char* body_type = "application/json";
};

struct ApiServer::Answer {
  const char* purpose;
  long status = 0;
  Json body;

  Json if_successful() const {
    if (status / 100 == 2 && body.is_object()) return body;
    throw Error(status == 401 || status == 403 ? Code::kDenied : Code::kUnavailable,
                fmt::format("cannot {}: the API server answered {}: {}", purpose, status,
                            printable(abbreviate(text_at(body, "/message"), 500))));
  }
};

ApiServer::ApiServer(std::string service_account) : service_account_(std::move(service_account)) {
  const auto host = variable("KUBERNETES_SERVICE_HOST");
  if (!host) {
    throw Error(Code::kInvalid, "KUBERNETES_SERVICE_HOST is not set", "run the driver in a pod");
  }
  const bool is_ipv6 = host->find(':') != std::string::npos;
  address_ = fmt::format("https://{}:{}", is_ipv6 ? "[" + *host + "]" : *host,
                         variable("KUBERNETES_SERVICE_PORT").value_or("443"));
  if (curl_global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK) {
    throw Error(Code::kSystem, "cannot start libcurl");
  }
}

ApiServer::Answer ApiServer::send(const Call& call) const {
  const std::string token_path = service_account_ + "/token";
  const auto token = read_file(token_path);  // kubelet replaces it before it expires.
  if (!token) throw_errno("read", token_path);

  const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> curl(curl_easy_init(),
                                                                 curl_easy_cleanup);
  const std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers(
      curl_slist_append(nullptr, fmt::format("Content-Type: {}", call.body_type).c_str()),
      curl_slist_free_all);
  if (!curl || !headers) throw std::bad_alloc();
  const auto set = [&](CURLoption option, auto value) {
    curl_easy_setopt(curl.get(), option, value);
  };
  std::string body;
  std::array<char, CURL_ERROR_SIZE> why{};
  set(CURLOPT_URL, (address_ + call.path).c_str());
  set(CURLOPT_PROXY, "");  // A cluster's proxy is for what lies outside it.
  set(CURLOPT_CAINFO, (service_account_ + "/ca.crt").c_str());
  set(CURLOPT_CAPATH, static_cast<const char*>(nullptr));
  set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
  set(CURLOPT_XOAUTH2_BEARER, std::string(trim(*token)).c_str());
  set(CURLOPT_USERAGENT, "gpuslice-kubernetes");
  set(CURLOPT_CUSTOMREQUEST, call.method);
  set(CURLOPT_HTTPHEADER, headers.get());
  if (!call.body.empty()) set(CURLOPT_POSTFIELDS, call.body.c_str());
  set(CURLOPT_TIMEOUT_MS, static_cast<long>(kApiTimeout.count()));
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_WRITEFUNCTION, &collect);
  set(CURLOPT_WRITEDATA, &body);
  set(CURLOPT_ERRORBUFFER, why.data());
  if (const CURLcode result = curl_easy_perform(curl.get()); result != CURLE_OK) {
    // The details of a failure to connect have its duration, and so would be logged every time.
    const bool has_details =
        why[0] != '\0' && result != CURLE_COULDNT_CONNECT && result != CURLE_OPERATION_TIMEDOUT;
    throw Error(Code::kUnavailable,
                fmt::format("cannot {}: no answer from {}: {}", call.purpose, address_,
                            has_details ? why.data() : curl_easy_strerror(result)));
  }
  Answer answer{.purpose = call.purpose, .body = Json::parse(body, nullptr, false)};
  curl_easy_getinfo(curl.get(), CURLINFO_RESPONSE_CODE, &answer.status);
  return answer;
}

Pool ApiServer::identify_pool() const {
  const Json review =
      send({.purpose = "learn which node this is",
            .method = "POST",
            .path = "/apis/authentication.k8s.io/v1/selfsubjectreviews",
            .body = R"({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"})"})
          .if_successful();
  Pool pool{
      .node = text_at(review, "/status/userInfo/extra/authentication.kubernetes.io~1node-name/0"),
      .node_uid =
          text_at(review, "/status/userInfo/extra/authentication.kubernetes.io~1node-uid/0")};
  if (pool.node.empty() || pool.node_uid.empty()) {
    throw Error(Code::kInvalid, "the service account's token names no node",
                "give the driver a token that kubelet has projected into its pod");
  }
  const Json version = send({.purpose = "learn its version", .path = "/version"}).if_successful();
  const std::string minor = text_at(version, "/minor");  // "36", or a vendor's "36+"
  std::from_chars(minor.data(), minor.data() + minor.size(), pool.kubernetes_minor);
  return pool;
}

std::optional<std::string> ApiServer::find_claim(const ClaimId& id) const {
  const Answer answer = send({.purpose = "read the claim",
                              .path = fmt::format("{}/namespaces/{}/resourceclaims/{}",
                                                  kResourceApi, id.claim_namespace, id.name)});
  // A server that does not serve this API says 404 too, but not of what.
  if (answer.status == 404 && text_at(answer.body, "/details/name") == id.name) return std::nullopt;
  Json claim = answer.if_successful();
  if (text_at(claim, "/metadata/uid") != id.uid) return std::nullopt;
  claim["metadata"].erase("managedFields");
  return claim.dump();
}

void ApiServer::apply_slice(const Pool& pool, const std::string& json) const {
  send({"publish the GPUs", "PATCH", apply_path(pool), json, kApplyType}).if_successful();
}

// The server drops a field whose feature gate is closed, and says nothing.
void ApiServer::require_consumable_capacity(const Pool& pool, const std::string& json) const {
  const Json stored =
      send({"publish the GPUs", "PATCH", apply_path(pool) + "&dryRun=All", json, kApplyType})
          .if_successful();
  if (stored.contains(Json::json_pointer("/spec/devices/0/allowMultipleAllocations"))) return;
  throw Error(Code::kInvalid, "this cluster cannot share a device between claims",
              "use Kubernetes 1.36, turn on the feature gate DRAConsumableCapacity, or use the "
              "device plugin");
}

}  // namespace gpuslice::kubernetes::dra
