// The kernels that stand for a library's own. See "Kernels" in docs/internals/simulator.md.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstdlib>

#include "driver.h"

namespace stand_in {

// Each is a library of its own, loaded at its first launch.
class SimulatedKernel {
 public:
  explicit constexpr SimulatedKernel(const char* name) noexcept : name_(name) {}

  CUresult launch(CUstream stream, unsigned blocks, std::array<uint64_t, 2> parameters) {
    if (const CUresult result = load()) return result;
    std::array<void*, 2> pointers = {&parameters[0], &parameters[1]};
    return DRIVER(cuLaunchKernel)(reinterpret_cast<CUfunction>(kernel_.load()), blocks, 1, 1, 32, 1,
                                  1, 0, stream, pointers.data(), nullptr);
  }

 private:
  // Threads that race here each load a copy, which does no harm.
  CUresult load() {
    if (kernel_ != nullptr) return CUDA_SUCCESS;
    CUlibrary library = nullptr;
    CUkernel kernel = nullptr;
    CUresult result =
        DRIVER(cuLibraryLoadData)(&library, "binary", nullptr, nullptr, 0, nullptr, nullptr, 0);
    if (result == CUDA_SUCCESS) result = DRIVER(cuLibraryGetKernel)(&kernel, library, name_);
    if (result == CUDA_SUCCESS) kernel_ = kernel;
    return result;
  }

  const char* name_;
  std::atomic<CUkernel> kernel_ = nullptr;
};

// Runs for as long as its arithmetic would take at STAND_IN_TFLOPS.
class ArithmeticKernel {
 public:
  // The grid has a block for each tile of the output, up to what an A100 holds at once. So a large
  // product slows down under an MPS thread percentage, and a small one does not.
  CUresult launch(CUstream stream, double outputs, double operations) {
    constexpr double kTile = 128 * 128, kMostBlocks = 108 * 32, kLeastNanoseconds = 3000;
    const auto blocks = static_cast<unsigned>(std::min(outputs / kTile + 1, kMostBlocks));
    const double nanoseconds = kLeastNanoseconds + operations / teraflops() / 1000;
    return kernel_.launch(stream, blocks, {static_cast<uint64_t>(nanoseconds)});
  }

 private:
  static double teraflops() {
    static const double rate = [] {
      const char* text = std::getenv("STAND_IN_TFLOPS");
      const double chosen = text != nullptr ? std::strtod(text, nullptr) : 0;
      return chosen > 0 ? chosen : 20;
    }();
    return rate;
  }

  SimulatedKernel kernel_{"sim_compute"};
};

}  // namespace stand_in
