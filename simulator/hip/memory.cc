// HIP's kinds of memory. A kernel that touches coarse-grained memory which is not its own card's faults.
//
// With SIMULATED_FINE_GRAIN=ignored or =absent, all device memory is coarse-grained whatever was asked for.
#include "../driver/memory.h"

#include <bit>

#include "../driver/work.h"
#include "entry.h"

namespace unisono::simulator::hip {
namespace {

// The kind travels in the last byte of a handle, which the driver leaves alone.
constexpr size_t kKindInHandle = HIP_IPC_HANDLE_SIZE - 1;

Physical& physical_at(const void* pointer) {
  return *region_at(reinterpret_cast<uint64_t>(pointer))->physical;
}

CUresult set_kind(const void* pointer, unsigned flags) {
  return entry([&] {
    physical_at(pointer).allocation_flags = flags;
    physical_at(pointer).is_coarse =
        flags == hipDeviceMallocDefault || fine_grain_is("ignored") || fine_grain_is("absent");
  });
}

// Every call that gives memory back does this first.
CUresult await_all_streams() {
  return entry([] { drain(current_device()); });
}

}  // namespace
}  // namespace unisono::simulator::hip

using namespace unisono::simulator;
using namespace unisono::simulator::hip;

hipError_t hipExtMallocWithFlags(void** pointer, size_t bytes, unsigned flags) {
  const auto check = [&] {
    require(flags == hipDeviceMallocDefault || flags == hipDeviceMallocFinegrained ||
                flags == hipDeviceMallocUncached,
            CUDA_ERROR_INVALID_VALUE, "this kind of memory is not simulated");
  };
  return translate([&] {
    return in_order([&] { return entry(check); },
                    [&] { return cuMemAlloc(reinterpret_cast<CUdeviceptr*>(pointer), bytes); },
                    [&] { return set_kind(*pointer, flags); });
  });
}

hipError_t hipMalloc(void** pointer, size_t bytes) {
  return hipExtMallocWithFlags(pointer, bytes, hipDeviceMallocDefault);
}

hipError_t hipFree(void* pointer) { return forward(cuMemFree, pointer); }
hipError_t hipMemGetInfo(size_t* free, size_t* total) { return forward(cuMemGetInfo, free, total); }

hipError_t hipMemGetAddressRange(hipDeviceptr_t* start, size_t* bytes, hipDeviceptr_t address) {
  return forward(cuMemGetAddressRange, start, bytes, address);
}

hipError_t hipPointerGetAttributes(hipPointerAttribute_t* found, const void* pointer) {
  return locked([&] {
    *found = {hipMemoryTypeUnregistered, hipInvalidDeviceId};
    const Region* region = region_at(reinterpret_cast<uint64_t>(pointer));
    if (!region) return;
    const Device* owner = region->physical->device;
    *found = {owner ? hipMemoryTypeDevice : hipMemoryTypeHost, 0, const_cast<void*>(pointer)};
    // Another process's memory counts as an ordinary allocation of the device that opened it.
    if (region->kind == Region::kOpened) found->device = std::countr_zero(region->granted);
    if (region->kind != Region::kPlain) return;
    found->device = owner->ordinal;
    found->allocationFlags = region->physical->allocation_flags;
  });
}

hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* handle, void* pointer) {
  const hipError_t status = forward(cuIpcGetMemHandle, handle, pointer);
  if (status != hipSuccess) return status;
  return locked([&] { handle->reserved[kKindInHandle] = physical_at(pointer).allocation_flags; });
}

hipError_t hipIpcOpenMemHandle(void** pointer, hipIpcMemHandle_t handle, unsigned flags) {
  const auto address = reinterpret_cast<CUdeviceptr*>(pointer);
  return translate([&] {
    return in_order([&] { return cuIpcOpenMemHandle(address, std::bit_cast<CUipcMemHandle>(handle), flags); },
                    [&] { return set_kind(*pointer, handle.reserved[kKindInHandle]); });
  });
}

hipError_t hipIpcCloseMemHandle(void* pointer) {
  return translate(
      [&] { return in_order(await_all_streams, [&] { return cuIpcCloseMemHandle(CUdeviceptr(pointer)); }); });
}

// Unless it is asked for, coherence depends on a setting.
hipError_t hipHostMalloc(void** pointer, size_t bytes, unsigned flags) {
  const hipError_t status = forward(cuMemHostAlloc, pointer, bytes, flags & hipHostMallocPortable);
  if (status != hipSuccess) return status;
  return locked([&] { physical_at(*pointer).is_coarse = !(flags & hipHostMallocCoherent); });
}

hipError_t hipHostRegister(void* pointer, size_t bytes, unsigned flags) {
  return forward(cuMemHostRegister, pointer, bytes, flags);
}

hipError_t hipHostUnregister(void* pointer) {
  return translate([&] { return in_order(await_all_streams, [&] { return cuMemHostUnregister(pointer); }); });
}

hipError_t hipHostGetDevicePointer(void** address, void* pointer, unsigned flags) {
  return forward(cuMemHostGetDevicePointer, address, pointer, flags);
}
