// What a wave of up to 64 lanes does with masks of them. AMD GPUs and the simulator share it.
#pragma once

namespace unisono::arch {

// A bit for each lane of a wave.
using LaneMask = u64;

// Every lane of the wave must reach this.
UNISONO_DEVICE bool wave_any(bool vote) { return LaneMask(ballot(vote)) != 0; }

// The lanes that are here run `work` one after another. All of them run the whole loop, so the compiler
// cannot move the work behind it, where they would run it together.
template <class Work>
UNISONO_DEVICE void take_turns(Work work) {
  UNISONO_NO_UNROLL
  for (LaneMask waiting = running_lanes(); waiting != 0; waiting &= waiting - 1) {
    if (lane_index() == u32(__builtin_ctzll(waiting))) work();
    sync_running_lanes();
  }
}

}  // namespace unisono::arch
