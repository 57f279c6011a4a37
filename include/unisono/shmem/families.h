// The families of calls that NVSHMEM and rocSHMEM both have, written once.
//
// Each row is D(result, name, (parameters), expression). A vendor's D adds its prefix, its suffix and any
// further parameter, and gives the expression `calls`, a context, and `vendor`, which translates that
// vendor's constants.
#pragma once

#include "unisono/shmem/bound.h"
#include "unisono/shmem/type_table.h"

namespace unisono::shmem::detail {

// The words that a wait or a test watches. Each has a value of its own if there are `values`.
template <class T>
struct Watched {
  static constexpr size_t kNone = ~size_t(0);

  const T* words;
  size_t count;
  const int* excluded;
  Compare compare;
  T value;
  const T* values;

  UNISONO_ANYWHERE T value_of(size_t index) const { return values ? values[index] : value; }

  // The first word from `index` on that is not left out, or `count`.
  UNISONO_ANYWHERE size_t next(size_t index) const {
    while (index < count && excluded && excluded[index]) index++;
    return index;
  }

  template <class Calls>
  UNISONO_ANYWHERE bool all(const Calls& calls, bool waits) const {
    for (size_t index = next(0); index < count; index = next(index + 1)) {
      const T* word = words + index;
      if (!(waits ? calls.wait_until(word, compare, value_of(index))
                  : calls.test(word, compare, value_of(index)))) {
        return false;
      }
    }
    return true;
  }

  // Lists up to `most` of the words that qualify.
  template <class Calls>
  UNISONO_ANYWHERE size_t some(const Calls& calls, bool waits, size_t* indices, size_t most) const {
    const size_t first = next(0);
    size_t found = 0;
    const auto look = [&] {
      for (size_t index = first; index < count && found < most; index = next(index + 1)) {
        if (holds(calls.load(words + index), compare, value_of(index))) indices[found++] = index;
      }
      return found != 0;
    };
    if (first < count) waits ? calls.wait_for(look, words + first, compare, value_of(first)) : look();
    return found;
  }

  template <class Calls>
  UNISONO_ANYWHERE size_t any(const Calls& calls, bool waits) const {
    size_t index = kNone;
    some(calls, waits, &index, 1);
    return index;
  }
};

template <class Calls>
UNISONO_ANYWHERE uint64_t await_signal(const Calls& calls, const uint64_t* flag, Compare compare,
                                       uint64_t value) {
  uint64_t seen = 0;
  calls.wait_until(flag, compare, value, &seen);
  return seen;
}

}  // namespace unisono::shmem::detail

// clang-format off
#define UNISONO_UNWRAP(...) __VA_ARGS__
#define UNISONO_ATOMIC(op) ::unisono::shmem::Atomic::op

// A put waits for no peer, so its non-blocking form is the blocking one.
#define UNISONO_MOVE(D, T, size, put, get, manner, method) \
  D(void, put##manner, (T* dest, const T* source, size_t nelems, int pe), calls.put_bytes(dest, source, nelems * size, pe)) \
  D(void, get##manner, (T* dest, const T* source, size_t nelems, int pe), calls.method(dest, source, nelems * size, pe)) \
  D(void, put##_signal##manner, \
    (T* dest, const T* source, size_t nelems, uint64_t* sig_addr, uint64_t signal, int sig_op, int pe), \
    calls.put_bytes_signal(dest, source, nelems * size, sig_addr, signal, vendor.signal(sig_op), pe))
#define UNISONO_MOVES(D, T, size, put, get) \
  UNISONO_MOVE(D, T, size, put, get, , get_bytes) UNISONO_MOVE(D, T, size, put, get, _nbi, begin_get_bytes)
#define UNISONO_STRIDE(D, T, size, name, method) \
  D(void, name, (T* dest, const T* source, ptrdiff_t dst, ptrdiff_t sst, size_t nelems, int pe), \
    calls.method(dest, source, dst * ptrdiff_t(size), sst * ptrdiff_t(size), size, nelems, pe))

#define UNISONO_FAMILY_BYTES(D) UNISONO_MOVES(D, void, 1, putmem, getmem)
#define UNISONO_FAMILY_TRANSFERS(N, T, D) UNISONO_MOVES(D, T, sizeof(T), N##_put, N##_get)
#define UNISONO_FAMILY_STRIDES(N, T, D) \
  UNISONO_STRIDE(D, T, sizeof(T), N##_iput, put_strided) UNISONO_STRIDE(D, T, sizeof(T), N##_iget, get_strided)
#define UNISONO_FAMILY_SIZED(bits, bytes, D) \
  UNISONO_MOVES(D, void, bytes, put##bits, get##bits) \
  UNISONO_STRIDE(D, void, bytes, iput##bits, put_strided) UNISONO_STRIDE(D, void, bytes, iget##bits, get_strided)
#define UNISONO_FAMILY_P(N, T, D) D(void, N##_p, (T* dest, T value, int pe), calls.set(dest, value, pe))
#define UNISONO_FAMILY_G(N, T, D) D(T, N##_g, (const T* source, int pe), calls.fetch(source, pe))

#define UNISONO_CHANGE(D, T, silent, fetching, op) \
  D(void, silent, (T* dest, T value, int pe), calls.update(UNISONO_ATOMIC(op), dest, value, pe)) \
  D(T, fetching, (T* dest, T value, int pe), calls.fetch_update(UNISONO_ATOMIC(op), dest, value, pe))
#define UNISONO_FAMILY_WORD(N, T, D) \
  D(T, N##_atomic_fetch, (const T* source, int pe), calls.fetch(source, pe)) \
  D(void, N##_atomic_set, (T* dest, T value, int pe), calls.set(dest, value, pe)) \
  D(T, N##_atomic_swap, (T* dest, T value, int pe), calls.fetch_update(UNISONO_ATOMIC(kSwap), dest, value, pe))
#define UNISONO_FAMILY_COUNTER(N, T, D) \
  UNISONO_CHANGE(D, T, N##_atomic_add, N##_atomic_fetch_add, kAdd) \
  D(void, N##_atomic_inc, (T* dest, int pe), calls.update(UNISONO_ATOMIC(kAdd), dest, 1, pe)) \
  D(T, N##_atomic_fetch_inc, (T* dest, int pe), calls.fetch_update(UNISONO_ATOMIC(kAdd), dest, 1, pe)) \
  D(T, N##_atomic_compare_swap, (T* dest, T cond, T value, int pe), \
    calls.fetch_update(UNISONO_ATOMIC(kCompareSwap), dest, value, pe, cond))
#define UNISONO_FAMILY_BITS(N, T, D) \
  UNISONO_CHANGE(D, T, N##_atomic_and, N##_atomic_fetch_and, kAnd) \
  UNISONO_CHANGE(D, T, N##_atomic_or, N##_atomic_fetch_or, kOr) \
  UNISONO_CHANGE(D, T, N##_atomic_xor, N##_atomic_fetch_xor, kXor)
#define UNISONO_FAMILY_ATOMICS(D) \
  UNISONO_TYPES_WORD(UNISONO_FAMILY_WORD, D) UNISONO_TYPES_COUNTER(UNISONO_FAMILY_COUNTER, D) \
  UNISONO_TYPES_BITS(UNISONO_FAMILY_BITS, D)

#define UNISONO_WATCHING(T, value, values) \
  ::unisono::shmem::detail::Watched<T>{ivars, nelems, status, vendor.compare(cmp), value, values}
#define UNISONO_WATCH_SET(D, T, verb, result, waits, suffix, last, value, values) \
  D(result, verb##_all##suffix, (T* ivars, size_t nelems, const int* status, int cmp, last), \
    result(UNISONO_WATCHING(T, value, values).all(calls, waits))) \
  D(size_t, verb##_any##suffix, (T* ivars, size_t nelems, const int* status, int cmp, last), \
    UNISONO_WATCHING(T, value, values).any(calls, waits)) \
  D(size_t, verb##_some##suffix, (T* ivars, size_t nelems, size_t* indices, const int* status, int cmp, last), \
    UNISONO_WATCHING(T, value, values).some(calls, waits, indices, nelems))
#define UNISONO_WATCH_SETS(D, T, verb, result, waits) \
  UNISONO_WATCH_SET(D, T, verb, result, waits, , T cmp_value, cmp_value, nullptr) \
  UNISONO_WATCH_SET(D, T, verb, result, waits, _vector, const T* cmp_values, 0, cmp_values)
#define UNISONO_FAMILY_WAIT(N, T, D) \
  D(void, N##_wait_until, (T* ivar, int cmp, T cmp_value), void(calls.wait_until(ivar, vendor.compare(cmp), cmp_value)))
#define UNISONO_FAMILY_WATCH(N, T, D) \
  UNISONO_FAMILY_WAIT(N, T, D) \
  D(int, N##_test, (T* ivar, int cmp, T cmp_value), calls.test(ivar, vendor.compare(cmp), cmp_value)) \
  UNISONO_WATCH_SETS(D, T, N##_wait_until, void, true) UNISONO_WATCH_SETS(D, T, N##_test, int, false)

#define UNISONO_ON_TEAM(D, T, name, ...) \
  D(int, name, (int team, T* dest, const T* source, size_t nelems), !calls.on(vendor.team(team)).__VA_ARGS__)
#define UNISONO_EXCHANGES(D, T, As, before, after) \
  D(int, before##broadcast##after, (int team, T* dest, const T* source, size_t nelems, int root), \
    !calls.on(vendor.team(team)).broadcast((As*)dest, (const As*)source, nelems, root)) \
  UNISONO_ON_TEAM(D, T, before##alltoall##after, all_to_all((As*)dest, (const As*)source, nelems)) \
  UNISONO_ON_TEAM(D, T, before##fcollect##after, gather((As*)dest, (const As*)source, nelems))
#define UNISONO_REDUCTION(D, T, name, op) \
  UNISONO_ON_TEAM(D, T, name, reduce(dest, source, nelems, ::unisono::shmem::Reduce::op))
#define UNISONO_FAMILY_BYTE_COLLECTIVES(D) UNISONO_EXCHANGES(D, void, char, , mem)
#define UNISONO_FAMILY_COLLECTIVES(N, T, D) \
  UNISONO_EXCHANGES(D, T, T, N##_, ) \
  UNISONO_REDUCTION(D, T, N##_sum_reduce, kSum) UNISONO_REDUCTION(D, T, N##_prod_reduce, kProduct) \
  UNISONO_REDUCTION(D, T, N##_min_reduce, kMin) UNISONO_REDUCTION(D, T, N##_max_reduce, kMax)
#define UNISONO_FAMILY_BITWISE_REDUCTIONS(N, T, D) \
  UNISONO_REDUCTION(D, T, N##_and_reduce, kAnd) UNISONO_REDUCTION(D, T, N##_or_reduce, kOr) \
  UNISONO_REDUCTION(D, T, N##_xor_reduce, kXor)

// What a vendor's D expands to.
#define UNISONO_DEFINE(Vendor, where, result, name, parameters, context, ...) \
  where result name parameters { \
    [[maybe_unused]] const Vendor vendor = {}; \
    const auto calls = context; \
    return __VA_ARGS__; \
  }
// clang-format on
