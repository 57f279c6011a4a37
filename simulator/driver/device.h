// The simulated cards. Each has one context, its primary one.
#pragma once

#include <vector>

#include "../machine.h"
#include "entry.h"

namespace unisono::simulator {

constexpr int kMostCards = 32;
constexpr uint32_t kMultiprocessors = 8;
constexpr uint32_t kMostThreads = 512;

// What the cards pass for. The simulated HIP runtime changes it before the driver starts.
struct Model {
  const char* visibility_variable;
  uint32_t architecture;
};
inline Model model = {"CUDA_VISIBLE_DEVICES", 90};

struct Device {
  int ordinal;  // Its number in this process, or -1 if it is hidden.
  int card;     // Its number in every process.
  int retained = 0;
  uint32_t enabled_peers = 0;  // The devices whose plain allocations it may use, by `bit`.
  std::atomic<size_t> used_bytes = 0;
  std::atomic<CUresult> failure = CUDA_SUCCESS;

  uint32_t bit() const { return 1u << card; }

  bool can_reach(const Device& other) const { return has_peer_access(card, other.card); }

  // Ends its work, and makes every later call in its context fail. Needs no lock.
  __attribute__((format(printf, 3, 4))) void fail(CUresult status, const char* format, ...);
  void require_healthy() const { require(failure == CUDA_SUCCESS, failure); }
};

const std::vector<Device*>& visible_devices();
Device& device_at(int ordinal);
// It may be hidden, and still own memory that this process has imported.
Device& device_of_card(int card);
uint32_t wave_size();

// Each card's, which SIMULATED_MEBIBYTES sets.
size_t memory_bytes();

// Whether writes to memory that was imported from another card are lost, as SIMULATED_LOSSY_LINKS=1 asks.
bool has_lossy_links();

// Whether one card loads junk from the other, as SIMULATED_LOST_READS=1 asks of cards 0 and 1.
bool loses_reads(const Device& from, const Device& to);

// SIMULATED_VIRTUAL_MEMORY=0 takes it away.
bool has_virtual_memory();

// Refuses the call if there is none, or if it has failed.
Device& current_device();
Device* current_device_if_any();

}  // namespace unisono::simulator
