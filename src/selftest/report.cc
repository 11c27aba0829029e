#include "selftest/report.h"

#include <gnu/libc-version.h>
#include <sys/utsname.h>

#include <nlohmann/json.hpp>

#include "base/files.h"
#include "base/text.h"

namespace gpuslice::selftest {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kFormatVersion = 1;

Json describe(const std::vector<Transcript>& transcripts) {
  Json list = Json::array();
  for (const auto& [command, status, out, err] : transcripts) {
    list.push_back({{"command", command},
                    {"status", status ? Json(*status) : Json()},
                    {"stdout", out},
                    {"stderr", err}});
  }
  return list;
}

Json describe(const GpuReport& report) {
  Json checks = Json::array();
  for (const Finding& finding : report.findings) {
    checks.push_back({{"name", finding.check},
                      {"verdict", name_of(finding.verdict)},
                      {"detail", finding.detail},
                      {"figures", finding.figures},
                      {"earlier_tries", finding.earlier_tries},
                      {"seconds", std::chrono::duration<double>(finding.time).count()},
                      {"programs", describe(finding.programs)}});
  }
  return {{"uuid", report.gpu.uuid.text}, {"index", report.gpu.index.gpu},
          {"name", report.gpu.name},      {"memory_total", report.gpu.memory_total},
          {"checks", std::move(checks)},  {"mps_replies", describe(report.mps_replies)}};
}

}  // namespace

std::string to_json(const std::vector<GpuReport>& reports) {
  utsname system{};
  uname(&system);
  const auto driver = read_file("/proc/driver/nvidia/version");
  Json document{{"version", kFormatVersion},
                {"gpuslice", GPUSLICE_VERSION},
                {"kernel", join({system.sysname, system.release, system.machine}, " ")},
                {"glibc", gnu_get_libc_version()},
                {"driver", driver ? Json(split(*driver, '\n').front()) : Json()},
                {"gpus", Json::array()}};
  for (const GpuReport& report : reports) document["gpus"].push_back(describe(report));
  return document.dump(2, ' ', true, Json::error_handler_t::replace) + "\n";
}

}  // namespace gpuslice::selftest
