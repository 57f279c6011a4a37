// Ordinary device allocations, and the legacy way to share them between processes.
#include <cstring>

#include "capture.h"
#include "memory.h"

namespace unisono::simulator {
namespace {

uint64_t add_plain_region(Region::Kind kind, const std::shared_ptr<Physical>& physical, const Device& user) {
  uint64_t start = reserve_addresses(physical->bytes, getpagesize());
  regions[start] = {kind, start, physical->bytes, physical, physical->host, user.bit()};
  return start;
}

void remove_plain_region(uint64_t start) {
  remove_region(start);
  free_addresses(start);
}

}  // namespace
}  // namespace unisono::simulator

using namespace unisono::simulator;

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return entry([&] {
    Device& device = current_device();
    require_safe_during_captures();
    *address = add_plain_region(Region::kPlain, allocate_physical(device, bytes), device);
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return entry([&] {
    current_device();
    require_safe_during_captures();
    if (!address) return;
    drain(*region_starting_at(address, Region::kPlain).physical->device);
    // Another thread may have freed it meanwhile.
    remove_plain_region(region_starting_at(address, Region::kPlain).start);
  });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* result, CUdeviceptr address) {
  return entry([&] {
    current_device();
    const Physical& physical = *region_starting_at(address, Region::kPlain).physical;
    PhysicalName handle = name_of(physical);
    *result = {};
    memcpy(result->reserved, &handle, sizeof handle);
  });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle opaque, unsigned flags) {
  return entry([&] {
    Device& device = current_device();
    require_safe_during_captures();
    PhysicalName handle;
    memcpy(&handle, opaque.reserved, sizeof handle);
    require(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, CUDA_ERROR_INVALID_VALUE, "unknown flags");
    require(handle.process != getpid(), CUDA_ERROR_INVALID_CONTEXT, "a process cannot open its own handle");
    std::shared_ptr<Physical> physical = open_physical(handle);
    require(device.can_reach(*physical->device), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED,
            "the cards are not linked");
    for (auto& [start, region] : regions) {
      if (region.kind != Region::kOpened || region.physical != physical || !region.is_open_to(device))
        continue;
      region.times_opened++;
      *address = start;
      return;
    }
    *address = add_plain_region(Region::kOpened, physical, device);
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  return entry([&] {
    Region& region = region_starting_at(address, Region::kOpened);
    require(region.is_open_to(current_device()), CUDA_ERROR_INVALID_CONTEXT, "another device opened it");
    require_safe_during_captures();
    if (--region.times_opened == 0) remove_plain_region(address);
  });
}
