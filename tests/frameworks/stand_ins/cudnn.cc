// A stand-in for cuDNN's legacy convolutions and batch norm. Each is one kernel, with one algorithm
// and no workspace. PyTorch uses these, and not the graph API, with TORCH_CUDNN_V8_API_DISABLED=1.
#include <cudnn.h>

#include <functional>
#include <numeric>

#include "simulated_kernel.h"

struct cudnnContext {
  cudaStream_t stream = nullptr;
};
struct cudnnTensorStruct {
  double elements = 0;
};
struct cudnnFilterStruct {
  double weights_per_output = 0;
};
struct cudnnConvolutionStruct {};

namespace {

using Handle = cudnnHandle_t;
using Tensor = cudnnTensorDescriptor_t;
using Filter = cudnnFilterDescriptor_t;
using Convolution = cudnnConvolutionDescriptor_t;
using In = const void*;
using Out = void*;

stand_in::ArithmeticKernel convolution_kernel, norm_kernel;

template <typename Object>
cudnnStatus_t create(Object** out) {
  *out = new Object;
  return CUDNN_STATUS_SUCCESS;
}

template <typename Object>
cudnnStatus_t destroy(Object* object) {
  delete object;
  return CUDNN_STATUS_SUCCESS;
}

double product(const int* first, const int* last) {
  return std::accumulate(first, last, 1.0, std::multiplies());
}

cudnnStatus_t status_of(CUresult result) {
  if (result == CUDA_ERROR_OUT_OF_MEMORY)
    return CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED;
  return result == CUDA_SUCCESS ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_EXECUTION_FAILED;
}

// Both backward passes take as much arithmetic as the forward one.
cudnnStatus_t convolve(Handle handle, Filter filter, Tensor output) {
  const double operations = 2 * output->elements * filter->weights_per_output;
  return status_of(convolution_kernel.launch(handle->stream, output->elements, operations));
}

// Its speed is the memory's: an element takes about as long as this much arithmetic.
cudnnStatus_t normalize(Handle handle, Tensor input) {
  constexpr double kOperations = 200;
  return status_of(
      norm_kernel.launch(handle->stream, input->elements, kOperations * input->elements));
}

template <typename Performance>
cudnnStatus_t offer_one_algorithm(int* count, Performance* out) {
  *count = 1;
  *out = {.status = CUDNN_STATUS_SUCCESS, .determinism = CUDNN_DETERMINISTIC};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t need_nothing(size_t* size) {
  *size = 0;
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace

size_t cudnnGetVersion() { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion() { return CUDA_VERSION; }

cudnnStatus_t cudnnGetProperty(libraryPropertyType which, int* out) {
  *out = which == MAJOR_VERSION   ? CUDNN_MAJOR
         : which == MINOR_VERSION ? CUDNN_MINOR
                                  : CUDNN_PATCHLEVEL;
  return CUDNN_STATUS_SUCCESS;
}

const char* cudnnGetErrorString(cudnnStatus_t) { return "the stand-in for cuDNN failed"; }
void cudnnGetLastErrorString(char* out, size_t size) { std::fill_n(out, size, '\0'); }

cudnnStatus_t cudnnCreate(Handle* out) { return create(out); }
cudnnStatus_t cudnnDestroy(Handle handle) { return destroy(handle); }

cudnnStatus_t cudnnSetStream(Handle handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnCreateTensorDescriptor(Tensor* out) { return create(out); }
cudnnStatus_t cudnnDestroyTensorDescriptor(Tensor tensor) { return destroy(tensor); }
cudnnStatus_t cudnnSetTensorNdDescriptor(Tensor tensor, cudnnDataType_t, int rank, const int* sizes,
                                         const int*) {
  tensor->elements = product(sizes, sizes + rank);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnCreateFilterDescriptor(Filter* out) { return create(out); }
cudnnStatus_t cudnnDestroyFilterDescriptor(Filter filter) { return destroy(filter); }
cudnnStatus_t cudnnSetFilterNdDescriptor(Filter filter, cudnnDataType_t, cudnnTensorFormat_t,
                                         int rank, const int* sizes) {
  filter->weights_per_output = product(sizes + 1, sizes + rank);
  return CUDNN_STATUS_SUCCESS;
}

// The shapes of the filter and the output already reflect all that a convolution's descriptor says.
cudnnStatus_t cudnnCreateConvolutionDescriptor(Convolution* out) { return create(out); }
cudnnStatus_t cudnnDestroyConvolutionDescriptor(Convolution convolution) {
  return destroy(convolution);
}
cudnnStatus_t cudnnSetConvolutionGroupCount(Convolution, int) { return CUDNN_STATUS_SUCCESS; }
cudnnStatus_t cudnnSetConvolutionMathType(Convolution, cudnnMathType_t) {
  return CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnSetConvolutionNdDescriptor(Convolution, int, const int*, const int*, const int*,
                                              cudnnConvolutionMode_t, cudnnDataType_t) {
  return CUDNN_STATUS_SUCCESS;
}

// The queries of a pass, which reads A and B and writes C.
#define PASS_QUERIES(Pass, Short, A, B, C)                                                       \
  cudnnStatus_t cudnnGetConvolution##Pass##Algorithm_v7(                                         \
      Handle, A, B, Convolution, C, int, int* count, cudnnConvolution##Short##AlgoPerf_t* out) { \
    return offer_one_algorithm(count, out);                                                      \
  }                                                                                              \
  cudnnStatus_t cudnnFindConvolution##Pass##AlgorithmEx(                                         \
      Handle, A, In, B, In, Convolution, C, Out, int, int* count,                                \
      cudnnConvolution##Short##AlgoPerf_t* out, Out, size_t) {                                   \
    return offer_one_algorithm(count, out);                                                      \
  }                                                                                              \
  cudnnStatus_t cudnnGetConvolution##Pass##WorkspaceSize(                                        \
      Handle, A, B, Convolution, C, cudnnConvolution##Short##Algo_t, size_t* size) {             \
    return need_nothing(size);                                                                   \
  }

PASS_QUERIES(Forward, Fwd, Tensor, Filter, Tensor)
PASS_QUERIES(BackwardData, BwdData, Filter, Tensor, Tensor)
PASS_QUERIES(BackwardFilter, BwdFilter, Tensor, Tensor, Filter)

cudnnStatus_t cudnnConvolutionForward(Handle handle, In, Tensor, In, Filter filter, In, Convolution,
                                      cudnnConvolutionFwdAlgo_t, Out, size_t, In, Tensor output,
                                      Out) {
  return convolve(handle, filter, output);
}

cudnnStatus_t cudnnConvolutionBackwardData(Handle handle, In, Filter filter, In, Tensor output, In,
                                           Convolution, cudnnConvolutionBwdDataAlgo_t, Out, size_t,
                                           In, Tensor, Out) {
  return convolve(handle, filter, output);
}

cudnnStatus_t cudnnConvolutionBackwardFilter(Handle handle, In, Tensor, In, Tensor output, In,
                                             Convolution, cudnnConvolutionBwdFilterAlgo_t, Out,
                                             size_t, In, Filter filter, Out) {
  return convolve(handle, filter, output);
}

// How most calls about batch norm begin.
#define NORM cudnnBatchNormMode_t, cudnnBatchNormOps_t

cudnnStatus_t cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(Handle, NORM, Tensor, Tensor,
                                                                       Tensor, Tensor,
                                                                       cudnnActivationDescriptor_t,
                                                                       size_t* size) {
  return need_nothing(size);
}

cudnnStatus_t cudnnGetBatchNormalizationBackwardExWorkspaceSize(Handle, NORM, Tensor, Tensor,
                                                                Tensor, Tensor, Tensor, Tensor,
                                                                cudnnActivationDescriptor_t,
                                                                size_t* size) {
  return need_nothing(size);
}

cudnnStatus_t cudnnGetBatchNormalizationTrainingExReserveSpaceSize(Handle, NORM,
                                                                   cudnnActivationDescriptor_t,
                                                                   Tensor, size_t* size) {
  return need_nothing(size);
}

cudnnStatus_t cudnnBatchNormalizationForwardTrainingEx(Handle handle, NORM, In, In, Tensor input,
                                                       In, Tensor, In, Tensor, Out, Tensor, In, In,
                                                       double, Out, Out, double, Out, Out,
                                                       cudnnActivationDescriptor_t, Out, size_t,
                                                       Out, size_t) {
  return normalize(handle, input);
}

cudnnStatus_t cudnnBatchNormalizationForwardInference(Handle handle, cudnnBatchNormMode_t, In, In,
                                                      Tensor input, In, Tensor, Out, Tensor, In, In,
                                                      In, In, double) {
  return normalize(handle, input);
}

cudnnStatus_t cudnnBatchNormalizationBackwardEx(Handle handle, NORM, In, In, In, In, Tensor input,
                                                In, Tensor, In, Tensor, In, Tensor, Out, Tensor,
                                                Out, Tensor, In, In, Out, Out, double, In, In,
                                                cudnnActivationDescriptor_t, Out, size_t, Out,
                                                size_t) {
  return normalize(handle, input);
}
