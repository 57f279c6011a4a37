// NVSHMEM's extensions: calls by a warp, by a block and on a stream, and start-up from an id or from MPI.
#pragma once

#include "nvshmem.h"

// clang-format off
#define UNISONO_NVSHMEMX(where, result, name, parameters, context, ...) \
  UNISONO_DEFINE(::unisono::shmem::detail::Nvshmem, where, result, nvshmemx_##name, parameters, context, __VA_ARGS__)
#define UNISONO_NVSHMEMX_SIGNAL(D) \
  D(void, signal_op, (uint64_t* sig_addr, uint64_t signal, int sig_op, int pe), \
    calls.signal(sig_addr, signal, vendor.signal(sig_op), pe))

#define UNISONO_NVSHMEMX_HERE(result, name, parameters, ...) \
  UNISONO_NVSHMEMX(UNISONO_ANYWHERE, result, name, parameters, UNISONO_HERE(NVSHMEM_TEAM_WORLD), __VA_ARGS__)
UNISONO_NVSHMEMX_SIGNAL(UNISONO_NVSHMEMX_HERE)

// There is no multicast, and programs then expect null.
UNISONO_ANYWHERE void* nvshmemx_mc_ptr(nvshmem_team_t, const void*) { return nullptr; }

#if defined(UNISONO_HAS_DEVICE_CODE)
#define UNISONO_NVSHMEMX_WARP(result, name, parameters, ...) \
  UNISONO_NVSHMEMX(UNISONO_DEVICE, result, name##_warp, parameters, UNISONO_IN_KERNEL(kWave, NVSHMEM_TEAM_WORLD), __VA_ARGS__)
#define UNISONO_NVSHMEMX_BLOCK(result, name, parameters, ...) \
  UNISONO_NVSHMEMX(UNISONO_DEVICE, result, name##_block, parameters, UNISONO_IN_KERNEL(kBlock, NVSHMEM_TEAM_WORLD), __VA_ARGS__)
#define UNISONO_NVSHMEMX_GROUP_CALLS(D) \
  UNISONO_NVSHMEM_SHARED_CALLS(D) D(void, barrier_all, (), void(calls.barrier())) D(void, sync_all, (), void(calls.sync()))
UNISONO_NVSHMEMX_GROUP_CALLS(UNISONO_NVSHMEMX_WARP)
UNISONO_NVSHMEMX_GROUP_CALLS(UNISONO_NVSHMEMX_BLOCK)
#endif

#if defined(UNISONO_HAS_HOST_CODE)
#define UNISONO_NVSHMEMX_STREAM(result, name, parameters, ...) \
  UNISONO_NVSHMEMX(inline, result, name##_on_stream, (UNISONO_UNWRAP parameters, UNISONO_RUNTIME(Stream_t) stream), \
                   ::unisono::shmem::Host().on_stream(stream), __VA_ARGS__)
UNISONO_NVSHMEM_SHARED_CALLS(UNISONO_NVSHMEMX_STREAM)
UNISONO_NVSHMEM_TYPES(UNISONO_FAMILY_P, UNISONO_NVSHMEMX_STREAM)
UNISONO_TYPES_WATCHED(UNISONO_FAMILY_WAIT, UNISONO_NVSHMEMX_STREAM)
UNISONO_FAMILY_WAIT(signal, uint64_t, UNISONO_NVSHMEMX_STREAM)
UNISONO_NVSHMEMX_SIGNAL(UNISONO_NVSHMEMX_STREAM)
// clang-format on

inline void nvshmemx_quiet_on_stream(UNISONO_RUNTIME(Stream_t) stream) {
  unisono::shmem::Host().on_stream(stream).quiet();
}
inline void nvshmemx_barrier_all_on_stream(UNISONO_RUNTIME(Stream_t) stream) {
  nvshmemx_barrier_on_stream(NVSHMEM_TEAM_WORLD, stream);
}
inline void nvshmemx_sync_all_on_stream(UNISONO_RUNTIME(Stream_t) stream) {
  nvshmemx_team_sync_on_stream(NVSHMEM_TEAM_WORLD, stream);
}

enum { NVSHMEMX_SUCCESS, NVSHMEMX_ERROR_INVALID_VALUE };
enum {
  NVSHMEMX_INIT_WITH_MPI_COMM = 1 << 1,
  NVSHMEMX_INIT_WITH_SHMEM = 1 << 2,
  NVSHMEMX_INIT_WITH_UNIQUEID = 1 << 3
};
enum { NVSHMEM_STATUS_NOT_INITIALIZED, NVSHMEM_STATUS_IS_BOOTSTRAPPED, NVSHMEM_STATUS_IS_INITIALIZED };

struct nvshmemx_uniqueid_t {
  int version;
  char internal[124];
};

struct nvshmemx_init_attr_t {
  int version;
  void* mpi_comm;
  struct {
    struct {
      const nvshmemx_uniqueid_t* id;
      int myrank, nranks;
    } uid_args;
  } args;
};

#define NVSHMEMX_UNIQUEID_INITIALIZER {0, {0}}
#define NVSHMEMX_INIT_ATTR_INITIALIZER \
  {                                    \
    0, nullptr, {{nullptr, 0, 0}}      \
  }

inline int nvshmemx_get_uniqueid(nvshmemx_uniqueid_t* id) {
  unisono_shmem_unique_id(id);
  return NVSHMEMX_SUCCESS;
}

inline int nvshmemx_set_attr_uniqueid_args(int rank, int ranks, const nvshmemx_uniqueid_t* id,
                                           nvshmemx_init_attr_t* attr) {
  attr->args.uid_args = {id, rank, ranks};
  return NVSHMEMX_SUCCESS;
}

inline int nvshmemx_set_attr_mpi_comm_args(void* mpi_comm, nvshmemx_init_attr_t* attr) {
  attr->mpi_comm = mpi_comm;
  return NVSHMEMX_SUCCESS;
}

// With neither an id nor a communicator, the launcher numbers the PEs, as it does those of an OpenSHMEM job.
inline int nvshmemx_init_attr(unsigned flags, nvshmemx_init_attr_t* attr) {
  unisono::shmem::Start start;
  if (flags & NVSHMEMX_INIT_WITH_UNIQUEID) {
    if (!attr || !attr->args.uid_args.id) return NVSHMEMX_ERROR_INVALID_VALUE;
    start.id = attr->args.uid_args.id;
    start.pe = attr->args.uid_args.myrank;
    start.pes = attr->args.uid_args.nranks;
  } else if (flags & NVSHMEMX_INIT_WITH_MPI_COMM) {
    if (!attr || !attr->mpi_comm) return NVSHMEMX_ERROR_INVALID_VALUE;
    start.mpi_communicator = attr->mpi_comm;
  }
  unisono_shmem_start(&start);
  return NVSHMEMX_SUCCESS;
}

inline int nvshmemx_hostlib_init_attr(unsigned flags, nvshmemx_init_attr_t* attr) {
  return nvshmemx_init_attr(flags, attr);
}
inline void nvshmemx_hostlib_finalize() { nvshmem_finalize(); }
inline int nvshmemx_init_status() { return unisono_shmem_stage(); }

inline int nvshmemx_cumodule_init(void* module) {
  unisono_shmem_bind_module(module);
  return NVSHMEMX_SUCCESS;
}

// The library keeps nothing of a module, and a transfer's local side needs no registration.
inline int nvshmemx_cumodule_finalize(void*) { return NVSHMEMX_SUCCESS; }
inline int nvshmemx_buffer_register(void*, size_t) { return NVSHMEMX_SUCCESS; }
inline int nvshmemx_buffer_unregister(void*) { return NVSHMEMX_SUCCESS; }
inline void nvshmemx_buffer_unregister_all() {}

inline int nvshmemx_collective_launch_query_gridsize(const void* kernel, dim3 block, void**,
                                                     size_t shared_bytes, int* blocks) {
  int device = 0, multiprocessors = 0, each = 0;
  UNISONO_RUNTIME(Error_t) status = UNISONO_RUNTIME(GetDevice)(&device);
  if (!status)
    status = UNISONO_RUNTIME(DeviceGetAttribute)(&multiprocessors, UNISONO_MULTIPROCESSORS, device);
  if (!status)
    status = UNISONO_RUNTIME(OccupancyMaxActiveBlocksPerMultiprocessor)(
        &each, kernel, block.x * block.y * block.z, shared_bytes);
  *blocks = each * multiprocessors;
  return status;
}

// An empty grid is the largest whose blocks all run at once.
inline int nvshmemx_collective_launch(const void* kernel, dim3 grid, dim3 block, void** arguments,
                                      size_t shared_bytes, UNISONO_RUNTIME(Stream_t) stream) {
  unisono_shmem_current();
  if (grid.x * grid.y * grid.z == 0) {
    int blocks;
    if (int status =
            nvshmemx_collective_launch_query_gridsize(kernel, block, arguments, shared_bytes, &blocks))
      return status;
    grid = dim3(blocks);
  }
  return UNISONO_RUNTIME(LaunchCooperativeKernel)(kernel, grid, block, arguments, shared_bytes, stream);
}
#endif
