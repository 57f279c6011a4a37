// Lets the tests' C programs, which are written to CUDA's driver interface, call HIP.
#pragma once

#include <hip/hip_runtime_api.h>

typedef hipStream_t CUstream, cudaStream_t;
typedef hipGraph_t CUgraph;
typedef hipGraphExec_t CUgraphExec;
typedef hipModule_t CUmodule;
typedef hipFunction_t CUfunction;
typedef void* CUdeviceptr;
// HIP has devices where CUDA has contexts.
typedef int CUdevice, CUcontext;

#define CUDA_ERROR_NOT_READY hipErrorNotReady
#define CU_MEMHOSTALLOC_DEVICEMAP hipHostMallocMapped
#define CU_MEMHOSTALLOC_PORTABLE hipHostMallocPortable
#define CU_STREAM_CAPTURE_MODE_GLOBAL hipStreamCaptureModeGlobal
#define CU_STREAM_CAPTURE_MODE_THREAD_LOCAL hipStreamCaptureModeThreadLocal
#define CU_STREAM_NON_BLOCKING hipStreamNonBlocking
#define CU_STREAM_WAIT_VALUE_EQ hipStreamWaitValueEq

#define cuCtxGetDevice hipGetDevice
#define cuCtxSetCurrent hipSetDevice
#define cuDeviceGet hipDeviceGet
#define cuDeviceGetCount hipGetDeviceCount
#define cuDevicePrimaryCtxRetain hipDeviceGet
#define cuGraphDestroy hipGraphDestroy
#define cuGraphExecDestroy hipGraphExecDestroy
#define cuGraphInstantiate hipGraphInstantiateWithFlags
#define cuGraphInstantiateWithFlags hipGraphInstantiateWithFlags
#define cuGraphLaunch hipGraphLaunch
#define cuInit hipInit
#define cuLaunchKernel hipModuleLaunchKernel
#define cuMemAlloc hipMalloc
#define cuMemHostAlloc hipHostMalloc
#define cuMemHostGetDevicePointer hipHostGetDevicePointer
#define cuMemcpyDtoDAsync(to, from, bytes, stream) hipMemcpyAsync(to, from, bytes, hipMemcpyDefault, stream)
#define cuMemcpyDtoHAsync cuMemcpyDtoDAsync
#define cuMemcpyHtoDAsync cuMemcpyDtoDAsync
#define cuModuleGetFunction hipModuleGetFunction
#define cuModuleLoadData hipModuleLoadData
#define cuStreamBeginCapture hipStreamBeginCapture
#define cuStreamCreate hipStreamCreateWithFlags
#define cuStreamEndCapture hipStreamEndCapture
#define cuStreamQuery hipStreamQuery
// An error that the library had left behind would be taken for the program's own.
#define cuStreamSynchronize(stream) (hipGetLastError() || hipStreamSynchronize(stream))
#define cuStreamWaitValue32(stream, word, value, flags) hipStreamWaitValue32(stream, word, value, flags, ~0u)
