// HIP's streams, events, graphs and kernels.
#include "../driver/capture.h"
#include "entry.h"

// CUDA 13's header declares only later versions of these.
#undef cuGraphAddDependencies
#undef cuGraphRemoveDependencies
extern "C" {
CUresult cuStreamGetCaptureInfo_v2(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                                   const CUgraphNode**, size_t*);
CUresult cuGraphAddDependencies(CUgraph, const CUgraphNode*, const CUgraphNode*, size_t);
CUresult cuGraphRemoveDependencies(CUgraph, const CUgraphNode*, const CUgraphNode*, size_t);
}

namespace unisono::simulator::hip {
namespace {

std::vector<size_t> steps_of(const Graph& graph, const hipGraphNode_t* nodes, size_t count) {
  std::vector<size_t> steps;
  for (size_t i = 0; i < count; i++) {
    steps.push_back(reinterpret_cast<size_t>(nodes[i]) - 1);
    require(steps.back() < graph.steps.size(), CUDA_ERROR_INVALID_VALUE, "the graph has no such node");
  }
  return steps;
}

hipError_t add_event_node(Step::Kind kind, hipGraphNode_t* node, hipGraph_t handle,
                          const hipGraphNode_t* after, size_t count, hipEvent_t event) {
  return locked([&] {
    Graph& graph = *graphs.at(CUgraph(handle));
    graph.steps.push_back({kind, nullptr, own_event(CUevent(event)), steps_of(graph, after, count), true});
    *node = hipGraphNode_t(node_of(graph.steps.size() - 1));
  });
}

// The real runtime would carry it out at once, and say nothing.
hipError_t on_word(hipStream_t stream, CUstreamBatchMemOpParams operation) {
  const auto check = [&] {
    forbid_in(find_stream(CUstream(stream))->captured, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
              "a stream's write or wait is left out of a capture");
  };
  return translate([&] {
    return in_order([&] { return entry(check); },
                    [&] { return cuStreamBatchMemOp(CUstream(stream), 1, &operation, 0); });
  });
}

}  // namespace
}  // namespace unisono::simulator::hip

using namespace unisono::simulator;
using namespace unisono::simulator::hip;

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) {
  return forward(cuStreamCreate, stream, flags);
}
hipError_t hipStreamDestroy(hipStream_t stream) { return forward(cuStreamDestroy, stream); }
hipError_t hipStreamSynchronize(hipStream_t stream) { return forward(cuStreamSynchronize, stream); }
hipError_t hipStreamQuery(hipStream_t stream) { return forward(cuStreamQuery, stream); }

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
  if (flags == 0) return forward(cuStreamWaitEvent, stream, event, 0);
  return locked([] { throw Refusal{CUDA_ERROR_INVALID_VALUE, "ROCm 6 has no flags for a wait"}; });
}

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) {
  return forward(cuEventCreate, event, flags);
}
hipError_t hipEventDestroy(hipEvent_t event) { return forward(cuEventDestroy, event); }
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  return forward(cuEventRecord, event, stream);
}
hipError_t hipEventQuery(hipEvent_t event) { return forward(cuEventQuery, event); }
hipError_t hipEventSynchronize(hipEvent_t event) { return forward(cuEventSynchronize, event); }

hipError_t hipMemsetD8Async(hipDeviceptr_t address, unsigned char byte, size_t bytes, hipStream_t stream) {
  return forward(cuMemsetD8Async, address, byte, bytes, stream);
}

hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind, hipStream_t stream) {
  if (kind == hipMemcpyDefault) return forward(cuMemcpyAsync, to, from, bytes, stream);
  return locked([] { throw Refusal{CUDA_ERROR_NOT_SUPPORTED, "only copies by address are simulated"}; });
}

hipError_t hipStreamWriteValue32(hipStream_t stream, void* word, uint32_t value, unsigned) {
  return on_word(stream,
                 {.writeValue = {CU_STREAM_MEM_OP_WRITE_VALUE_32, CUdeviceptr(word), {.value = value}}});
}

hipError_t hipStreamWriteValue64(hipStream_t stream, void* word, uint64_t value, unsigned) {
  return on_word(stream,
                 {.writeValue = {CU_STREAM_MEM_OP_WRITE_VALUE_64, CUdeviceptr(word), {.value64 = value}}});
}

hipError_t hipStreamWaitValue32(hipStream_t stream, void* word, uint32_t value, unsigned flags,
                                uint32_t mask) {
  if (mask != ~0u) return locked([] { throw Refusal{CUDA_ERROR_NOT_SUPPORTED, "masks are not simulated"}; });
  return on_word(stream,
                 {.waitValue = {CU_STREAM_MEM_OP_WAIT_VALUE_32, CUdeviceptr(word), {.value = value}, flags}});
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  return forward(cuThreadExchangeStreamCaptureMode, mode);
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
  return forward(cuStreamBeginCapture, stream, mode);
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
  return forward(cuStreamEndCapture, stream, graph);
}

hipError_t hipStreamGetCaptureInfo_v2(hipStream_t stream, hipStreamCaptureStatus* status,
                                      unsigned long long* id, hipGraph_t* graph, const hipGraphNode_t** last,
                                      size_t* count) {
  return forward(cuStreamGetCaptureInfo_v2, stream, status, id, graph, last, count);
}

hipError_t hipStreamUpdateCaptureDependencies(hipStream_t stream, hipGraphNode_t* nodes, size_t count,
                                              unsigned flags) {
  return locked([&] {
    CapturePoint& point = use_stream(CUstream(stream))->captured;
    require(point.capture != nullptr, CUDA_ERROR_ILLEGAL_STATE, "the stream is not being captured");
    require(flags == hipStreamSetCaptureDependencies, CUDA_ERROR_NOT_SUPPORTED, "only setting is simulated");
    Graph& graph = *graphs.at(point.capture->graph);
    point.steps = steps_of(graph, nodes, count);
    for (size_t step : point.steps) graph.steps[step].is_added = false;
  });
}

hipError_t hipGraphAddEventRecordNode(hipGraphNode_t* node, hipGraph_t graph, const hipGraphNode_t* after,
                                      size_t count, hipEvent_t event) {
  return add_event_node(Step::kRecord, node, graph, after, count, event);
}

hipError_t hipGraphAddEventWaitNode(hipGraphNode_t* node, hipGraph_t graph, const hipGraphNode_t* after,
                                    size_t count, hipEvent_t event) {
  return add_event_node(Step::kWait, node, graph, after, count, event);
}

hipError_t hipGraphAddDependencies(hipGraph_t graph, const hipGraphNode_t* from, const hipGraphNode_t* to,
                                   size_t count) {
  return forward(cuGraphAddDependencies, graph, from, to, count);
}

hipError_t hipGraphRemoveDependencies(hipGraph_t graph, const hipGraphNode_t* from, const hipGraphNode_t* to,
                                      size_t count) {
  return forward(cuGraphRemoveDependencies, graph, from, to, count);
}

hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* executable, hipGraph_t graph,
                                        unsigned long long flags) {
  return forward(cuGraphInstantiateWithFlags, executable, graph, flags);
}

hipError_t hipGraphUpload(hipGraphExec_t executable, hipStream_t stream) {
  return forward(cuGraphUpload, executable, stream);
}

hipError_t hipGraphLaunch(hipGraphExec_t executable, hipStream_t stream) {
  return forward(cuGraphLaunch, executable, stream);
}

hipError_t hipGraphDestroy(hipGraph_t graph) { return forward(cuGraphDestroy, graph); }
hipError_t hipGraphExecDestroy(hipGraphExec_t executable) { return forward(cuGraphExecDestroy, executable); }

hipError_t hipUserObjectCreate(hipUserObject_t* object, void* pointer, hipHostFn_t destroy,
                               unsigned references, unsigned flags) {
  return forward(cuUserObjectCreate, object, pointer, destroy, references, flags);
}

hipError_t hipUserObjectRelease(hipUserObject_t object, unsigned count) {
  return forward(cuUserObjectRelease, object, count);
}

hipError_t hipGraphRetainUserObject(hipGraph_t graph, hipUserObject_t object, unsigned count,
                                    unsigned flags) {
  return forward(cuGraphRetainUserObject, graph, object, count, flags);
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  return forward(cuModuleLoadData, module, image);
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  return forward(cuModuleGetFunction, function, module, name);
}

hipError_t hipModuleGetGlobal(hipDeviceptr_t* address, size_t* bytes, hipModule_t module, const char* name) {
  return forward(cuModuleGetGlobal, address, bytes, module, name);
}

hipError_t hipFuncGetAttribute(int* value, hipFunction_attribute attribute, hipFunction_t function) {
  return forward(cuFuncGetAttribute, value, attribute, function);
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                 unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                                 hipStream_t stream, void** parameters, void** extra) {
  return forward(cuLaunchKernel, function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes,
                 stream, parameters, extra);
}
