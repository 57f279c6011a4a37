// NVSHMEM's interface, with its names and values, served by unisono. It needs C++17; link with -lshmem.
#pragma once

#if !defined(__CUDACC_RTC__) && !defined(__HIPCC_RTC__) && !defined(UNISONO_SIMULATOR)
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#if defined(__HIP__) || defined(__HIP_PLATFORM_AMD__)
#include <hip/hip_runtime.h>
#define UNISONO_RUNTIME(name) hip##name
#define UNISONO_MULTIPROCESSORS hipDeviceAttributeMultiprocessorCount
#else
#include <cuda_runtime.h>
#define UNISONO_RUNTIME(name) cuda##name
#define UNISONO_MULTIPROCESSORS cudaDevAttrMultiProcessorCount
#endif
#if defined(__CUDACC__)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif
#endif

#include "unisono/shmem/families.h"

#define NVSHMEM_MAJOR_VERSION 1
#define NVSHMEM_MINOR_VERSION 3
#define NVSHMEM_VENDOR_MAJOR_VERSION 3
#define NVSHMEM_VENDOR_MINOR_VERSION 4
#define NVSHMEM_VENDOR_PATCH_VERSION 5
#define NVSHMEM_VENDOR_STRING "unisono"
#define NVSHMEM_MAX_NAME_LEN 256

enum { NVSHMEM_CMP_EQ, NVSHMEM_CMP_NE, NVSHMEM_CMP_GT, NVSHMEM_CMP_LE, NVSHMEM_CMP_LT, NVSHMEM_CMP_GE };
enum { NVSHMEM_SIGNAL_SET = 9, NVSHMEM_SIGNAL_ADD = 10 };
enum { NVSHMEM_THREAD_SINGLE, NVSHMEM_THREAD_FUNNELED, NVSHMEM_THREAD_SERIALIZED, NVSHMEM_THREAD_MULTIPLE };
enum { NVSHMEM_TEAM_INVALID = -1, NVSHMEM_TEAM_WORLD, NVSHMEM_TEAM_SHARED, NVSHMEMX_TEAM_NODE };

using nvshmem_team_t = int;

struct nvshmem_team_config_t {
  int version;
  int num_contexts;
};
#define NVSHMEM_TEAM_CONFIG_INITIALIZER {1, 0}
#define NVSHMEM_TEAM_CONFIG_MASK_NUM_CONTEXTS 1

namespace unisono::shmem::detail {

struct Nvshmem {
  static UNISONO_ANYWHERE Team team(nvshmem_team_t team) { return team; }

  static UNISONO_ANYWHERE Compare compare(int cmp) {
    return cmp == NVSHMEM_CMP_LE   ? Compare::kAtMost
           : cmp == NVSHMEM_CMP_GE ? Compare::kAtLeast
                                   : Compare(cmp);
  }

  // The host refuses what is neither.
  static UNISONO_ANYWHERE Atomic signal(int op) {
    return op == NVSHMEM_SIGNAL_ADD ? Atomic::kAdd : op == NVSHMEM_SIGNAL_SET ? Atomic::kSet : Atomic::kFetch;
  }

  static UNISONO_ANYWHERE int contexts(const nvshmem_team_config_t* config, long mask) {
    return config && (mask & NVSHMEM_TEAM_CONFIG_MASK_NUM_CONTEXTS) ? config->num_contexts : 0;
  }
};

}  // namespace unisono::shmem::detail

// clang-format off
#if defined(__CUDA_FP16_TYPES_EXIST__) && defined(__CUDA_BF16_TYPES_EXIST__)
template <> struct unisono::shmem::Element<__half> { static constexpr Type kType = Type::kF16; };
template <> struct unisono::shmem::Element<__nv_bfloat16> { static constexpr Type kType = Type::kBF16; };
#define UNISONO_NVSHMEM_TYPES(X, D) UNISONO_TYPES_NUMBER(X, D) X(half, __half, D) X(bfloat16, __nv_bfloat16, D)
#else
#define UNISONO_NVSHMEM_TYPES(X, D) UNISONO_TYPES_NUMBER(X, D)
#endif

// The calls that a thread, a warp, a block and a stream all have.
#define UNISONO_NVSHMEM_SHARED_CALLS(D) \
  UNISONO_FAMILY_BYTES(D) UNISONO_FAMILY_BYTE_COLLECTIVES(D) UNISONO_TYPES_SIZED(UNISONO_FAMILY_SIZED, D) \
  UNISONO_NVSHMEM_TYPES(UNISONO_FAMILY_TRANSFERS, D) UNISONO_NVSHMEM_TYPES(UNISONO_FAMILY_STRIDES, D) \
  UNISONO_NVSHMEM_TYPES(UNISONO_FAMILY_COLLECTIVES, D) UNISONO_TYPES_MASK(UNISONO_FAMILY_BITWISE_REDUCTIONS, D) \
  D(int, barrier, (nvshmem_team_t team), !calls.on(team).barrier()) \
  D(int, team_sync, (nvshmem_team_t team), !calls.on(team).sync())

#define UNISONO_NVSHMEM(result, name, parameters, ...) \
  UNISONO_DEFINE(::unisono::shmem::detail::Nvshmem, UNISONO_ANYWHERE, result, nvshmem_##name, parameters, \
                 UNISONO_HERE(NVSHMEM_TEAM_WORLD), __VA_ARGS__)

UNISONO_NVSHMEM_SHARED_CALLS(UNISONO_NVSHMEM)
UNISONO_NVSHMEM_TYPES(UNISONO_FAMILY_P, UNISONO_NVSHMEM)
UNISONO_NVSHMEM_TYPES(UNISONO_FAMILY_G, UNISONO_NVSHMEM)
UNISONO_FAMILY_ATOMICS(UNISONO_NVSHMEM)
UNISONO_TYPES_WATCHED(UNISONO_FAMILY_WATCH, UNISONO_NVSHMEM)

UNISONO_NVSHMEM(int, my_pe, (), calls.pe())
UNISONO_NVSHMEM(int, n_pes, (), calls.pes())
UNISONO_NVSHMEM(int, team_my_pe, (nvshmem_team_t team), calls.on(team).pe())
UNISONO_NVSHMEM(int, team_n_pes, (nvshmem_team_t team), calls.on(team).pes())
UNISONO_NVSHMEM(int, team_translate_pe, (nvshmem_team_t from, int pe, nvshmem_team_t to), calls.on(from).translate(pe, to))
UNISONO_NVSHMEM(void*, ptr, (const void* symmetric, int pe), calls.pointer(const_cast<void*>(symmetric), pe))
UNISONO_NVSHMEM(void, fence, (), calls.fence())
UNISONO_NVSHMEM(void, quiet, (), calls.quiet())
UNISONO_NVSHMEM(void, barrier_all, (), void(calls.barrier()))
UNISONO_NVSHMEM(void, sync_all, (), void(calls.sync()))
UNISONO_NVSHMEM(int, sync, (nvshmem_team_t team), !calls.on(team).sync())
UNISONO_NVSHMEM(uint64_t, signal_fetch, (const uint64_t* sig_addr), calls.load(sig_addr))
UNISONO_NVSHMEM(uint64_t, signal_wait_until, (uint64_t* sig_addr, int cmp, uint64_t cmp_value),
                ::unisono::shmem::detail::await_signal(calls, sig_addr, vendor.compare(cmp), cmp_value))
// clang-format on

UNISONO_ANYWHERE void nvshmem_info_get_version(int* major, int* minor) {
  *major = NVSHMEM_MAJOR_VERSION;
  *minor = NVSHMEM_MINOR_VERSION;
}

UNISONO_ANYWHERE void nvshmem_info_get_name(char* name) {
  for (size_t at = 0; at < sizeof NVSHMEM_VENDOR_STRING; at++) name[at] = NVSHMEM_VENDOR_STRING[at];
}

#if defined(UNISONO_HAS_HOST_CODE)
inline void nvshmem_init() {
  const unisono::shmem::Start start;
  unisono_shmem_start(&start);
}

inline void nvshmem_query_thread(int* provided) { *provided = NVSHMEM_THREAD_MULTIPLE; }

inline int nvshmem_init_thread(int, int* provided) {
  nvshmem_init();
  nvshmem_query_thread(provided);
  return 0;
}

inline void nvshmem_finalize() { unisono_shmem_finish(); }
inline void nvshmem_global_exit(int status) { unisono_shmem_exit(status); }

inline void* nvshmem_malloc(size_t size) { return unisono_shmem_allocate(size, 1, false); }
inline void* nvshmem_align(size_t alignment, size_t size) {
  return unisono_shmem_allocate(size, alignment, false);
}
inline void nvshmem_free(void* block) { unisono_shmem_free(block); }

inline void* nvshmem_calloc(size_t count, size_t size) { return unisono::shmem::allocate_zeros(count, size); }

inline int nvshmem_team_split_strided(nvshmem_team_t parent, int start, int stride, int size,
                                      const nvshmem_team_config_t* config, long mask, nvshmem_team_t* team) {
  const unisono::shmem::Members members = {start, stride, size, 0};
  return unisono_shmem_split(parent, &members, unisono::shmem::detail::Nvshmem::contexts(config, mask), team);
}

inline int nvshmem_team_split_2d(nvshmem_team_t parent, int xrange, const nvshmem_team_config_t* x_config,
                                 long x_mask, nvshmem_team_t* x_team, const nvshmem_team_config_t* y_config,
                                 long y_mask, nvshmem_team_t* y_team) {
  using unisono::shmem::detail::Nvshmem;
  const int contexts[2] = {Nvshmem::contexts(x_config, x_mask), Nvshmem::contexts(y_config, y_mask)};
  int teams[2];
  const int status = unisono_shmem_split_grid(parent, xrange, contexts, teams);
  *x_team = teams[0];
  *y_team = teams[1];
  return status;
}

inline void nvshmem_team_get_config(nvshmem_team_t team, nvshmem_team_config_t* config) {
  config->num_contexts = unisono::shmem::Host(team).team_contexts();
}

inline void nvshmem_team_destroy(nvshmem_team_t team) { unisono_shmem_destroy(team); }
#endif

// Programs count on this header to bring the extensions too.
#include "nvshmemx.h"
