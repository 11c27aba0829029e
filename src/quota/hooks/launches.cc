// Kernel launches. Graph launches are in graphs.cc.

#include "quota/hooks/launch.h"

using namespace gpuslice::quota;

namespace {

constexpr auto kKernel = [](CUfunction kernel, unsigned x, unsigned y, unsigned z, unsigned,
                            unsigned, unsigned, unsigned, CUstream stream, auto...) {
  return pace::Work{stream, kernel, std::uint64_t{x} * y * z};
};

constexpr auto kConfigured = [](const CUlaunchConfig* config, CUfunction kernel, auto...) {
  if (config == nullptr) return pace::Work{nullptr, kernel, 1};
  return pace::Work{config->hStream, kernel,
                    std::uint64_t{config->gridDimX} * config->gridDimY * config->gridDimZ};
};

constexpr auto kGrid = [](CUfunction kernel, unsigned width = 1, unsigned height = 1,
                          CUstream stream = nullptr) {
  return pace::Work{stream, kernel, std::uint64_t{width} * height};
};

}  // namespace

CUresult cuLaunchKernel(CUfunction kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                        unsigned by, unsigned bz, unsigned shared, CUstream stream,
                        void** parameters, void** extra) {
  return launch<REAL_ADDRESS(cuLaunchKernel), kKernel>(kernel, gx, gy, gz, bx, by, bz, shared,
                                                       stream, parameters, extra);
}

CUresult cuLaunchKernel_ptsz(CUfunction kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                             unsigned by, unsigned bz, unsigned shared, CUstream stream,
                             void** parameters, void** extra) {
  return launch<REAL_ADDRESS(cuLaunchKernel_ptsz), kKernel, Twin::kPerThread>(
      kernel, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra);
}

CUresult cuLaunchCooperativeKernel(CUfunction kernel, unsigned gx, unsigned gy, unsigned gz,
                                   unsigned bx, unsigned by, unsigned bz, unsigned shared,
                                   CUstream stream, void** parameters) {
  return launch<REAL_ADDRESS(cuLaunchCooperativeKernel), kKernel>(kernel, gx, gy, gz, bx, by, bz,
                                                                  shared, stream, parameters);
}

CUresult cuLaunchCooperativeKernel_ptsz(CUfunction kernel, unsigned gx, unsigned gy, unsigned gz,
                                        unsigned bx, unsigned by, unsigned bz, unsigned shared,
                                        CUstream stream, void** parameters) {
  return launch<REAL_ADDRESS(cuLaunchCooperativeKernel_ptsz), kKernel, Twin::kPerThread>(
      kernel, gx, gy, gz, bx, by, bz, shared, stream, parameters);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction kernel, void** parameters,
                          void** extra) {
  return launch<REAL_ADDRESS(cuLaunchKernelEx), kConfigured>(config, kernel, parameters, extra);
}

CUresult cuLaunchKernelEx_ptsz(const CUlaunchConfig* config, CUfunction kernel, void** parameters,
                               void** extra) {
  return launch<REAL_ADDRESS(cuLaunchKernelEx_ptsz), kConfigured, Twin::kPerThread>(
      config, kernel, parameters, extra);
}

CUresult cuLaunch(CUfunction kernel) { return launch<REAL_ADDRESS(cuLaunch), kGrid>(kernel); }

CUresult cuLaunchGrid(CUfunction kernel, int width, int height) {
  return launch<REAL_ADDRESS(cuLaunchGrid), kGrid>(kernel, width, height);
}

CUresult cuLaunchGridAsync(CUfunction kernel, int width, int height, CUstream stream) {
  return launch<REAL_ADDRESS(cuLaunchGridAsync), kGrid>(kernel, width, height, stream);
}

namespace {

// One launch on several GPUs: each stream's pacing encloses the next one's.
CUresult launch_on_each(Process& process, CUDA_LAUNCH_PARAMS* launches, unsigned count,
                        unsigned flags, unsigned next) {
  if (next == count) return REAL(cuLaunchCooperativeKernelMultiDevice)(launches, count, flags);
  const CUDA_LAUNCH_PARAMS& part = launches[next];
  pace::PacedLaunch paced(process, {spell_out(part.hStream, Twin::kLegacy), part.function,
                                    std::uint64_t{part.gridDimX} * part.gridDimY * part.gridDimZ});
  const CUresult result = launch_on_each(process, launches, count, flags, next + 1);
  paced.finish(result);
  return result;
}

}  // namespace

CUresult cuLaunchCooperativeKernelMultiDevice(CUDA_LAUNCH_PARAMS* launches, unsigned count,
                                              unsigned flags) {
  Process* process = paced_job();
  if (process == nullptr || launches == nullptr || count > process->gpus().size()) {
    return REAL(cuLaunchCooperativeKernelMultiDevice)(launches, count, flags);
  }
  return launch_on_each(*process, launches, count, flags, 0);
}
