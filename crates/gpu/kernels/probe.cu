// Proves links at start-up. Each block makes one copy, with every kind of access that other kernels make.

#include "layout.h"

namespace unisono {

// Each goes to `address`, from the address in `value`.
struct Copies {
  Probe of_block[2 * kMostNear];
};

UNISONO_KERNEL(unisono_probe_links, Copies, UNISONO_BLOCK) {
  const u32 thread = arch::thread_index(), kind = thread / 8;
  const Probe copy = args.of_block[arch::block_index()];
  const u64 to = copy.address + 16 * thread, from = copy.value + 16 * thread;
  if (kind == 0) arch::store<Vector>(to, arch::load<Vector>(from));
  if (kind == 1) arch::store_packet(to, arch::load_packet(from));
  UNISONO_NO_UNROLL
  for (u32 i = 0; kind == 2 && i < 16; i++) arch::store<u8>(to + i, arch::load<u8>(from + i));
  UNISONO_NO_UNROLL
  for (u32 i = 0; kind == 3 && i < 16; i += 8) arch::store_release(to + i, arch::load_acquire(from + i));
}

}  // namespace unisono
