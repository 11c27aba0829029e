// Capture and graphs.
#include "cudart/runtime.h"

using namespace stand_in;

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return without_context(DRIVER(cuThreadExchangeStreamCaptureMode),
                         reinterpret_cast<CUstreamCaptureMode*>(mode));
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return in_context(DRIVER(cuStreamBeginCapture), stream, static_cast<CUstreamCaptureMode>(mode));
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* out) {
  return in_context(DRIVER(cuStreamEndCapture), stream, out);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* out) {
  return in_context(DRIVER(cuStreamIsCapturing), stream,
                    reinterpret_cast<CUstreamCaptureStatus*>(out));
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** nodes, const cudaGraphEdgeData** edges,
                                     size_t* count) {
  return in_context(DRIVER(cuStreamGetCaptureInfo), stream,
                    reinterpret_cast<CUstreamCaptureStatus*>(status),
                    reinterpret_cast<cuuint64_t*>(id), graph, nodes,
                    reinterpret_cast<const CUgraphEdgeData**>(edges), count);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  return in_context(DRIVER(cuGraphGetNodes), graph, nodes, count);
}

cudaError_t cudaGraphNodeGetType(cudaGraphNode_t node, cudaGraphNodeType* out) {
  return in_context(DRIVER(cuGraphNodeGetType), node, reinterpret_cast<CUgraphNodeType*>(out));
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return in_context(DRIVER(cuGraphDestroy), graph);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* out, cudaGraph_t graph,
                                          unsigned long long flags) {
  return in_context(DRIVER(cuGraphInstantiateWithFlags), out, graph, flags);
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* out, cudaGraph_t graph,
                                 unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(out, graph, flags);
}

cudaError_t cudaGraphExecUpdate(cudaGraphExec_t executable, cudaGraph_t graph,
                                cudaGraphExecUpdateResultInfo* out) {
  return in_context(DRIVER(cuGraphExecUpdate), executable, graph,
                    reinterpret_cast<CUgraphExecUpdateResultInfo*>(out));
}

cudaError_t cudaGraphUpload(cudaGraphExec_t executable, cudaStream_t stream) {
  return in_context(DRIVER(cuGraphUpload), executable, stream);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return in_context(DRIVER(cuGraphLaunch), executable, stream);
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return in_context(DRIVER(cuGraphExecDestroy), executable);
}
