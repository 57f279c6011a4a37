// The simulated address space.
//
// A device address is only reserved on the host, so that the CPU faults on it as it would with a real card.
// The bytes lie elsewhere, once for all their mappings, so that the sanitizer sees through aliases.
#pragma once

#include <map>

#include "device.h"

namespace unisono::simulator {

constexpr int kJunk = 0xa5;

struct Physical {
  char* host = nullptr;
  size_t bytes = 0;
  Device* device = nullptr;  // Null for host memory.
  int descriptor = -1;
  uint64_t inode = 0, file_offset = 0;
  bool is_borrowed = false;  // The program mapped it, and will unmap it.
  CUmemAllocationHandleType handle_types = CU_MEM_HANDLE_TYPE_NONE;
  bool allows_rdma = false;
  bool is_coarse = false;         // On HIP: coherent with anything beyond its own card only between kernels.
  unsigned allocation_flags = 0;  // On HIP.

  ~Physical();
};

// With SIMULATED_JUNK=0 the pages stay untouched, which spares a large job gigabytes.
void fill_with_junk(const Physical& physical, size_t bytes);

// Fresh device memory, which holds junk.
std::shared_ptr<Physical> allocate_physical(Device& device, size_t bytes);

// The device memory behind a descriptor, which stays the caller's.
std::shared_ptr<Physical> adopt_physical(int descriptor);

// What a legacy or a fabric handle holds. Another process opens the exporter's descriptor through /proc.
struct PhysicalName {
  pid_t process;
  int descriptor;
  uint64_t inode;
};
PhysicalName name_of(const Physical& physical);
std::shared_ptr<Physical> open_physical(const PhysicalName& name);

std::shared_ptr<Physical> physical_of(CUmemGenericAllocationHandle handle);

// No two regions of a process ever have the same.
inline std::atomic<uint64_t> buffer_ids;

struct Region {
  enum Kind { kPlain, kOpened, kVirtual, kPinned, kRegistered } kind;
  uint64_t start, bytes;
  std::shared_ptr<Physical> physical;
  char* host;
  uint32_t granted = 0;  // The devices that may use it, by `Device::bit`, beside those with peer access.
  int times_opened = 1;
  bool loses_reads = false;  // In a running block's copy.
  uint64_t buffer_id = ++buffer_ids;

  bool contains(uint64_t address, uint64_t length) const {
    return address - start < bytes && length <= bytes - (address - start);
  }
  bool is_open_to(const Device& device) const {
    return (granted & device.bit()) || (kind == kPlain && (device.enabled_peers & physical->device->bit()));
  }
};

inline auto& regions = immortal<std::map<uint64_t, Region>>();

// The lengths of the reserved ranges of device addresses, by their starts.
inline auto& reservations = immortal<std::map<uint64_t, uint64_t>>();

// Changes whenever access is taken away, so that running kernels drop their copies of regions.
inline std::atomic<uint64_t> revocations;

Region* region_at(uint64_t address);
Region& region_starting_at(uint64_t address, Region::Kind kind);
bool overlaps_region(uint64_t start, uint64_t bytes);
void remove_region(uint64_t start);

uint64_t reserve_addresses(size_t bytes, size_t alignment);
void free_addresses(uint64_t start);
const std::pair<const uint64_t, uint64_t>* reservation_at(uint64_t address);

}  // namespace unisono::simulator

// Where a network card finds a GPU's memory, or null if it may not. The fabric's double asks. With
// SIMULATED_LOST_DMA=1 it is other memory, as behind a misconfigured IOMMU.
extern "C" char* simulated_bus_address(uint64_t address, size_t bytes, int ordinal);
