// Memory from cuMemCreate. It belongs to no context, and lives while it is mapped or has a handle.
// A handle that was imported is in no table here, so only its exporter is charged.

#include "quota/process.h"

namespace gpuslice::quota {

struct PhysicalMemory {
  Gpu* gpu;
  CUmemGenericAllocationHandle handle;
  std::uint64_t bytes;
  // Apart, so that releasing a handle that we never saw taken cannot free this under a mapping.
  std::uint64_t handles;
  std::uint64_t mappings;
};

namespace {

// These need the job's lock.

PhysicalMemory* find_memory(Process& process, CUmemGenericAllocationHandle handle) {
  PhysicalMemory** record = process.physical_memory.find(handle);
  return record != nullptr ? *record : nullptr;
}

void drop_reference(Process& process, PhysicalMemory* memory,
                    std::uint64_t PhysicalMemory::*count) {
  if (memory == nullptr || --(memory->*count) != 0 || memory->handles + memory->mappings != 0) {
    return;
  }
  // The driver may have given the handle to another thread already.
  if (find_memory(process, memory->handle) == memory) process.physical_memory.erase(memory->handle);
  memory->gpu->refund(memory->bytes);
  deallocate(memory);
}

// One cuMemUnmap may end several mappings. They are nearly always side by side.
void drop_mappings(Process& process, CUdeviceptr begin, CUdeviceptr end) {
  for (Mapping mapping{}; begin < end && process.mappings.take(begin, mapping);
       begin += mapping.bytes) {
    drop_reference(process, mapping.memory, &PhysicalMemory::mappings);
  }
  if (begin >= end) return;
  process.mappings.erase_if([&](CUdeviceptr address, const Mapping& mapping) {
    const bool is_inside = address >= begin && address < end;
    if (is_inside) drop_reference(process, mapping.memory, &PhysicalMemory::mappings);
    return is_inside;
  });
}

// For a call that may free memory on any GPU, which `drop()` then refunds with the job's lock held.
// Between the two, NVML's figure lacks memory that is still charged.
template <typename Call, typename Drop>
CUresult free_then(Process& process, Call call, Drop drop) {
  process.locked([&] { std::ranges::for_each(process.gpus(), &Gpu::begin_call); });
  const CUresult result = call();
  const Locked locked(process.lock);
  std::ranges::for_each(process.gpus(), &Gpu::end_call);
  if (result == CUDA_SUCCESS) drop();
  return result;
}

}  // namespace
}  // namespace gpuslice::quota

using namespace gpuslice::quota;

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* properties, unsigned long long flags) {
  const auto create = [=] { return REAL(cuMemCreate)(handle, bytes, properties, flags); };
  return with_process(create, [&](Process& process) {
    Gpu* gpu = properties != nullptr ? process.gpu(properties->location) : nullptr;
    if (gpu == nullptr || handle == nullptr || bytes == 0) return create();
    {
      const Locked locked(process.lock);
      if (!gpu->reserve(bytes)) return gpu->refuse(bytes);
      gpu->begin_call();
    }
    const CUresult result = create();
    const Locked locked(process.lock);
    gpu->end_call();
    if (result != CUDA_SUCCESS) {
      gpu->refund(bytes);
      return result;
    }
    gpu->note_peak();
    if (PhysicalMemory** record = process.physical_memory.obtain(*handle)) {
      *record = make<PhysicalMemory>(gpu, *handle, bytes, 1U, 0U);
    }
    return result;
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  const auto release = [=] { return REAL(cuMemRelease)(handle); };
  return if_running(release, [&](Process& process) {
    PhysicalMemory* memory = process.locked([&] {
      PhysicalMemory* found = find_memory(process, handle);
      return found != nullptr && found->handles != 0 ? found : nullptr;
    });
    return free_then(process, release,
                     [&] { drop_reference(process, memory, &PhysicalMemory::handles); });
  });
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* address) {
  const CUresult result = REAL(cuMemRetainAllocationHandle)(handle, address);
  if (Process* process = Process::running(); process != nullptr && result == CUDA_SUCCESS) {
    const Locked locked(process->lock);
    if (PhysicalMemory* memory = find_memory(*process, *handle)) ++memory->handles;
  }
  return result;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  const CUresult result = REAL(cuMemMap)(address, bytes, offset, handle, flags);
  if (Process* process = Process::running(); process != nullptr && result == CUDA_SUCCESS) {
    const Locked locked(process->lock);
    PhysicalMemory* memory = find_memory(*process, handle);
    if (memory != nullptr) ++memory->mappings;
    if (Mapping* mapping = process->mappings.obtain(address)) {
      drop_reference(*process, std::exchange(*mapping, {bytes, memory}).memory,
                     &PhysicalMemory::mappings);
    }
  }
  return result;
}

// The range is the caller's until this returns, so its records can wait until the driver is done.
CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  const auto unmap = [=] { return REAL(cuMemUnmap)(address, bytes); };
  return if_running(unmap, [&](Process& process) {
    return free_then(process, unmap,
                     [&] { drop_mappings(process, address, plus(address, bytes)); });
  });
}
