// Printing from a kernel. A line travels whole through a ring in host memory, and the host writes it at once.
#pragma once

#include "unisono/shmem/waiting.h"

namespace unisono::shmem::detail {

struct LineWriter {
  u64 text;
  u32 length = 0;

  UNISONO_DEVICE void add_byte(u8 byte) { arch::store<u8>(text + length++, byte); }

  UNISONO_DEVICE void add_number(Piece piece, u64 bits) {
    if (length + 9 > kLineBytes) return;
    add_byte(u8(piece));
    for (u32 byte = 0; byte < 8; byte++) add_byte(u8(bits >> 8 * byte));
  }

  UNISONO_DEVICE void add(char letter) {
    if (length < kLineBytes) add_byte(u8(letter) > u8(Piece::kAddress) ? letter : '?');
  }
  UNISONO_DEVICE void add(const char* words) {
    while (*words) add(*words++);
  }
  UNISONO_DEVICE void add(char* words) { add(static_cast<const char*>(words)); }

  template <class T>
  UNISONO_DEVICE void add(T* pointer) {
    add_number(Piece::kAddress, address_of(pointer));
  }

  template <class T>
  UNISONO_DEVICE void add(T number) {
    constexpr Type kType = Element<T>::kType;
    if constexpr (is_float(kType)) {
      add_number(Piece::kReal, copy_bits<u64>(double(number)));
    } else {
      add_number(is_signed(kType) ? Piece::kSigned : Piece::kUnsigned, u64(number));
    }
  }
};

template <class... Pieces>
UNISONO_DEVICE void print(const Pe& pe, Pieces... pieces) {
  arch::in_turn([&] {
    const u64 ticket = arch::fetch_add(pe.heap + kHeader_lines_taken, 1);
    const u64 line = pe.status + kStatus_lines + ticket % kPrintSlots * sizeof(Line);
    if (!await_count(pe, line + kLine_state, slot_state(Phase::kFree, ticket, kPrintSlots), kAnyPe)) return;
    LineWriter writer = {line + kLine_text};
    (writer.add(pieces), ...);
    arch::store_relaxed(line + kLine_length, writer.length);
    arch::store_release(line + kLine_state, slot_state(Phase::kPosted, ticket, kPrintSlots));
  });
}

}  // namespace unisono::shmem::detail
