// Arrays and mipmaps. Their elements are reserved in advance; the padding that the driver adds is
// its own secret, and is measured afterwards as overhead.

#include "quota/process.h"

namespace gpuslice::quota {
namespace {

// For video and compressed formats that are not listed, a lower bound.
std::uint64_t bits_per_element(CUarray_format format, unsigned channels) {
  switch (format) {
    case CU_AD_FORMAT_UNSIGNED_INT8:
    case CU_AD_FORMAT_SIGNED_INT8:
      return times(8, channels);
    case CU_AD_FORMAT_UNSIGNED_INT16:
    case CU_AD_FORMAT_SIGNED_INT16:
    case CU_AD_FORMAT_HALF:
      return times(16, channels);
    case CU_AD_FORMAT_UNSIGNED_INT32:
    case CU_AD_FORMAT_SIGNED_INT32:
    case CU_AD_FORMAT_FLOAT:
      return times(32, channels);
    case CU_AD_FORMAT_BC1_UNORM:
    case CU_AD_FORMAT_BC1_UNORM_SRGB:
    case CU_AD_FORMAT_BC4_UNORM:
    case CU_AD_FORMAT_BC4_SNORM:
      return 4;
    default:
      break;
  }
  if (format < CU_AD_FORMAT_UNORM_INT8X1 || format > CU_AD_FORMAT_SNORM_INT16X4) return 8;
  constexpr std::array<std::uint64_t, 6> kNormalised{8, 16, 32, 16, 32, 64};  // 8X1 to 16X4
  return kNormalised[(format - CU_AD_FORMAT_UNORM_INT8X1) % kNormalised.size()];
}

template <typename Descriptor>
std::uint64_t bytes_of(const Descriptor& array, unsigned levels) {
  std::uint64_t depth = 0;
  unsigned flags = 0;
  if constexpr (requires { array.Depth; }) {
    depth = array.Depth;
    flags = array.Flags;
  }
  // These are backed later, by memory from cuMemCreate.
  if ((flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING)) != 0) return 0;
  const bool is_layered = (flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP)) != 0;

  std::uint64_t elements = 0;
  for (unsigned level = 0; level < std::clamp(levels, 1U, 64U); ++level) {
    const auto shrunk = [&](std::uint64_t extent) {
      return std::max<std::uint64_t>(extent >> level, 1);
    };
    const std::uint64_t face = times(shrunk(array.Width), shrunk(array.Height));
    elements = plus(elements, times(face, is_layered ? depth : shrunk(depth)));
    if (face == 1 && (is_layered || shrunk(depth) == 1)) break;
  }
  const std::uint64_t bytes =
      times(elements, bits_per_element(array.Format, array.NumChannels)) / 8;
  return round_up(bytes, bytes < kBlock ? 512 : kBlock);
}

template <typename Destroy>
CUresult destroy_array(const void* handle, Destroy destroy) {
  return if_running(destroy, [&](Process& process) {
    Table<Allocation>& arrays = process.allocations.arrays();
    Allocation array{};
    if (!process.locked([&] { return arrays.take(key_of(handle), array); })) return destroy();
    const CUresult result = destroy();
    const Locked locked(process.lock);
    if (result == CUDA_SUCCESS) {
      array.context->gpu->refund(array.bytes);
      array.context->gpu->measure();
    } else if (Allocation* record = arrays.obtain(key_of(handle))) {
      *record = array;
    }
    return result;
  });
}

CUresult destroy_any(CUarray array) { return cuArrayDestroy(array); }
CUresult destroy_any(CUmipmappedArray mipmap) { return cuMipmappedArrayDestroy(mipmap); }

template <typename Handle, typename Descriptor, typename Create>
CUresult create_array(Handle* handle, const Descriptor* descriptor, unsigned levels,
                      Create create) {
  return with_process(create, [&](Process& process) {
    const CUcontext current = current_handle();
    Context* context = process.locked([&] { return process.current_context(current); });
    if (context == nullptr || handle == nullptr || descriptor == nullptr) return create();
    Gpu& gpu = *context->gpu;
    const std::uint64_t bytes = bytes_of(*descriptor, levels);
    {
      const Locked locked(process.lock);
      if (!gpu.reserve(bytes)) return gpu.refuse(bytes, " for an array");
      gpu.begin_call();
    }
    const CUresult result = create();
    std::uint64_t padding = 0;
    {
      const Locked locked(process.lock);
      gpu.end_call();
      if (result != CUDA_SUCCESS) {
        gpu.refund(bytes);
        return result;
      }
      if (Allocation* record = process.allocations.arrays().obtain(key_of(*handle))) {
        const Allocation stale = std::exchange(*record, {context, bytes});
        if (stale.context != nullptr) stale.context->gpu->refund(stale.bytes);
      }
      padding = gpu.measure();
      if (padding == 0) {
        gpu.note_peak();
        return result;
      }
    }
    destroy_any(std::exchange(*handle, nullptr));
    return process.locked([&] { return gpu.refuse(bytes + padding, " for an array"); });
  });
}

}  // namespace
}  // namespace gpuslice::quota

using namespace gpuslice::quota;

CUresult cuArrayCreate(CUarray* array, const CUDA_ARRAY_DESCRIPTOR_v1* descriptor) {
  return create_array(array, descriptor, 1, [=] { return REAL(cuArrayCreate)(array, descriptor); });
}

CUresult cuArrayCreate_v2(CUarray* array, const CUDA_ARRAY_DESCRIPTOR* descriptor) {
  return create_array(array, descriptor, 1,
                      [=] { return REAL(cuArrayCreate_v2)(array, descriptor); });
}

CUresult cuArray3DCreate(CUarray* array, const CUDA_ARRAY3D_DESCRIPTOR_v1* descriptor) {
  return create_array(array, descriptor, 1,
                      [=] { return REAL(cuArray3DCreate)(array, descriptor); });
}

CUresult cuArray3DCreate_v2(CUarray* array, const CUDA_ARRAY3D_DESCRIPTOR* descriptor) {
  return create_array(array, descriptor, 1,
                      [=] { return REAL(cuArray3DCreate_v2)(array, descriptor); });
}

CUresult cuMipmappedArrayCreate(CUmipmappedArray* mipmap, const CUDA_ARRAY3D_DESCRIPTOR* descriptor,
                                unsigned levels) {
  return create_array(mipmap, descriptor, levels,
                      [=] { return REAL(cuMipmappedArrayCreate)(mipmap, descriptor, levels); });
}

CUresult cuArrayDestroy(CUarray array) {
  return destroy_array(array, [=] { return REAL(cuArrayDestroy)(array); });
}

CUresult cuMipmappedArrayDestroy(CUmipmappedArray mipmap) {
  return destroy_array(mipmap, [=] { return REAL(cuMipmappedArrayDestroy)(mipmap); });
}
