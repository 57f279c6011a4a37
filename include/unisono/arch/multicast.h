// Sums and stores through a multicast address, which stands for the same bytes on several GPUs.
//
// NVSwitch offers them from sm_90 on. Such an address takes no other access, and it is an alias of the bytes'
// own addresses: `fence_aliases` must lie between accesses through the one and the other.
#pragma once

#include "unisono/arch.h"

namespace unisono::arch {

// The types that the switch adds. It adds 16-bit floats in 32 bits, and rounds once.
enum class Addend { kF32, kF16, kBF16, kF64, kInteger32, kInteger64 };

}  // namespace unisono::arch

#if defined(UNISONO_SIMULATOR)

#pragma GCC visibility push(default)
namespace unisono::simulator {

constexpr u32 kMostCopies = 32;

// Lists where each GPU's vector at a multicast address lies on the host, and gives their number.
u32 resolve_multicast(u64 address, Access access, void** copies);

}  // namespace unisono::simulator
#pragma GCC visibility pop

namespace unisono::arch {

inline void fence_aliases() {}

template <Addend kAddend>
UNISONO_ACCESS Vector multicast_sum(u64 address) {
  void* copies[simulator::kMostCopies];
  const u32 count = simulator::resolve_multicast(address, simulator::Access::kLoad, copies);
  // The switch promises no order, so this takes one that is not the canonical one.
  auto sum = [&](auto term) {
    auto total = term(*static_cast<const Vector*>(copies[count - 1]));
    for (u32 i = count - 1; i-- > 0;) total += term(*static_cast<const Vector*>(copies[i]));
    return total;
  };
  Vector sums;
  for (u32 i = 0; i < 4; i++) {
    auto wide = [&](Vector v) { return v.word[i & 2] | u64(v.word[i | 1]) << 32; };
    if constexpr (kAddend == Addend::kF32) {
      sums.word[i] = bits_of(sum([&](Vector v) { return float_from_bits(v.word[i]); }));
    } else if constexpr (kAddend == Addend::kF16) {
      sums.word[i] = narrow_f16({sum([&](Vector v) { return widen_f16(v.word[i]).low; }),
                                 sum([&](Vector v) { return widen_f16(v.word[i]).high; })});
    } else if constexpr (kAddend == Addend::kBF16) {
      sums.word[i] = narrow_bf16({sum([&](Vector v) { return float_from_bits(v.word[i] << 16); }),
                                  sum([&](Vector v) { return float_from_bits(v.word[i] & 0xffff0000); })});
    } else if constexpr (kAddend == Addend::kF64) {
      sums.word[i] = bits_of(sum([&](Vector v) { return double_from_bits(wide(v)); })) >> i % 2 * 32;
    } else if constexpr (kAddend == Addend::kInteger32) {
      sums.word[i] = sum([&](Vector v) { return v.word[i]; });
    } else {
      sums.word[i] = sum(wide) >> i % 2 * 32;
    }
  }
  return sums;
}

UNISONO_ACCESS void multicast_store(u64 address, Vector data) {
  void* copies[simulator::kMostCopies];
  const u32 count = simulator::resolve_multicast(address, simulator::Access::kStore, copies);
  for (u32 i = 0; i < count; i++) *static_cast<Vector*>(copies[i]) = data;
}

}  // namespace unisono::arch

#else

namespace unisono::arch {

UNISONO_DEVICE void fence_aliases() { asm volatile("fence.proxy.alias;" ::: "memory"); }

#define UNISONO_MULTICAST_ADD "multimem.ld_reduce.relaxed.sys.global.add"
#define UNISONO_SUM_FOUR_WORDS(type)                                        \
  asm volatile(UNISONO_MULTICAST_ADD type " {%0, %1, %2, %3}, [%4];"        \
               : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3]) \
               : "l"(address)                                               \
               : "memory")
#define UNISONO_SUM_ONE(type, kind, sum, at) \
  asm volatile(UNISONO_MULTICAST_ADD type " %0, [%1];" : kind(sum) : "l"(at) : "memory")

// Only floats of up to 32 bits have vector forms.
template <Addend kAddend>
UNISONO_DEVICE Vector multicast_sum(u64 address) {
  Vector sums;
  u32* word = sums.word;
  if constexpr (kAddend == Addend::kF32) {
    UNISONO_SUM_FOUR_WORDS(".v4.f32");
  } else if constexpr (kAddend == Addend::kF16) {
    UNISONO_SUM_FOUR_WORDS(".acc::f32.v4.f16x2");
  } else if constexpr (kAddend == Addend::kBF16) {
    UNISONO_SUM_FOUR_WORDS(".acc::f32.v4.bf16x2");
  } else if constexpr (kAddend == Addend::kInteger32) {
    UNISONO_UNROLL
    for (u32 i = 0; i < 4; i++) UNISONO_SUM_ONE(".u32", "=r", word[i], address + 4 * i);
  } else {
    UNISONO_UNROLL
    for (u32 i = 0; i < 4; i += 2) {
      u64 sum;
      if constexpr (kAddend == Addend::kF64) {
        UNISONO_SUM_ONE(".f64", "=l", sum, address + 4 * i);
      } else {
        UNISONO_SUM_ONE(".u64", "=l", sum, address + 4 * i);
      }
      word[i] = u32(sum);
      word[i + 1] = u32(sum >> 32);
    }
  }
  return sums;
}

#undef UNISONO_SUM_ONE
#undef UNISONO_SUM_FOUR_WORDS
#undef UNISONO_MULTICAST_ADD

// The type only sets the width: the bits are stored as they are.
UNISONO_DEVICE void multicast_store(u64 address, Vector data) {
  asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address),
               "r"(data.word[0]), "r"(data.word[1]), "r"(data.word[2]), "r"(data.word[3])
               : "memory");
}

}  // namespace unisono::arch

#endif
