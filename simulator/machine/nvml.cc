// A stand-in for NVML, which sees every card whatever CUDA_VISIBLE_DEVICES says.
//
// SIMULATED_CLIQUE sets how many consecutive cards of an nvl72 form a clique.
#include <nvml.h>
#include <strings.h>

#include <atomic>
#include <cstdint>

#include "../machine.h"

using namespace unisono::simulator;

namespace {

std::atomic<bool> is_started;

int card_of(nvmlDevice_t device) { return int(reinterpret_cast<intptr_t>(device)) - 1; }

}  // namespace

nvmlReturn_t nvmlInit() {
  is_started = true;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId(const char* bus, nvmlDevice_t* device) {
  if (!is_started) return NVML_ERROR_UNINITIALIZED;
  for (intptr_t card = 0; card < card_count(); card++) {
    char own[NVML_DEVICE_PCI_BUS_ID_BUFFER_SIZE];
    write_bus(own, sizeof own, card);
    *device = reinterpret_cast<nvmlDevice_t>(card + 1);
    if (strcasecmp(own, bus) == 0) return NVML_SUCCESS;
  }
  return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetP2PStatus(nvmlDevice_t from, nvmlDevice_t to, nvmlGpuP2PCapsIndex_t capability,
                                    nvmlGpuP2PStatus_t* status) {
  const bool is_access = capability == NVML_P2P_CAPS_INDEX_READ || capability == NVML_P2P_CAPS_INDEX_WRITE;
  if (!is_access && capability != NVML_P2P_CAPS_INDEX_NVLINK) return NVML_ERROR_INVALID_ARGUMENT;
  const bool has = (is_access ? has_peer_access : has_nvlink)(card_of(from), card_of(to));
  *status = has ? NVML_P2P_STATUS_OK : NVML_P2P_STATUS_NOT_SUPPORTED;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t device, nvmlGpuFabricInfoV_t* output) {
  auto* info = reinterpret_cast<nvmlGpuFabricInfo_v2_t*>(output);
  if (info->version != nvmlGpuFabricInfo_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
  // A lone machine with a switch has joined a fabric too, whose cluster has no name.
  memset(info->clusterUuid, machine_is("nvl72") ? 7 : 0, sizeof info->clusterUuid);
  info->status = NVML_SUCCESS;
  info->cliqueId = card_of(device) / setting("SIMULATED_CLIQUE", 72);
  info->state = NVML_GPU_FABRIC_STATE_COMPLETED;
  return NVML_SUCCESS;
}
