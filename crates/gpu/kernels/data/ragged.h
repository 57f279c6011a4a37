// Loads and stores a lane's row at any alignment, and of any length up to the row's.
#pragma once

#include "unisono/arch.h"

namespace unisono {

// Loads the aligned words that hold the bytes. A lane begins all its rows before it ends any, so that their
// loads are in flight together.
template <u32 kWords>
UNISONO_DEVICE void begin_ragged_load(u32 (&row)[kWords], u64 address, u32 bytes) {
  const u32 reach = bytes == 0 ? 0 : u32(address % 4) + bytes;
  UNISONO_UNROLL
  for (u32 i = 0; i < kWords; i++) {
    if (4 * i < reach) row[i] = arch::load_word_within((address & ~3ull) + 4 * i, address, bytes);
  }
}

// The one further word is the next lane's first, and so is in the cache by now.
template <u32 kWords>
UNISONO_DEVICE void end_ragged_load(u32 (&row)[kWords], u64 address, u32 bytes) {
  const u32 skew = address % 4;
  if (skew == 0 || bytes == 0) return;
  u32 last = 0;
  if (skew + bytes > 4 * kWords) last = arch::load_word_within(address - skew + 4 * kWords, address, bytes);
  UNISONO_UNROLL
  for (u32 i = 0; i < kWords; i++)
    row[i] = arch::funnel_shift(row[i], i + 1 < kWords ? row[i + 1] : last, 8 * skew);
}

// In the widest pieces that the address and the length allow.
UNISONO_DEVICE_OUTLINED void store_ragged(u64 address, u32 bytes, u32 first, u32 second, u32 third,
                                          u32 fourth) {
  const u32 evenness = u32(address) | bytes;
  const u32 piece = evenness % 8 == 0 ? 8 : evenness % 4 == 0 ? 4 : evenness % 2 == 0 ? 2 : 1;
  u64 low = first | u64(second) << 32, high = third | u64(fourth) << 32;
  UNISONO_NO_UNROLL
  for (const u64 end = address + bytes; address < end; address += piece) {
    if (piece == 8) arch::store<u64>(address, low);
    if (piece == 4) arch::store<u32>(address, u32(low));
    if (piece == 2) arch::store<u16>(address, u16(low));
    if (piece == 1) arch::store<u8>(address, u8(low));
    low = piece == 8 ? high : low >> 8 * piece | high << (64 - 8 * piece);
    high >>= 8 * piece % 64;
  }
}

}  // namespace unisono
