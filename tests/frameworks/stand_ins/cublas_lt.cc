// A stand-in for cuBLASLt. Only the shapes of the matrices matter, so all else is accepted unread.
#include <cublasLt.h>

#include <cstring>

#include "product.h"

namespace {

// It lies in the descriptor's opaque bytes.
struct Layout {
  int64_t rows, columns, batch;
};
static_assert(sizeof(Layout) <= sizeof(cublasLtMatrixLayoutOpaque_t));

Layout read(cublasLtMatrixLayout_t descriptor) {
  Layout layout{};
  std::memcpy(&layout, descriptor, sizeof layout);
  return layout;
}

cublasStatus_t write(cublasLtMatrixLayout_t descriptor, const Layout& layout) {
  std::memcpy(descriptor, &layout, sizeof layout);
  return CUBLAS_STATUS_SUCCESS;
}

template <typename Object>
cublasStatus_t create(Object** out) {
  *out = new Object{};
  return CUBLAS_STATUS_SUCCESS;
}

template <typename Object>
cublasStatus_t destroy(Object* object) {
  delete object;
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

struct cublasLtContext {};

size_t cublasLtGetVersion() { return CUBLAS_VERSION; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* out) { return create(out); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return destroy(handle); }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* out, cublasComputeType_t,
                                        cudaDataType_t) {
  return create(out);
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  return destroy(operation);
}
cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t, cublasLtMatmulDescAttributes_t,
                                              const void*, size_t) {
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* out) {
  return create(out);
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return destroy(preference);
}
cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t,
                                                    cublasLtMatmulPreferenceAttributes_t,
                                                    const void*, size_t) {
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* out, cudaDataType, uint64_t rows,
                                          uint64_t columns, int64_t) {
  create(out);
  return write(*out, {static_cast<int64_t>(rows), static_cast<int64_t>(columns), 1});
}
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return destroy(layout);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t descriptor,
                                                cublasLtMatrixLayoutAttribute_t which,
                                                const void* value, size_t) {
  Layout layout = read(descriptor);
  if (which == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) layout.batch = *static_cast<const int*>(value);
  return write(descriptor, layout);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t* results,
                                              int* count) {
  *results = {};
  *count = 1;
  return CUBLAS_STATUS_SUCCESS;
}

// A has m times k elements, whether or not it is transposed.
cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t, const void*, const void*,
                              cublasLtMatrixLayout_t a, const void*, cublasLtMatrixLayout_t,
                              const void*, const void*, cublasLtMatrixLayout_t, void*,
                              cublasLtMatrixLayout_t d, const cublasLtMatmulAlgo_t*, void*, size_t,
                              cudaStream_t stream) {
  const auto [m, n, batch] = read(d);
  const int64_t k = read(a).rows * read(a).columns / std::max<int64_t>(m, 1);
  return stand_in::multiply(stream, {m, n, k, batch});
}
