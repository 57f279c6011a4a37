// What AMD GPUs and the simulator share: above all, what a wave of up to 64 lanes does with masks of them.
#pragma once

namespace unisono::arch {

// A bit for each lane of a wave.
using LaneMask = u64;

// Every lane of the wave must reach this.
UNISONO_DEVICE bool wave_any(bool vote) { return LaneMask(ballot(vote)) != 0; }

UNISONO_DEVICE void assume_shared(const void*) {}

UNISONO_DEVICE u32 high_product(u32 a, u32 b) { return u64(a) * b >> 32; }
UNISONO_DEVICE u64 high_product(u64 a, u64 b) { return static_cast<unsigned __int128>(a) * b >> 64; }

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
