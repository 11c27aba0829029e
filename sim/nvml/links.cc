// NVLink and the fabric that joins nodes. A simulated GPU has neither, like a PCIe card.
#include "nvml/library.h"

namespace sim::nvml {
namespace {

constexpr unsigned kMaxLinks = 18;

Return query_link(Device device, unsigned link, const void* out) {
  const auto refuse = [&](Machine&, int) {
    return link < kMaxLinks ? kNotSupported : kInvalidArgument;
  };
  return with_device(device, refuse, out);
}

}  // namespace

NVML_API Return nvmlDeviceGetNvLinkRemoteDeviceType(Device device, unsigned link, int* out) {
  return query_link(device, link, out);
}

NVML_API Return nvmlDeviceGetNvLinkRemotePciInfo_v2(Device device, unsigned link, void* out) {
  return query_link(device, link, out);
}

NVML_API Return nvmlDeviceGetGpuFabricInfoV(Device device, void* out) {
  return with_device(
      device, [](Machine&, int) { return kNotSupported; }, out);
}

}  // namespace sim::nvml
