// Starts the driver, describes its cards and keeps each thread's stack of contexts.
//
// SIMULATED_GPUS sets the number of cards, SIMULATED_WAVE the lanes in a wave, and SIMULATED_MPS=1 says that
// the Multi-Process Service is in use. SIMULATED_ARCHITECTURE is their compute capability.
// CUDA_VISIBLE_DEVICES is honoured.
#include "device.h"

#include <pthread.h>
#include <sys/resource.h>

#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <mutex>

#include "capture.h"
#include "work.h"

namespace unisono::simulator {
namespace {

auto& devices = immortal<std::vector<Device*>>();
Device* all_cards[kMostCards];

// Plain data, so that it still works while the thread's other variables are being destroyed.
thread_local struct {
  Device* entries[64];
  size_t depth;

  bool empty() const { return depth == 0; }
  Device* back() const { return entries[depth - 1]; }
  void pop_back() { depth--; }
  void push_back(Device* device) {
    require(depth < std::size(entries), CUDA_ERROR_OUT_OF_MEMORY, "contexts are pushed and never popped");
    entries[depth++] = device;
  }
} context_stack;

// As in CUDA, the list ends at its first entry that names no card.
std::vector<int> visible_cards() {
  int count = std::min(card_count(), kMostCards);
  std::vector<int> cards;
  const char* list = getenv(model.visibility_variable);
  for (int card = 0; !list && card < count; card++) cards.push_back(card);
  for (char* end; list; list = *end == ',' ? end + 1 : nullptr) {
    long card = strtol(list, &end, 10);
    if (end == list || card < 0 || card >= count) break;
    if (std::ranges::count(cards, card)) return {};
    cards.push_back(card);
  }
  return cards;
}

void start_driver() {
  for (int card = 0; card < kMostCards; card++) all_cards[card] = new Device{-1, card};
  for (int card : visible_cards()) {
    all_cards[card]->ordinal = devices.size();
    devices.push_back(all_cards[card]);
  }
  model.architecture = setting("SIMULATED_ARCHITECTURE", model.architecture);
  // Every allocation holds a descriptor.
  rlimit files;
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  pthread_atfork(nullptr, nullptr, [] { is_initialised = false; });
  is_initialised = !devices.empty();
}

CUcontext context_of(Device* device) { return reinterpret_cast<CUcontext>(device); }

Device& device_of(CUcontext context) {
  auto found = std::ranges::find(devices, context, context_of);
  require(found != devices.end() && (*found)->retained, CUDA_ERROR_INVALID_CONTEXT,
          "no such context is alive");
  return **found;
}

int attribute_of(CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      return kMostThreads;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
      return 1;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING:
      return CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      return wave_size();
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return kMultiprocessors;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
      return 4 << 20;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return model.architecture / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return model.architecture % 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return model.architecture == 75 ? 64 << 10 : 228 << 10;
    case CU_DEVICE_ATTRIBUTE_MPS_ENABLED:
      return setting("SIMULATED_MPS", 0);
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
      return 1;
    case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES:
      return machine_is("nvl72");
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED:
      return machine_is("nvl72") || machine_is("nvswitch");
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
      return has_virtual_memory();
    case CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED:
      return switch_kind() != 0;
    default:
      throw Refusal{CUDA_ERROR_INVALID_VALUE, "this attribute is not simulated"};
  }
}

}  // namespace

void Device::fail(CUresult status, const char* format, ...) {
  static Mutex first_to_fail;
  std::lock_guard lock(first_to_fail);
  if (failure != CUDA_SUCCESS) return;
  char reason[512];
  va_list values;
  va_start(values, format);
  vsnprintf(reason, sizeof reason, format, values);
  va_end(values);
  fprintf(stderr, "simulated GPU %d: %s\n", ordinal, reason);
  failure = status;
}

const std::vector<Device*>& visible_devices() { return devices; }
Device& device_of_card(int card) { return *all_cards[card]; }
bool has_virtual_memory() { return setting("SIMULATED_VIRTUAL_MEMORY", 1); }
bool loses_reads(const Device& from, const Device& to) {
  return from.card + to.card == 1 && setting("SIMULATED_LOST_READS", 0);
}
bool has_lossy_links() { return setting("SIMULATED_LOSSY_LINKS", 0); }

size_t memory_bytes() { return size_t(setting("SIMULATED_MEBIBYTES", 8 << 10)) << 20; }

uint32_t wave_size() { return setting("SIMULATED_WAVE", 32); }

Device& device_at(int ordinal) {
  require(size_t(ordinal) < devices.size(), CUDA_ERROR_INVALID_DEVICE, "there is no such device");
  return *devices[ordinal];
}

Device* current_device_if_any() { return context_stack.empty() ? nullptr : context_stack.back(); }

Device& current_device() {
  Device* device = current_device_if_any();
  require(device && device->retained, CUDA_ERROR_INVALID_CONTEXT, "no context is current");
  device->require_healthy();
  return *device;
}

}  // namespace unisono::simulator

using namespace unisono::simulator;

CUresult cuInit(unsigned flags) {
  [[maybe_unused]] static bool started = (start_driver(), true);
  if (flags) return CUDA_ERROR_INVALID_VALUE;
  if (devices.empty()) return CUDA_ERROR_NO_DEVICE;
  return is_initialised ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return entry([&] { *count = devices.size(); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return entry([&] { *device = device_at(ordinal).ordinal; });
}

CUresult cuDeviceGetName(char* name, int bytes, CUdevice device) {
  return entry([&] {
    device_at(device);
    snprintf(name, bytes, "Simulated GPU");
  });
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return entry([&] {
    memcpy(uuid->bytes, "simulated card ", sizeof uuid->bytes);
    uuid->bytes[15] = device_at(device).card;
  });
}

CUresult cuDeviceGetPCIBusId(char* bus, int bytes, CUdevice device) {
  return entry([&] { write_bus(bus, bytes, device_at(device).card); });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  return entry([&] {
    device_at(device);
    *bytes = memory_bytes();
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return entry([&] {
    device_at(device);
    *value = attribute_of(attribute);
  });
}

CUresult cuDeviceCanAccessPeer(int* possible, CUdevice device, CUdevice peer) {
  return entry([&] { *possible = device_at(device).can_reach(device_at(peer)) && device != peer; });
}

CUresult cuDeviceGetP2PAttribute(int* value, CUdevice_P2PAttribute attribute, CUdevice device,
                                 CUdevice peer) {
  return entry([&] {
    require(device != peer, CUDA_ERROR_INVALID_DEVICE);
    require(attribute == CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED ||
                attribute == CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED,
            CUDA_ERROR_INVALID_VALUE, "this attribute is not simulated");
    const auto has = attribute == CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED ? has_peer_access : has_nvlink;
    *value = has(device_at(device).card, device_at(peer).card);
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return entry([&] {
    device_at(device).retained++;
    *context = context_of(devices[device]);
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return entry([&] { device_of(context_of(&device_at(device))).retained--; });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = context_of(current_device_if_any());
  return is_initialised ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return entry([&] {
    Device* device = context ? &device_of(context) : nullptr;
    if (!context_stack.empty()) context_stack.pop_back();
    if (device) context_stack.push_back(device);
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return entry([&] { context_stack.push_back(&device_of(context)); });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return entry([&] {
    require(!context_stack.empty(), CUDA_ERROR_INVALID_CONTEXT, "no context is current");
    if (context) *context = context_of(context_stack.back());
    context_stack.pop_back();
  });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return entry([&] { *device = device_of(context_of(current_device_if_any())).ordinal; });
}

CUresult cuCtxEnablePeerAccess(CUcontext peer_context, unsigned flags) {
  return entry([&] {
    Device &device = current_device(), &peer = device_of(peer_context);
    require_safe_during_captures();
    require(flags == 0 && &device != &peer, CUDA_ERROR_INVALID_VALUE,
            "bad flags, or the peer is this device");
    require(device.can_reach(peer), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED, "the cards are not linked");
    require(!(device.enabled_peers & peer.bit()), CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
    device.enabled_peers |= peer.bit();
  });
}

CUresult cuCtxSynchronize() {
  return entry([&] {
    Device& device = current_device();
    require_no_capture_on(device);
    drain(device);
  });
}
