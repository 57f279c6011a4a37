// Keeps the address space, and answers questions about pointers.
#include "memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cstdio>
#include <cstring>

namespace unisono::simulator {
namespace {

// A file's name says which card it is on, to whichever process receives it.
#define CARD_FILE "simulated-card-%d"

auto& physical_by_inode = immortal<std::map<uint64_t, std::weak_ptr<Physical>>>();

std::shared_ptr<Physical> map_physical(Device& device, int descriptor) {
  auto physical = std::make_shared<Physical>();
  physical->descriptor = descriptor;
  struct stat file;
  require(fstat(descriptor, &file) == 0, CUDA_ERROR_OUT_OF_MEMORY, "the host is out of descriptors");
  void* host = mmap(nullptr, file.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  require(host != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY, "the host is out of memory");
  physical->host = static_cast<char*>(host);
  physical->bytes = file.st_size;
  physical->device = &device;
  physical->inode = file.st_ino;
  device.used_bytes += physical->bytes;
  std::erase_if(physical_by_inode, [](const auto& known) { return known.second.expired(); });
  physical_by_inode[file.st_ino] = physical;
  return physical;
}

template <class T>
void put(void* output, T value) {
  memcpy(output, &value, sizeof value);
}

void get_attribute(CUpointer_attribute attribute, void* output, uint64_t address) {
  const Region* region = region_at(address);
  const Device* owner = region ? region->physical->device : nullptr;
  const auto* reservation = region && region->kind == Region::kVirtual ? reservation_at(address) : nullptr;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return put<unsigned>(output, !region ? 0 : owner ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
      return put<unsigned long long>(output, region ? region->buffer_id : 0);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return put<int>(output, !region ? CU_DEVICE_INVALID : owner ? owner->ordinal : 0);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      return put<bool>(output, region && region->kind == Region::kPlain);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return put<CUdeviceptr>(output, reservation ? reservation->first : region ? region->start : 0);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return put<size_t>(output, reservation ? reservation->second : region ? region->bytes : 0);
    case CU_POINTER_ATTRIBUTE_ACCESS_FLAGS:
      return put<unsigned>(output, region && region->is_open_to(current_device())
                                       ? CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE
                                       : CU_POINTER_ATTRIBUTE_ACCESS_FLAG_NONE);
    default:
      throw Refusal{CUDA_ERROR_INVALID_VALUE, "this attribute is not simulated"};
  }
}

}  // namespace

Physical::~Physical() {
  if (host && !is_borrowed) munmap(host, bytes);
  if (descriptor >= 0) close(descriptor);
  if (device) device->used_bytes -= bytes;
}

void fill_with_junk(const Physical& physical, size_t bytes) {
  if (setting("SIMULATED_JUNK", 1)) memset(physical.host, kJunk, bytes);
}

std::shared_ptr<Physical> allocate_physical(Device& device, size_t bytes) {
  require(bytes > 0, CUDA_ERROR_INVALID_VALUE, "the size is 0");
  require(bytes <= memory_bytes() && device.used_bytes + bytes <= memory_bytes(), CUDA_ERROR_OUT_OF_MEMORY);
  char name[32];
  snprintf(name, sizeof name, CARD_FILE, device.card);
  int descriptor = memfd_create(name, MFD_CLOEXEC);
  require(descriptor >= 0 && ftruncate(descriptor, bytes) == 0, CUDA_ERROR_OUT_OF_MEMORY,
          "the host is out of descriptors");
  std::shared_ptr<Physical> physical = map_physical(device, descriptor);
  Unlocked unlocked;
  fill_with_junk(*physical, bytes);
  return physical;
}

std::shared_ptr<Physical> adopt_physical(int descriptor) {
  char target[64] = {};
  int card;
  struct stat file;
  require(readlink(("/proc/self/fd/" + std::to_string(descriptor)).c_str(), target, sizeof target - 1) > 0 &&
              sscanf(target, "/memfd:" CARD_FILE, &card) == 1 && fstat(descriptor, &file) == 0,
          CUDA_ERROR_INVALID_VALUE, "the descriptor is not one of device memory");
  if (auto known = physical_by_inode[file.st_ino].lock()) return known;
  return map_physical(device_of_card(card), fcntl(descriptor, F_DUPFD_CLOEXEC, 0));
}

PhysicalName name_of(const Physical& physical) { return {getpid(), physical.descriptor, physical.inode}; }

std::shared_ptr<Physical> open_physical(const PhysicalName& name) {
  std::string path = "/proc/" + std::to_string(name.process) + "/fd/" + std::to_string(name.descriptor);
  Physical file;
  file.descriptor = open(path.c_str(), O_RDWR | O_CLOEXEC);
  require(file.descriptor >= 0, CUDA_ERROR_INVALID_HANDLE, "the exporter or its memory is gone");
  std::shared_ptr<Physical> physical = adopt_physical(file.descriptor);
  require(physical->inode == name.inode, CUDA_ERROR_INVALID_HANDLE, "the exporter has freed the memory");
  return physical;
}

Region* region_at(uint64_t address) {
  auto next = regions.upper_bound(address);
  return next != regions.begin() && (--next)->second.contains(address, 1) ? &next->second : nullptr;
}

Region& region_starting_at(uint64_t address, Region::Kind kind) {
  Region* region = region_at(address);
  require(region && region->start == address && region->kind == kind, CUDA_ERROR_INVALID_VALUE,
          "no memory of the right kind starts at this address");
  return *region;
}

bool overlaps_region(uint64_t start, uint64_t bytes) {
  auto next = regions.lower_bound(start);
  return region_at(start) || (next != regions.end() && next->first - start < bytes);
}

void remove_region(uint64_t start) {
  regions.erase(start);
  revocations++;
}

uint64_t reserve_addresses(size_t bytes, size_t alignment) {
  size_t page = getpagesize(), padded = bytes + alignment;
  void* mapped = mmap(nullptr, padded, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(mapped != MAP_FAILED && padded > bytes, CUDA_ERROR_OUT_OF_MEMORY);
  uint64_t first = reinterpret_cast<uint64_t>(mapped);
  uint64_t start = (first + alignment - 1) / alignment * alignment,
           end = (start + bytes + page - 1) / page * page;
  if (start > first) munmap(mapped, start - first);
  if (first + padded > end) munmap(reinterpret_cast<void*>(end), first + padded - end);
  reservations[start] = bytes;
  return start;
}

void free_addresses(uint64_t start) {
  munmap(reinterpret_cast<void*>(start), reservations.at(start));
  reservations.erase(start);
}

const std::pair<const uint64_t, uint64_t>* reservation_at(uint64_t address) {
  auto next = reservations.upper_bound(address);
  if (next == reservations.begin()) return nullptr;
  --next;
  return address - next->first < next->second ? &*next : nullptr;
}

}  // namespace unisono::simulator

using namespace unisono::simulator;

char* simulated_bus_address(uint64_t address, size_t bytes, int ordinal) {
  char* place = nullptr;
  entry([&] {
    const Region* region = region_at(address);
    require(region && region->contains(address, bytes) && region->physical->allows_rdma &&
                region->physical->device->ordinal == ordinal,
            CUDA_ERROR_INVALID_VALUE, "this is not that card's memory, allocated for RDMA");
    place = setting("SIMULATED_LOST_DMA", 0) ? new char[bytes]() : region->host + (address - region->start);
  });
  return place;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** outputs,
                                CUdeviceptr address) {
  return entry([&] {
    for (unsigned i = 0; i < count; i++) get_attribute(attributes[i], outputs[i], address);
  });
}

CUresult cuPointerGetAttribute(void* output, CUpointer_attribute attribute, CUdeviceptr address) {
  return entry([&] {
    require(region_at(address), CUDA_ERROR_INVALID_VALUE);
    get_attribute(attribute, output, address);
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* bytes, CUdeviceptr address) {
  return entry([&] {
    current_device();
    const Region* region = region_at(address);
    require(region, CUDA_ERROR_NOT_FOUND);
    if (start) *start = region->start;
    if (bytes) *bytes = region->bytes;
  });
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return entry([&] {
    *free = memory_bytes() - std::min<size_t>(current_device().used_bytes, memory_bytes());
    *total = memory_bytes();
  });
}
