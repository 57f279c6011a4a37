// Virtual memory management. None of these calls waits for kernels.
//
// Fabric handles need an nvl72, whose IMEX service SIMULATED_IMEX=0 stops.
#include <fcntl.h>

#include <cstring>

#include "capture.h"
#include "memory.h"

namespace unisono::simulator {
namespace {

constexpr size_t kGranularity = 2 << 20;

// Each holds one of the program's references.
struct Allocation {
  std::shared_ptr<Physical> physical;
};

auto& allocations = immortal<Handles<CUmemGenericAllocationHandle, Allocation>>();

Device& device_in(const CUmemLocation& location) {
  require(has_virtual_memory(), CUDA_ERROR_NOT_SUPPORTED, "the cards have no virtual memory management");
  require(location.type == CU_MEM_LOCATION_TYPE_DEVICE, CUDA_ERROR_INVALID_VALUE,
          "the location is no device");
  return device_at(location.id);
}

void require_granular(uint64_t value) {
  require(value && value % kGranularity == 0, CUDA_ERROR_INVALID_VALUE,
          "a size or address is no multiple of the granularity");
}

std::vector<Region*> whole_mappings(uint64_t start, uint64_t bytes) {
  std::vector<Region*> found;
  uint64_t at = start;
  for (; at < start + bytes; at += found.back()->bytes)
    found.push_back(&region_starting_at(at, Region::kVirtual));
  require(at == start + bytes, CUDA_ERROR_INVALID_VALUE, "the range ends inside a mapping");
  return found;
}

}  // namespace

std::shared_ptr<Physical> physical_of(CUmemGenericAllocationHandle handle) {
  return allocations.at(handle)->physical;
}

}  // namespace unisono::simulator

using namespace unisono::simulator;

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags) {
  return entry([&] {
    device_in(properties->location);
    *granularity = kGranularity;
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* properties, unsigned long long) {
  return entry([&] {
    require_safe_during_captures();
    require_granular(bytes);
    require(properties->type == CU_MEM_ALLOCATION_TYPE_PINNED && !properties->win32HandleMetaData,
            CUDA_ERROR_INVALID_VALUE, "bad properties");
    if (properties->requestedHandleTypes == CU_MEM_HANDLE_TYPE_FABRIC) {
      require(machine_is("nvl72") && setting("SIMULATED_IMEX", 1), CUDA_ERROR_NOT_PERMITTED);
    } else {
      require(properties->requestedHandleTypes <= CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
              CUDA_ERROR_NOT_SUPPORTED);
    }
    std::shared_ptr<Physical> physical = allocate_physical(device_in(properties->location), bytes);
    physical->handle_types = properties->requestedHandleTypes;
    physical->allows_rdma = properties->allocFlags.gpuDirectRDMACapable;
    *handle = allocations.add(std::make_shared<Allocation>(physical));
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return entry([&] { allocations.remove(handle); });
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t alignment, CUdeviceptr,
                             unsigned long long) {
  return entry([&] {
    require_granular(bytes);
    *address = reserve_addresses(bytes, std::max(alignment, kGranularity));
  });
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
  return entry([&] {
    require(
        reservations.contains(address) && reservations[address] == bytes && !overlaps_region(address, bytes),
        CUDA_ERROR_INVALID_VALUE, "this is not a whole reservation with nothing mapped");
    free_addresses(address);
  });
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  return entry([&] {
    require_safe_during_captures();
    require_granular(address);
    std::shared_ptr<Physical> physical = allocations.at(handle)->physical;
    require(offset == 0 && bytes == physical->bytes, CUDA_ERROR_NOT_SUPPORTED,
            "an allocation is mapped whole");
    if (has_lossy_links() && physical->device != &current_device()) {
      physical = allocate_physical(*physical->device, bytes);
    }
    const auto* reservation = reservation_at(address);
    require(
        reservation && reservation == reservation_at(address + bytes - 1) && !overlaps_region(address, bytes),
        CUDA_ERROR_INVALID_VALUE, "the range is not reserved, or is already mapped");
    regions[address] = {Region::kVirtual, address, bytes, physical, physical->host};
  });
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  return entry([&] {
    require_safe_during_captures();
    for (Region* region : whole_mappings(address, bytes)) remove_region(region->start);
  });
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc* accesses, size_t count) {
  return entry([&] {
    require_safe_during_captures();
    for (Region* region : whole_mappings(address, bytes)) {
      for (const CUmemAccessDesc* access = accesses; access < accesses + count; access++) {
        Device& device = device_in(access->location);
        require(device.can_reach(*region->physical->device), CUDA_ERROR_INVALID_DEVICE,
                "the cards are not linked");
        require(access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE, CUDA_ERROR_NOT_SUPPORTED,
                "only full access is simulated");
        region->granted |= device.bit();
      }
    }
  });
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* address) {
  return entry([&] {
    const Region* region = region_at(reinterpret_cast<uint64_t>(address));
    require(region && region->kind == Region::kVirtual, CUDA_ERROR_INVALID_VALUE);
    *handle = allocations.add(std::make_shared<Allocation>(region->physical));
  });
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp* properties,
                                                CUmemGenericAllocationHandle handle) {
  return entry([&] {
    const Physical& physical = *allocations.at(handle)->physical;
    *properties = {};
    properties->type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties->location = {CU_MEM_LOCATION_TYPE_DEVICE, physical.device->ordinal};
    properties->requestedHandleTypes = physical.handle_types;
  });
}

CUresult cuMemExportToShareableHandle(void* descriptor, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long) {
  return entry([&] {
    const Physical& physical = *allocations.at(handle)->physical;
    require(type && type == physical.handle_types, CUDA_ERROR_INVALID_VALUE,
            "the allocation was not made for this kind of handle");
    if (type == CU_MEM_HANDLE_TYPE_FABRIC) {
      const PhysicalName name = name_of(physical);
      memcpy(memset(descriptor, 0, sizeof(CUmemFabricHandle)), &name, sizeof name);
      return;
    }
    int copy = fcntl(physical.descriptor, F_DUPFD_CLOEXEC, 0);
    require(copy >= 0, CUDA_ERROR_OUT_OF_MEMORY, "the host is out of descriptors");
    *static_cast<int*>(descriptor) = copy;
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* descriptor,
                                        CUmemAllocationHandleType type) {
  return entry([&] {
    require_safe_during_captures();
    if (type == CU_MEM_HANDLE_TYPE_FABRIC) {
      PhysicalName name;
      memcpy(&name, descriptor, sizeof name);
      *handle = allocations.add(std::make_shared<Allocation>(open_physical(name)));
      return;
    }
    require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, CUDA_ERROR_NOT_SUPPORTED);
    *handle =
        allocations.add(std::make_shared<Allocation>(adopt_physical(reinterpret_cast<intptr_t>(descriptor))));
  });
}
