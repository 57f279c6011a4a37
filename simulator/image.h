// What the simulated compiler hands to the simulated driver in place of a cubin.
#pragma once

#include <cstdint>

namespace unisono::simulator {

// A shared object follows it.
struct ImageHeader {
  static constexpr uint32_t kMagic = 0x4d495355;

  uint32_t magic;
  uint32_t architecture;
  uint64_t bytes;
};

}  // namespace unisono::simulator
