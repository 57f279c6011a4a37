// Atomic updates through the compiler's built-ins. AMD GPUs and the simulator share it.
#pragma once

namespace unisono::arch::detail {

// Gives the old value. A comparison that fails has only loaded, so it cannot release.
template <int kOrder, class Pointer, class Word>
__attribute__((always_inline)) UNISONO_DEVICE Word update(shmem::Atomic op, Pointer word, Word value,
                                                          Word expected) {
  constexpr int kLoadOrder = kOrder == __ATOMIC_ACQ_REL ? __ATOMIC_ACQUIRE : kOrder;
  if (op == shmem::Atomic::kSwap) return __atomic_exchange_n(word, value, kOrder);
  if (op == shmem::Atomic::kAdd) return __atomic_fetch_add(word, value, kOrder);
  if (op == shmem::Atomic::kAnd) return __atomic_fetch_and(word, value, kOrder);
  if (op == shmem::Atomic::kOr) return __atomic_fetch_or(word, value, kOrder);
  if (op == shmem::Atomic::kXor) return __atomic_fetch_xor(word, value, kOrder);
  __atomic_compare_exchange_n(word, &expected, value, false, kOrder, kLoadOrder);
  return expected;
}

}  // namespace unisono::arch::detail
