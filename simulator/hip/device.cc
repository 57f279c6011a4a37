// Starts the simulated HIP runtime, describes its cards, and keeps each thread's device and last error.
//
// SIMULATED_TARGET lists the cards' processors. With SIMULATED_FINE_GRAIN=absent they say that they have no
// fine-grained memory. HIP_VISIBLE_DEVICES is honoured.
#include "../driver/device.h"

#include <cstdio>
#include <cstring>
#include <utility>

#include "entry.h"

namespace unisono::simulator::hip {
namespace {

thread_local hipError_t last_error;

// The last of a list serves all further cards.
std::string target(int card = 0) {
  const char* setting = getenv("SIMULATED_TARGET");
  std::string names = setting ? setting : "gfx942";
  for (; card > 0; card--) names.erase(0, names.find(',') + 1);
  return names.substr(0, names.find(','));
}

CUresult start() {
  static const bool is_modelled = [] {
    model = {"HIP_VISIBLE_DEVICES", uint32_t(strtoul(target().c_str() + strlen("gfx"), nullptr, 16))};
    return true;
  }();
  return is_modelled ? cuInit(0) : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult use_device(int ordinal) {
  CUcontext context;
  return in_order([&] { return cuDevicePrimaryCtxRetain(&context, ordinal); },
                  [&] { return cuCtxSetCurrent(context); });
}

CUdevice_attribute in_cuda(hipDeviceAttribute_t attribute) {
  switch (attribute) {
    case hipDeviceAttributeMaxThreadsPerBlock:
      return CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK;
    case hipDeviceAttributeWarpSize:
      return CU_DEVICE_ATTRIBUTE_WARP_SIZE;
    case hipDeviceAttributeMultiprocessorCount:
      return CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
    case hipDeviceAttributeL2CacheSize:
      return CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE;
    default:
      return CU_DEVICE_ATTRIBUTE_MAX;
  }
}

}  // namespace

hipError_t translate(const std::function<CUresult()>& body) {
  const CUresult status =
      in_order(start, [] { return current_device_if_any() ? CUDA_SUCCESS : use_device(0); }, body);
  // Nearly all errors have the same number in both.
  const hipError_t error =
      status == CUDA_ERROR_MISALIGNED_ADDRESS ? hipErrorIllegalAddress : hipError_t(status);
  if (error != hipSuccess && error != hipErrorNotReady) last_error = error;
  return error;
}

}  // namespace unisono::simulator::hip

using namespace unisono::simulator;
using namespace unisono::simulator::hip;

hipError_t hipInit(unsigned flags) { return forward(cuInit, flags); }
hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }

hipError_t hipRuntimeGetVersion(int* version) {
  *version = HIP_VERSION;
  return hipSuccess;
}

hipError_t hipDrvGetErrorName(hipError_t error, const char** name) {
#define NAMED(error) \
  case error:        \
    *name = #error;  \
    return hipSuccess

  switch (error) {
    NAMED(hipErrorInvalidValue);
    NAMED(hipErrorOutOfMemory);
    NAMED(hipErrorNoDevice);
    NAMED(hipErrorInvalidDevice);
    NAMED(hipErrorInvalidHandle);
    NAMED(hipErrorNoBinaryForGpu);
    NAMED(hipErrorPeerAccessUnsupported);
    NAMED(hipErrorNotFound);
    NAMED(hipErrorIllegalAddress);
    NAMED(hipErrorLaunchFailure);
    NAMED(hipErrorStreamCaptureUnsupported);
    default:
      return hipErrorInvalidValue;
  }
#undef NAMED
}

hipError_t hipGetDeviceCount(int* count) { return forward(cuDeviceGetCount, count); }
hipError_t hipDeviceGet(hipDevice_t* device, int ordinal) { return forward(cuDeviceGet, device, ordinal); }
hipError_t hipGetDevice(int* ordinal) { return forward(cuCtxGetDevice, ordinal); }
hipError_t hipSetDevice(int ordinal) { return forward(use_device, ordinal); }
hipError_t hipDeviceSynchronize() { return forward(cuCtxSynchronize); }

hipError_t hipDeviceGetName(char* name, int bytes, hipDevice_t device) {
  return forward(cuDeviceGetName, name, bytes, device);
}

// That of a card without a serial number, which all share.
hipError_t hipDeviceGetUuid(hipUUID* uuid, hipDevice_t device) {
  return locked([&] {
    device_at(device);
    *uuid = {"XX"};
  });
}

hipError_t hipDeviceGetPCIBusId(char* slot, int bytes, int device) {
  return forward(cuDeviceGetPCIBusId, slot, bytes, device);
}

hipError_t hipDeviceTotalMem(size_t* bytes, hipDevice_t device) {
  return forward(cuDeviceTotalMem, bytes, device);
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device) {
  return locked([&] {
    *properties = {};
    snprintf(properties->gcnArchName, sizeof properties->gcnArchName, "%s:sramecc+:xnack-",
             target(device_at(device).card).c_str());
  });
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int device) {
  if (attribute != hipDeviceAttributeFineGrainSupport)
    return forward(cuDeviceGetAttribute, value, in_cuda(attribute), device);
  return locked([&] { *value = !fine_grain_is("absent"); });
}

hipError_t hipDeviceCanAccessPeer(int* possible, int device, int peer) {
  return forward(cuDeviceCanAccessPeer, possible, device, peer);
}

hipError_t hipDeviceEnablePeerAccess(int peer, unsigned flags) {
  CUcontext context;
  return translate([&] {
    return in_order([&] { return cuDevicePrimaryCtxRetain(&context, peer); },
                    [&] { return cuCtxEnablePeerAccess(context, flags); });
  });
}

hipError_t hipExtGetLinkTypeAndHopCount(int device, int peer, uint32_t* kind, uint32_t* hops) {
  constexpr uint32_t kPciExpress = 2, kXgmi = 4;
  return locked([&] {
    require(device != peer, CUDA_ERROR_INVALID_VALUE, "a device has no link to itself");
    const bool is_near = has_nvlink(device_at(device).card, device_at(peer).card);
    *kind = is_near ? kXgmi : kPciExpress;
    *hops = is_near ? 1 : 2;
  });
}
