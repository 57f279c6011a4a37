// The machine that the simulated cards sit in, which the driver and NVML agree on. SIMULATED_MACHINE names
// it:
//
//   pairs     NVLink joins cards 0 and 1, 2 and 3, and so on, and there is no other peer access.
//   nvswitch  NVLink joins all cards.
//   pcie      All cards have peer access, and none has NVLink.
//   nvl72     NVLink joins all cards, in a fabric that other machines are part of. The CPUs are Grace.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace unisono::simulator {

inline int setting(const char* variable, int otherwise) {
  const char* value = getenv(variable);
  return value && *value ? atoi(value) : otherwise;
}

inline bool machine_is(const char* name) {
  const char* value = getenv("SIMULATED_MACHINE");
  return value && strcmp(value, name) == 0;
}

inline int card_count() { return setting("SIMULATED_GPUS", 4); }

// Whether a switch links all cards and multicasts between them, as SIMULATED_SWITCH=1 asks. With 2, its
// stores miss the last card.
inline int switch_kind() { return setting("SIMULATED_SWITCH", 0); }

inline bool has_nvlink(int card, int other) {
  if (machine_is("pcie")) return false;
  return card / 2 == other / 2 || switch_kind() || machine_is("nvswitch") || machine_is("nvl72");
}

inline bool has_peer_access(int card, int other) { return has_nvlink(card, other) || machine_is("pcie"); }

// No real card has this domain.
inline void write_bus(char* bus, size_t bytes, int card) {
  snprintf(bus, bytes, "F0F0:%02X:00.0", 0xa0 + card);
}

}  // namespace unisono::simulator
