// Stream-ordered memory. What is charged is what each pool holds, used or not.

#include "quota/hooks/pools.h"

namespace gpuslice::quota {

struct Pool {
  Gpu* gpu;
  Reservoir reservoir;
  std::uint64_t users;  // live allocations and calls under way, for which a destroyed pool lingers
};

namespace {

// Needs the job's lock, as do the next two.
Pool* enrol(Process& process, CUmemoryPool handle, Gpu* gpu) {
  if (gpu == nullptr) return nullptr;
  Pool** record = process.pools.obtain(key_of(handle));
  if (record == nullptr) return nullptr;
  if (*record == nullptr) {
    *record = make<Pool>(gpu, Reservoir{handle});
    if (*record != nullptr) gpu->add_reservoir((*record)->reservoir);
    process.has_pools = true;
  }
  return *record;
}

// Null for a pool of host memory, and for one that another process exported.
Pool* find_pool(Process& process, CUmemoryPool handle) {
  if (Pool** record = process.pools.find(key_of(handle))) return *record;
  for (Gpu& gpu : process.gpus()) {
    CUmemoryPool standard = nullptr;
    REAL(cuDeviceGetDefaultMemPool)(&standard, gpu.device());
    if (standard == handle && handle != nullptr) return enrol(process, handle, &gpu);
  }
  return nullptr;
}

void drop_user(Pool& pool) {
  if (--pool.users != 0 || !pool.reservoir.is_destroyed) return;
  pool.gpu->remove_reservoir(pool.reservoir);
  deallocate(&pool);
}

// Reserves what the pool may have to take from the GPU for an allocation. Needs the job's lock.
std::optional<std::uint64_t> reserve_growth(Pool& pool, std::uint64_t bytes) {
  Gpu& gpu = *pool.gpu;
  gpu.refresh(pool.reservoir);
  std::uint64_t used = pool.reservoir.charged;
  {
    const RelaxedCapture relaxed;
    REAL(cuMemPoolGetAttribute)(pool.reservoir.pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, &used);
  }
  // It may or may not be able to put what it has to spare towards a larger allocation.
  const std::uint64_t least = round_up(minus(bytes, minus(pool.reservoir.charged, used)), kBlock);
  const std::uint64_t most = least != 0 ? round_up(bytes, kReservoirStep) : 0;
  if (gpu.reserve_beside_pools(most)) return most;
  if (gpu.top_up(least) || (gpu.trim_pools(&pool.reservoir) && gpu.top_up(least))) return least;
  return std::nullopt;
}

// `handle` is null for the current pool of the stream's GPU.
template <typename Allocate>
CUresult allocate_pooled(CUdeviceptr* address, std::uint64_t bytes, CUmemoryPool handle,
                         CUstream stream, Allocate allocate) {
  return with_process(allocate, [&](Process& process) {
    // A captured allocation becomes a graph's, and is charged when that graph is launched.
    if (address == nullptr || bytes == 0 || is_capturing(stream)) return allocate();
    if (Gpu* gpu = handle == nullptr ? process.gpu_of(stream) : nullptr) {
      REAL(cuDeviceGetMemPool)(&handle, gpu->device());
    }

    Pool* pool = nullptr;
    std::optional<std::uint64_t> reserved;
    std::uint64_t held_before = 0;
    Reservoir::Growth growth{};
    {
      const Locked locked(process.lock);
      pool = find_pool(process, handle);
      if (pool != nullptr) {
        reserved = reserve_growth(*pool, bytes);
        if (!reserved) return pool->gpu->refuse(bytes, " for a pool");
        held_before = pool->reservoir.charged;
        growth = pool->reservoir.expect(*reserved);
        pool->gpu->begin_call();
        ++pool->users;
      }
    }
    const CUresult result = allocate();
    if (!reserved) return result;

    Gpu& gpu = *pool->gpu;
    {
      const Locked locked(process.lock);
      gpu.end_call();
      const bool fits = gpu.settle(pool->reservoir, growth, result);
      if (result != CUDA_SUCCESS) {
        drop_user(*pool);
        return result;
      }
      if (fits) {
        if (Pool** record = process.pooled_pointers.obtain(*address)) *record = pool;
        return result;
      }
    }

    // The pool grew by more than was foreseen. If the stream is busy, the excess stays in the pool,
    // and stays charged, until the next synchronise.
    {
      const RelaxedCapture relaxed;
      REAL(cuMemFreeAsync)(std::exchange(*address, 0), stream);
      REAL(cuStreamQuery)(stream);  // A trim releases only what the host has seen to be free.
      REAL(cuMemPoolTrimTo)(handle, held_before);
    }
    const Locked locked(process.lock);
    gpu.refresh(pool->reservoir);
    drop_user(*pool);
    return gpu.refuse(bytes, " for a pool");
  });
}

// For a synchronisation or a trim, after which pools may have given memory back.
template <typename Call>
CUresult then_refresh(Call call) {
  return if_running(call, [&](Process& process) {
    const CUresult result = call();
    process.note_synchronised();
    if (process.has_pools.load(std::memory_order_relaxed)) {
      const Locked locked(process.lock);
      for (Gpu& gpu : process.gpus()) gpu.refresh_reservoirs();
    }
    return result;
  });
}

// Managed memory can move to a GPU whatever location it prefers, and it need not prefer any.
Gpu* payer(Process& process, const CUmemLocation& location, CUmemAllocationType type) {
  Gpu* gpu = process.gpu(location);
  if (type != CU_MEM_ALLOCATION_TYPE_MANAGED) return gpu;
  if (gpu == nullptr) gpu = process.current_gpu();
  return gpu != nullptr ? gpu : process.gpu(0);
}

// For a call that hands out a pool for a location.
template <typename Call>
CUresult then_enrol(const CUmemoryPool* handle, const CUmemLocation* location,
                    CUmemAllocationType type, Call call) {
  return with_process(call, [&](Process& process) {
    const CUresult result = call();
    if (result != CUDA_SUCCESS) return result;
    if (type == CU_MEM_ALLOCATION_TYPE_MANAGED) gate::note(ledger::Hindrance::kManagedMemory);
    Gpu* gpu = payer(process, *location, type);
    const Locked locked(process.lock);
    if (Pool* pool = enrol(process, *handle, gpu)) {
      pool->reservoir.is_managed = type == CU_MEM_ALLOCATION_TYPE_MANAGED;
    }
    return result;
  });
}

}  // namespace

Pool* take_pooled(Process& process, CUdeviceptr address) {
  Pool* pool = nullptr;
  process.pooled_pointers.take(address, pool);
  return pool;
}

void finish_pooled_free(Process& process, Pool& pool, CUdeviceptr address, CUresult result) {
  if (result == CUDA_SUCCESS) {
    pool.gpu->refresh(pool.reservoir);
    drop_user(pool);
  } else if (Pool** record = process.pooled_pointers.obtain(address)) {
    *record = &pool;
  }
}

}  // namespace gpuslice::quota

using namespace gpuslice::quota;

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream stream) {
  return allocate_pooled(address, bytes, nullptr, spell_out(stream, Twin::kLegacy),
                         [=] { return REAL(cuMemAllocAsync)(address, bytes, stream); });
}

CUresult cuMemAllocAsync_ptsz(CUdeviceptr* address, size_t bytes, CUstream stream) {
  return allocate_pooled(address, bytes, nullptr, spell_out(stream, Twin::kPerThread),
                         [=] { return REAL(cuMemAllocAsync_ptsz)(address, bytes, stream); });
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t bytes, CUmemoryPool pool,
                                 CUstream stream) {
  return allocate_pooled(address, bytes, pool, spell_out(stream, Twin::kLegacy), [=] {
    return REAL(cuMemAllocFromPoolAsync)(address, bytes, pool, stream);
  });
}

CUresult cuMemAllocFromPoolAsync_ptsz(CUdeviceptr* address, size_t bytes, CUmemoryPool pool,
                                      CUstream stream) {
  return allocate_pooled(address, bytes, pool, spell_out(stream, Twin::kPerThread), [=] {
    return REAL(cuMemAllocFromPoolAsync_ptsz)(address, bytes, pool, stream);
  });
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  const auto create = [=] { return REAL(cuMemPoolCreate)(pool, properties); };
  if (properties == nullptr) return create();
  return then_enrol(pool, &properties->location, properties->allocType, create);
}

CUresult cuMemGetDefaultMemPool(CUmemoryPool* pool, CUmemLocation* location,
                                CUmemAllocationType type) {
  return then_enrol(pool, location, type,
                    [=] { return REAL(cuMemGetDefaultMemPool)(pool, location, type); });
}

CUresult cuMemGetMemPool(CUmemoryPool* pool, CUmemLocation* location, CUmemAllocationType type) {
  return then_enrol(pool, location, type,
                    [=] { return REAL(cuMemGetMemPool)(pool, location, type); });
}

CUresult cuMemPoolDestroy(CUmemoryPool handle) {
  const auto destroy = [=] { return REAL(cuMemPoolDestroy)(handle); };
  return if_running(destroy, [&](Process& process) {
    Pool* pool = nullptr;
    {
      const Locked locked(process.lock);
      if (process.pools.take(key_of(handle), pool) && pool != nullptr) {
        pool->reservoir.is_destroyed = true;
        ++pool->users;
      }
    }
    const CUresult result = destroy();
    if (pool == nullptr) return result;
    const Locked locked(process.lock);
    if (Pool** record = result != CUDA_SUCCESS ? process.pools.obtain(key_of(handle)) : nullptr) {
      *record = pool;
      pool->reservoir.is_destroyed = false;
    }
    drop_user(*pool);
    return result;
  });
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t bytes) {
  return then_refresh([=] { return REAL(cuMemPoolTrimTo)(pool, bytes); });
}

CUresult cuCtxSynchronize() {
  return then_refresh([] { return REAL(cuCtxSynchronize)(); });
}

CUresult cuCtxSynchronize_v2(CUcontext context) {
  return then_refresh([=] { return REAL(cuCtxSynchronize_v2)(context); });
}

CUresult cuEventSynchronize(CUevent event) {
  return then_refresh([=] { return REAL(cuEventSynchronize)(event); });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return then_refresh([=] { return REAL(cuStreamSynchronize)(stream); });
}

CUresult cuStreamSynchronize_ptsz(CUstream stream) {
  return then_refresh([=] { return REAL(cuStreamSynchronize_ptsz)(stream); });
}
