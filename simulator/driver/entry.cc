// Runs an entry point's body, and names the errors.
#include "entry.h"

#include <cstdio>
#include <mutex>

namespace unisono::simulator {

CUresult entry(const std::function<void()>& body, const char* name) {
  try {
    require(is_initialised, CUDA_ERROR_NOT_INITIALIZED, "cuInit has not succeeded in this process");
    require(!is_in_callback, CUDA_ERROR_NOT_PERMITTED, "a callback may not call the driver");
    std::lock_guard lock(driver_mutex);
    body();
    return CUDA_SUCCESS;
  } catch (const Refusal& refusal) {
    if (refusal.reason) fprintf(stderr, "simulated driver: %s: %s\n", name, refusal.reason);
    return refusal.status;
  }
}

}  // namespace unisono::simulator

CUresult cuGetErrorName(CUresult status, const char** name) {
#define NAMED(status) \
  case status:        \
    *name = #status;  \
    return CUDA_SUCCESS

  switch (status) {
    NAMED(CUDA_SUCCESS);
    NAMED(CUDA_ERROR_INVALID_VALUE);
    NAMED(CUDA_ERROR_OUT_OF_MEMORY);
    NAMED(CUDA_ERROR_NOT_INITIALIZED);
    NAMED(CUDA_ERROR_NO_DEVICE);
    NAMED(CUDA_ERROR_INVALID_DEVICE);
    NAMED(CUDA_ERROR_INVALID_IMAGE);
    NAMED(CUDA_ERROR_INVALID_CONTEXT);
    NAMED(CUDA_ERROR_NO_BINARY_FOR_GPU);
    NAMED(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    NAMED(CUDA_ERROR_INVALID_HANDLE);
    NAMED(CUDA_ERROR_ILLEGAL_STATE);
    NAMED(CUDA_ERROR_NOT_FOUND);
    NAMED(CUDA_ERROR_NOT_READY);
    NAMED(CUDA_ERROR_ILLEGAL_ADDRESS);
    NAMED(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
    NAMED(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    NAMED(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    NAMED(CUDA_ERROR_MISALIGNED_ADDRESS);
    NAMED(CUDA_ERROR_LAUNCH_FAILED);
    NAMED(CUDA_ERROR_NOT_PERMITTED);
    NAMED(CUDA_ERROR_NOT_SUPPORTED);
    NAMED(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    NAMED(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    NAMED(CUDA_ERROR_STREAM_CAPTURE_MERGE);
    NAMED(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    NAMED(CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
    NAMED(CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    NAMED(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    NAMED(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
    NAMED(CUDA_ERROR_CAPTURED_EVENT);
    default:
      *name = nullptr;
      return CUDA_ERROR_INVALID_VALUE;
  }
#undef NAMED
}

CUresult cuGetErrorString(CUresult status, const char** text) { return cuGetErrorName(status, text); }
