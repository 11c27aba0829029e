// A stand-in for cuBLAS. A handle costs memory, and a product is one kernel.
#include "product.h"

using stand_in::multiply;

struct cublasContext {
  CUdeviceptr workspace = 0;
  cudaStream_t stream = nullptr;
  cublasMath_t math = CUBLAS_DEFAULT_MATH;
  cublasPointerMode_t pointers = CUBLAS_POINTER_MODE_HOST;
};

cublasStatus_t cublasCreate(cublasHandle_t* out) {
  constexpr size_t kDefaultWorkspace = 4 << 20;  // What NVIDIA recommends before Hopper.
  CUdeviceptr workspace = 0;
  const CUresult result = DRIVER(cuMemAlloc)(&workspace, kDefaultWorkspace);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return CUBLAS_STATUS_ALLOC_FAILED;
  if (result != CUDA_SUCCESS) return CUBLAS_STATUS_NOT_INITIALIZED;
  *out = new cublasContext{workspace};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  DRIVER(cuMemFree)(handle->workspace);
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

const char* cublasGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_ALLOC_FAILED ? "the resource allocation failed"
                                              : "the stand-in for cuBLAS failed";
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

// No product needs one.
cublasStatus_t cublasSetWorkspace(cublasHandle_t, void*, size_t) { return CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  handle->math = mode;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t* out) {
  *out = handle->math;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetPointerMode(cublasHandle_t handle, cublasPointerMode_t mode) {
  handle->pointers = mode;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetPointerMode(cublasHandle_t handle, cublasPointerMode_t* out) {
  *out = handle->pointers;
  return CUBLAS_STATUS_SUCCESS;
}

// How every product of matrices begins.
#define SHAPE cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int m, int n, int k

// NOLINTBEGIN(bugprone-macro-parentheses): T is a type.
#define PRODUCTS(letter, T)                                                                       \
  cublasStatus_t cublas##letter##gemm_v2(SHAPE, const T*, const T*, int, const T*, int, const T*, \
                                         T*, int) {                                               \
    return multiply(handle->stream, {m, n, k});                                                   \
  }                                                                                               \
  cublasStatus_t cublas##letter##gemmStridedBatched(SHAPE, const T*, const T*, int, long long,    \
                                                    const T*, int, long long, const T*, T*, int,  \
                                                    long long, int batch) {                       \
    return multiply(handle->stream, {m, n, k, batch});                                            \
  }                                                                                               \
  cublasStatus_t cublas##letter##gemv_v2(cublasHandle_t handle, cublasOperation_t, int m, int n,  \
                                         const T*, const T*, int, const T*, int, const T*, T*,    \
                                         int) {                                                   \
    return multiply(handle->stream, {m, 1, n});                                                   \
  }
// NOLINTEND(bugprone-macro-parentheses)

PRODUCTS(S, float)
PRODUCTS(D, double)
PRODUCTS(C, cuComplex)
PRODUCTS(Z, cuDoubleComplex)

cublasStatus_t cublasSgemmEx(SHAPE, const float*, const void*, cudaDataType, int, const void*,
                             cudaDataType, int, const float*, void*, cudaDataType, int) {
  return multiply(handle->stream, {m, n, k});
}

cublasStatus_t cublasGemmEx(SHAPE, const void*, const void*, cudaDataType, int, const void*,
                            cudaDataType, int, const void*, void*, cudaDataType, int,
                            cublasComputeType_t, cublasGemmAlgo_t) {
  return multiply(handle->stream, {m, n, k});
}

cublasStatus_t cublasGemmBatchedEx(SHAPE, const void*, const void* const*, cudaDataType, int,
                                   const void* const*, cudaDataType, int, const void*, void* const*,
                                   cudaDataType, int, int batch, cublasComputeType_t,
                                   cublasGemmAlgo_t) {
  return multiply(handle->stream, {m, n, k, batch});
}

cublasStatus_t cublasGemmStridedBatchedEx(SHAPE, const void*, const void*, cudaDataType, int,
                                          long long, const void*, cudaDataType, int, long long,
                                          const void*, void*, cudaDataType, int, long long,
                                          int batch, cublasComputeType_t, cublasGemmAlgo_t) {
  return multiply(handle->stream, {m, n, k, batch});
}

cublasStatus_t cublasSdot(cublasHandle_t handle, int n, const float*, int, const float*, int,
                          float*) {
  return multiply(handle->stream, {1, 1, n});
}

cublasStatus_t cublasDdot(cublasHandle_t handle, int n, const double*, int, const double*, int,
                          double*) {
  return multiply(handle->stream, {1, 1, n});
}

cublasStatus_t cublasDotEx(cublasHandle_t handle, int n, const void*, cudaDataType, int,
                           const void*, cudaDataType, int, void*, cudaDataType, cudaDataType) {
  return multiply(handle->stream, {1, 1, n});
}
