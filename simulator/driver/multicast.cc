// Multicast objects, which the cards have if SIMULATED_SWITCH=1.
//
// An object is device memory that begins with its roster, so it is shared and mapped like any other.
#include <fcntl.h>

#include <mutex>

#include "block.h"
#include "memory.h"
#include "unisono/arch/multicast.h"
#include "unisono/arch/shmem.h"

namespace unisono::simulator {
namespace {

constexpr size_t kMulticastGranularity = 2 << 20;
constexpr uint64_t kRosterMark = 0x7473616369746c75;

struct Roster {
  struct Member {
    std::atomic<bool> is_added, is_bound;
    // Where its memory's descriptor can be found.
    int process, descriptor;
  };

  uint64_t mark;
  uint32_t devices;
  std::atomic<uint32_t> added;
  Member by_card[kMostCards];
};

// By the object's inode: the memory that is bound to it, once a kernel of this process has used it.
auto& bound_memory = immortal<std::map<uint64_t, std::vector<std::shared_ptr<Physical>>>>();

Roster* roster_in(const Physical& physical) {
  auto* roster = reinterpret_cast<Roster*>(physical.host);
  return physical.device && physical.bytes >= sizeof(Roster) && roster->mark == kRosterMark ? roster
                                                                                            : nullptr;
}

Roster& roster_of(CUmemGenericAllocationHandle handle) {
  Roster* roster = roster_in(*physical_of(handle));
  require(roster, CUDA_ERROR_INVALID_VALUE, "the handle is not that of a multicast object");
  return *roster;
}

void require_valid(const CUmulticastObjectProp& properties) {
  require(switch_kind(), CUDA_ERROR_NOT_SUPPORTED, "the cards have no multicast");
  require(properties.numDevices >= 2 && properties.numDevices <= kMostCards && properties.flags == 0 &&
              properties.handleTypes <= CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
          CUDA_ERROR_INVALID_VALUE, "bad properties");
}

// Empty unless the region is a multicast object to which every member has bound memory.
const std::vector<std::shared_ptr<Physical>>& copies_behind(const Region& region) {
  auto& copies = bound_memory[region.physical->inode];
  const Roster* roster = roster_in(*region.physical);
  if (!roster || !copies.empty()) return copies;
  for (const Roster::Member& member : roster->by_card) {
    if (!member.is_bound) continue;
    const std::string path =
        "/proc/" + std::to_string(member.process) + "/fd/" + std::to_string(member.descriptor);
    const int descriptor = open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (descriptor < 0) continue;
    copies.push_back(adopt_physical(descriptor));
    close(descriptor);
  }
  if (copies.size() != roster->devices) copies.clear();
  return copies;
}

}  // namespace

u32 resolve_multicast(u64 address, Access access, void** copies) {
  static_assert(kMostCopies >= kMostCards);
  resolve(address, sizeof(Vector), alignof(Vector), access);
  u32 count = 0;
  {
    std::lock_guard lock(driver_mutex);
    const Region& region = *region_at(address);
    for (const auto& copy : copies_behind(region)) copies[count++] = copy->host + (address - region.start);
  }
  if (count == 0)
    stop("a multimem instruction is given no multicast address, or one that is not bound on every card");
  return count - (access == Access::kStore && switch_kind() == 2);
}

}  // namespace unisono::simulator

using namespace unisono::simulator;

CUresult cuMulticastGetGranularity(size_t* granularity, const CUmulticastObjectProp* properties,
                                   CUmulticastGranularity_flags) {
  return entry([&] {
    require_valid(*properties);
    *granularity = kMulticastGranularity;
  });
}

CUresult cuMulticastCreate(CUmemGenericAllocationHandle* handle, const CUmulticastObjectProp* properties) {
  CUmemAllocationProp backing = {CU_MEM_ALLOCATION_TYPE_PINNED,
                                 CUmemAllocationHandleType(properties->handleTypes)};
  CUresult status = entry([&] {
    require_valid(*properties);
    backing.location = {CU_MEM_LOCATION_TYPE_DEVICE, current_device().ordinal};
  });
  if (status == CUDA_SUCCESS) status = cuMemCreate(handle, properties->size, &backing, 0);
  if (status != CUDA_SUCCESS) return status;
  return entry([&] { new (physical_of(*handle)->host) Roster{kRosterMark, properties->numDevices}; });
}

CUresult cuMulticastAddDevice(CUmemGenericAllocationHandle handle, CUdevice device) {
  return entry([&] {
    Roster& roster = roster_of(handle);
    require(!roster.by_card[device_at(device).card].is_added.exchange(true), CUDA_ERROR_INVALID_DEVICE,
            "the device has been added already");
    require(++roster.added <= roster.devices, CUDA_ERROR_INVALID_VALUE, "the object has all its devices");
  });
}

CUresult cuMulticastBindAddr(CUmemGenericAllocationHandle handle, size_t offset, CUdeviceptr address,
                             size_t bytes, unsigned long long flags) {
  return entry([&] {
    Roster& roster = roster_of(handle);
    const Physical &object = *physical_of(handle),
                   &memory = *region_starting_at(address, Region::kVirtual).physical;
    require(roster.added == roster.devices, CUDA_ERROR_ILLEGAL_STATE,
            "a real driver would block here until all devices have been added");
    require(flags == 0 && bytes <= memory.bytes, CUDA_ERROR_INVALID_VALUE, "bad flags, or too little memory");
    require(offset == 0 && bytes == object.bytes, CUDA_ERROR_NOT_SUPPORTED, "an object is bound whole");
    require(memory.handle_types || !object.handle_types, CUDA_ERROR_INVALID_VALUE,
            "a shareable object takes only shareable memory");
    Roster::Member& member = roster.by_card[memory.device->card];
    require(member.is_added && !member.is_bound, CUDA_ERROR_INVALID_DEVICE,
            "the memory's device was not added, or has memory bound already");
    member.process = getpid();
    member.descriptor = memory.descriptor;
    member.is_bound = true;
  });
}

CUresult cuMulticastUnbind(CUmemGenericAllocationHandle handle, CUdevice device, size_t offset,
                           size_t bytes) {
  return entry([&] {
    const Physical& object = *physical_of(handle);
    require(offset == 0 && bytes == object.bytes &&
                roster_of(handle).by_card[device_at(device).card].is_bound.exchange(false),
            CUDA_ERROR_INVALID_VALUE, "this range was not bound");
    bound_memory.erase(object.inode);
  });
}
