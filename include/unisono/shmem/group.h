// Where a thread stands in its launch, and how the threads of a scope act together.
#pragma once

#include "unisono/shmem/common.h"

namespace unisono::shmem {

// Flat numbers, for blocks and grids of one to three dimensions.
UNISONO_DEVICE u32 thread_in_block() { return arch::flat_thread(); }
UNISONO_DEVICE u32 block_threads() { return arch::block_threads(); }
UNISONO_DEVICE u64 block_in_grid() { return arch::flat_block(); }
UNISONO_DEVICE u64 grid_blocks() { return arch::grid_blocks(); }
UNISONO_DEVICE u64 thread_in_grid() { return block_in_grid() * block_threads() + thread_in_block(); }
UNISONO_DEVICE u64 grid_threads() { return grid_blocks() * block_threads(); }

// A wall clock, which runs at the same rate whatever the GPU's frequency.
UNISONO_DEVICE u64 nanoseconds() { return arch::nanoseconds(); }

template <Scope kScope>
struct Group {
  static UNISONO_DEVICE u32 lane() {
    return kScope == Scope::kThread ? 0
           : kScope == Scope::kWave ? thread_in_block() % arch::kWave
                                    : thread_in_block();
  }

  // A block's last wave may be partly filled.
  static UNISONO_DEVICE u32 lanes() {
    if constexpr (kScope == Scope::kWave) {
      const u32 from_here = block_threads() - thread_in_block() / arch::kWave * arch::kWave;
      return from_here < arch::kWave ? from_here : arch::kWave;
    }
    return kScope == Scope::kThread ? 1 : block_threads();
  }

  static UNISONO_DEVICE bool leads() { return lane() == 0; }

  // Each thread then sees what the others have written.
  static UNISONO_DEVICE void sync() {
    if constexpr (kScope == Scope::kWave) arch::sync_lanes(lanes());
    if constexpr (kScope == Scope::kBlock) arch::sync_block();
  }

  // It syncs too.
  static UNISONO_DEVICE bool all(bool vote) {
    if constexpr (kScope == Scope::kWave) {
      sync();
      return !arch::any_lane(lanes(), !vote);
    }
    return kScope == Scope::kThread ? vote : !arch::block_any(!vote);
  }

  // It syncs too.
  static UNISONO_DEVICE u64 from_leader(u64 value) {
    if constexpr (kScope == Scope::kWave) {
      sync();
      value = arch::first_lane(lanes(), value);
    } else if constexpr (kScope == Scope::kBlock) {
      UNISONO_SHARED u64 shared;
      if (leads()) shared = value;
      sync();
      value = shared;
      sync();
    }
    return value;
  }

  // For work that holds something which other threads of the wave may be waiting for.
  template <class Work>
  static UNISONO_DEVICE void holding(Work work) {
    if constexpr (kScope == Scope::kThread) {
      arch::in_turn(work);
    } else {
      work();
    }
  }
};

}  // namespace unisono::shmem
