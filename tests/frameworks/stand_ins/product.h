// What cuBLAS and cuBLASLt share.
#pragma once

#include <cublas_v2.h>

#include "simulated_kernel.h"

namespace stand_in {

// Of `batch` matrices of m by k with as many of k by n.
struct Product {
  int64_t m, n, k, batch = 1;
};

inline cublasStatus_t multiply(CUstream stream, const Product& product) {
  static ArithmeticKernel kernel;
  const auto outputs = static_cast<double>(product.m * product.n * product.batch);
  switch (kernel.launch(stream, outputs, 2 * outputs * static_cast<double>(product.k))) {
    case CUDA_SUCCESS:
      return CUBLAS_STATUS_SUCCESS;
    case CUDA_ERROR_OUT_OF_MEMORY:
      return CUBLAS_STATUS_ALLOC_FAILED;
    default:
      return CUBLAS_STATUS_EXECUTION_FAILED;
  }
}

}  // namespace stand_in
