// Device code under the vendors' names. Each function counts what went wrong in `errors`.
//
// One block calls it, in any shape of up to 128 threads. The arrays are symmetric and start as zeros.
#pragma once

#include <nvshmem.h>

#include <rocshmem/rocshmem.hpp>

struct Arrays {
  int *from, *to, *errors;
  uint64_t* flags;
};

#if defined(UNISONO_HAS_DEVICE_CODE)
namespace flat = unisono::shmem;

UNISONO_DEVICE void expect(const Arrays& arrays, bool holds) {
  if (!holds) nvshmem_int_atomic_inc(arrays.errors, nvshmem_my_pe());
}

UNISONO_DEVICE int own_int(const int* word) { return nvshmem_int_g(word, nvshmem_my_pe()); }

UNISONO_DEVICE void use_nvshmem(const Arrays& arrays) {
  const int me = nvshmem_my_pe(), pes = nvshmem_n_pes(), next = (me + 1) % pes,
            previous = (me + pes - 1) % pes;
  const int thread = flat::thread_in_block(), threads = flat::block_threads();
  const int first = thread / unisono::arch::kWave * unisono::arch::kWave;
  const int lanes = threads - first < int(unisono::arch::kWave) ? threads - first : unisono::arch::kWave;
  const int value = 1000 * me + thread;
  nvshmem_int_put(arrays.from + thread, &value, 1, me);
  nvshmemx_int_put_signal_warp(arrays.to + first, arrays.from + first, lanes, arrays.flags, lanes,
                               NVSHMEM_SIGNAL_ADD, next);
  expect(arrays, nvshmem_signal_wait_until(arrays.flags, NVSHMEM_CMP_GE, threads) == uint64_t(threads));
  expect(arrays, own_int(arrays.to + thread) == 1000 * previous + thread);
  expect(arrays, nvshmem_uint64_test(arrays.flags, NVSHMEM_CMP_LE, 500) &&
                     !nvshmem_uint64_test(arrays.flags, NVSHMEM_CMP_GE, 500));
  expect(arrays,
         nvshmem_int_wait_until_any(arrays.to, threads, nullptr, NVSHMEM_CMP_EQ, 1000 * previous + 2) == 2);
  nvshmemx_barrier_all_block();
  expect(arrays, nvshmemx_int_sum_reduce_block(NVSHMEM_TEAM_WORLD, arrays.to, arrays.from, threads) == 0);
  expect(arrays, own_int(arrays.to + thread) == 500 * pes * (pes - 1) + pes * thread);
}

UNISONO_DEVICE void use_rocshmem(const Arrays& arrays, rocshmem::rocshmem_team_t reversed) {
  using namespace rocshmem;
  UNISONO_SHARED rocshmem_ctx_t ctx;
  expect(arrays, rocshmem_wg_team_create_ctx(ROCSHMEM_TEAM_INVALID, 0, &ctx) && ctx == ROCSHMEM_CTX_INVALID);
  rocshmem_sync_all_wg();
  expect(arrays, !rocshmem_wg_team_create_ctx(reversed, ROCSHMEM_CTX_WG_PRIVATE, &ctx));
  const int last = rocshmem_n_pes() - 1, thread = flat::thread_in_block();
  expect(arrays, rocshmem_ctx_my_pe(ctx) == last - rocshmem_my_pe());
  rocshmem_ctx_int_get_wg(ctx, arrays.to, arrays.from, flat::block_threads(), 0);
  expect(arrays, own_int(arrays.to + thread) == 1000 * last + thread);
  rocshmem_ctx_int_get_nbi(ctx, arrays.to + thread, arrays.from + thread, 1, last);
  rocshmem_ctx_quiet(ctx);
  expect(arrays, own_int(arrays.to + thread) == thread);
  rocshmem_ctx_int_get_nbi_wg(ctx, arrays.to, arrays.from, flat::block_threads(), 0);
  rocshmem_barrier_all_wg();
  expect(arrays, own_int(arrays.to + thread) == 1000 * last + thread);
  rocshmem_ctx_int_broadcast_wg(ROCSHMEM_CTX_DEFAULT, reversed, arrays.to, arrays.from, flat::block_threads(),
                                last);
  expect(arrays, rocshmem_int_test(arrays.to + thread, ROCSHMEM_CMP_LE, thread));
  rocshmem_ctx_putmem_signal_wg(ctx, arrays.to + 128, arrays.from, 4, arrays.flags + 1, 5,
                                ROCSHMEM_SIGNAL_SET, rocshmem_ctx_my_pe(ctx));
  rocshmem_uint64_wait_until(arrays.flags + 1, ROCSHMEM_CMP_GE, 5);
  rocshmem_wg_ctx_destroy(&ctx);
}
#endif
