// How the copy loops read a source that is aligned differently from its destination.
#pragma once

#include "unisono/arch.h"

namespace unisono {

// Written in place, clang would choose between the words' addresses, and so keep them on the stack.
UNISONO_DEVICE u32 either(bool first, u32 one, u32 other) { return first ? one : other; }

// The 16 bytes that begin `skew` bytes into two consecutive vectors.
UNISONO_DEVICE Vector realign(Vector low, Vector high, u32 skew) {
  u32 words[8] = {low.word[0],  low.word[1],  low.word[2],  low.word[3],
                  high.word[0], high.word[1], high.word[2], high.word[3]};
  UNISONO_UNROLL
  for (u32 i = 0; i < 6; i++) words[i] = either(skew & 8, words[i + 2], words[i]);
  UNISONO_UNROLL
  for (u32 i = 0; i < 5; i++) words[i] = either(skew & 4, words[i + 1], words[i]);
  Vector result;
  UNISONO_UNROLL
  for (u32 i = 0; i < 4; i++) result.word[i] = arch::funnel_shift(words[i], words[i + 1], skew % 4 * 8);
  return result;
}

}  // namespace unisono
