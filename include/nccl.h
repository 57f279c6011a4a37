/* NCCL's host interface, as unisono serves it.
 *
 * On a GPU a call is queued on its stream. Where no GPU is visible, buffers are host memory, streams are
 * ignored, and a call is complete when it, or the outermost group, returns. */

#ifndef NCCL_H_
#define NCCL_H_

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

/* No toolkit is needed. Where a whole one is found it is included, since programs count on nccl.h for that.
 */
#if defined(__HIP_PLATFORM_AMD__)
#include <hip/hip_runtime.h>
typedef hipStream_t ncclStream_t;
#elif defined(UNISONO_NCCL_HIP)
typedef struct ihipStream_t* hipStream_t;
typedef hipStream_t ncclStream_t;
#else
#if __has_include(<cuda_runtime.h>) && __has_include(<crt/host_config.h>)
#include <cuda_runtime.h>
#if defined(__cplusplus) && __has_include(<nv/target>) && __has_include(<cuda_fp8.h>)
#include <cuda_fp16.h>
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#endif
#else
typedef struct CUstream_st* cudaStream_t;
#endif
typedef cudaStream_t ncclStream_t;
#endif

/* From 2.28 on, programs would include NCCL's device interface. ncclGetVersion reports 2.31.2. */
#define NCCL_MAJOR 2
#define NCCL_MINOR 27
#define NCCL_PATCH 7
#define NCCL_SUFFIX ""
#define NCCL_VERSION_CODE 22707
#define NCCL_VERSION(major, minor, patch) \
  ((major) * ((major) <= 2 && (minor) <= 8 ? 1000 : 10000) + (minor) * 100 + (patch))

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Types ---- */

typedef struct ncclComm* ncclComm_t;
typedef struct ncclWindow* ncclWindow_t;
#define NCCL_COMM_NULL NULL

#define NCCL_UNIQUE_ID_BYTES 128
typedef struct {
  char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

typedef enum {
  ncclSuccess = 0,
  ncclUnhandledCudaError = 1,
  ncclSystemError = 2,
  ncclInternalError = 3,
  ncclInvalidArgument = 4,
  ncclInvalidUsage = 5,
  ncclRemoteError = 6,
  ncclInProgress = 7,
  ncclNumResults = 8
} ncclResult_t;

typedef enum {
  ncclInt8 = 0,
  ncclChar = 0,
  ncclUint8 = 1,
  ncclInt32 = 2,
  ncclInt = 2,
  ncclUint32 = 3,
  ncclInt64 = 4,
  ncclUint64 = 5,
  ncclFloat16 = 6,
  ncclHalf = 6,
  ncclFloat32 = 7,
  ncclFloat = 7,
  ncclFloat64 = 8,
  ncclDouble = 8,
  ncclBfloat16 = 9,
  ncclFloat8e4m3 = 10,
  ncclFloat8e5m2 = 11,
  ncclNumTypes = 12
} ncclDataType_t;

/* Created operators are numbered from ncclNumOps up. */
typedef enum {
  ncclSum = 0,
  ncclProd = 1,
  ncclMax = 2,
  ncclMin = 3,
  ncclAvg = 4,
  ncclNumOps = 5,
  ncclMaxRedOp = 0x7fffffff
} ncclRedOp_t;

#define NCCL_API_MAGIC 0xcafebeef
#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_UNDEF_FLOAT -1.0f

#define NCCL_CTA_POLICY_DEFAULT 0
#define NCCL_CTA_POLICY_EFFICIENCY 1
#define NCCL_CTA_POLICY_ZERO 2

/* Start from NCCL_CONFIG_INITIALIZER. The fields without a comment have no effect. */
typedef struct ncclConfig_v22700 {
  size_t size;
  unsigned int magic;
  unsigned int version;
  int blocking; /* With 0, calls that wait for peers on the CPU give ncclInProgress and go on behind. */
  int cgaClusterSize;
  int minCTAs; /* The fewest GPU blocks to use. */
  int maxCTAs; /* The most. */
  const char* netName;
  int splitShare;
  int trafficClass;
  const char* commName; /* Appears in the log. */
  int collnetEnable;
  int CTAPolicy;
  int shrinkShare;
  int nvlsCTAs;
} ncclConfig_t;

#define NCCL_CONFIG_INITIALIZER                                                                \
  {sizeof(ncclConfig_t),  NCCL_API_MAGIC,        NCCL_VERSION_CODE,     NCCL_CONFIG_UNDEF_INT, \
   NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_PTR, \
   NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_PTR, NCCL_CONFIG_UNDEF_INT, \
   NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT}

/* ---- The library and its errors ---- */

ncclResult_t ncclGetVersion(int* version);
const char* ncclGetErrorString(ncclResult_t result);

/* The cause of the latest error, valid until this thread asks again. `comm` is ignored. */
const char* ncclGetLastError(ncclComm_t comm);

/* Reads NCCL_DEBUG and NCCL_DEBUG_FILE again. */
void ncclResetDebugInit(void);

/* ---- Making communicators ---- */

/* One rank makes the id and sends it to the others. */
ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId);

/* Joins on the thread's current GPU and waits for all ranks. One thread joins several ranks in a group.
 * `*comm` is set before the wait, so another thread can abort it. A null config gives the defaults. */
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank);
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config);

/* Every rank passes the same `nId` ids in the same order. */
ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int nranks, int rank, int nId, ncclUniqueId* commIds,
                                      ncclConfig_t* config);

/* Makes all ranks here, with rank r on GPU devlist[r], or on GPU r if the list is null. A GPU may repeat. */
ncclResult_t ncclCommInitAll(ncclComm_t* comms, int ndev, const int* devlist);

/* Ranks of one colour form a communicator, ordered by key. NCCL_SPLIT_NOCOLOR gives a null one.
 * Here and below, a null config stands for the parent's. */
#define NCCL_SPLIT_NOCOLOR -1
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* newcomm, ncclConfig_t* config);

/* Only the ranks that stay call it, and they keep their order. NCCL_SHRINK_ABORT revokes the parent first. */
#define NCCL_SHRINK_DEFAULT 0
#define NCCL_SHRINK_ABORT 1
ncclResult_t ncclCommShrink(ncclComm_t comm, int* excludeRanksList, int excludeRanksCount,
                            ncclComm_t* newcomm, ncclConfig_t* config, int shrinkFlags);

/* To grow, one old rank sends this id to the new ranks, which pass it with a null `comm` and their rank.
 * Old ranks pass `comm`, the rank -1, and the id or null. They keep their numbers. */
ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId* uniqueId);
ncclResult_t ncclCommGrow(ncclComm_t comm, int nranks, const ncclUniqueId* uniqueId, int rank,
                          ncclComm_t* newcomm, ncclConfig_t* config);

/* ---- Pausing and ending communicators ---- */

/* Waits for the queued calls, and takes no more. */
ncclResult_t ncclCommFinalize(ncclComm_t comm);

/* Destroy waits for the queued calls, and abort ends them, from any thread. Both free the communicator and
 * accept null. Inside a group, the waiting happens at the group's end. */
ncclResult_t ncclCommDestroy(ncclComm_t comm);
ncclResult_t ncclCommAbort(ncclComm_t comm);

/* Ends the queued calls, but keeps the communicator for a split, a shrink or a destroy. */
#define NCCL_REVOKE_DEFAULT 0
ncclResult_t ncclCommRevoke(ncclComm_t comm, int revokeFlags);

/* Waits for the queued calls, and takes none until it is resumed. The memory is kept. */
#define NCCL_SUSPEND_MEM 1
ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags);
ncclResult_t ncclCommResume(ncclComm_t comm);

/* ---- Queries ---- */

/* Gives ncclInProgress while a non-blocking call runs, and the first failure once there has been one. */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError);
ncclResult_t ncclCommCount(const ncclComm_t comm, int* count);
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank);

/* Gives -1 on the host. */
ncclResult_t ncclCommCuDevice(const ncclComm_t comm, int* device);

typedef enum {
  ncclStatGpuMemSuspend = 0,   /* Bytes that suspending gives back. */
  ncclStatGpuMemSuspended = 1, /* 1 while suspended. */
  ncclStatGpuMemPersist = 2,   /* Bytes that it keeps. */
  ncclStatGpuMemTotal = 3
} ncclCommMemStat_t;
ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t* value);

/* ---- Memory ---- */

/* Memory on the current GPU, or on the host, that can be made a window. */
ncclResult_t ncclMemAlloc(void** ptr, size_t size);
ncclResult_t ncclMemFree(void* ptr);

/* Local, and changes no call's speed: windows do. */
ncclResult_t ncclCommRegister(const ncclComm_t comm, void* buff, size_t size, void** handle);
ncclResult_t ncclCommDeregister(const ncclComm_t comm, void* handle);

/* All ranks register together, and can then use each other's buffers in place. If some rank's memory cannot
 * be shared, all get success and a null window. Deregistering is local. */
#define NCCL_WIN_DEFAULT 0
#define NCCL_WIN_COLL_SYMMETRIC 1
#define NCCL_WIN_STRICT_ORDERING 2
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buff, size_t size, ncclWindow_t* win,
                                    int winFlags);
ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t win);
ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t win, void** outUserPtr);

/* ---- Created operators ---- */

typedef enum {
  ncclScalarDevice = 0,       /* Read each time that a reduction runs. */
  ncclScalarHostImmediate = 1 /* Read when the operator is created. */
} ncclScalarResidence_t;

/* A sum in which this rank's input is first multiplied by `*scalar`. It serves one communicator and one type,
 * and may be destroyed as soon as the last call that names it has returned. */
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t datatype,
                                      ncclScalarResidence_t residence, ncclComm_t comm);
ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm);

/* ---- Collectives ----
 *
 * `count` is the elements in one rank's part. A call is in place when the smaller buffer is this rank's part
 * of the larger, or both are the same. A rank that is not the root may pass null for a buffer that it does
 * not use. A count of 0 does nothing. */

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                           ncclRedOp_t op, ncclComm_t comm, ncclStream_t stream);
ncclResult_t ncclReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, ncclStream_t stream);
ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                               ncclRedOp_t op, ncclComm_t comm, ncclStream_t stream);
ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                           int root, ncclComm_t comm, ncclStream_t stream);
ncclResult_t ncclBcast(void* buff, size_t count, ncclDataType_t datatype, int root, ncclComm_t comm,
                       ncclStream_t stream);
ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                           ncclComm_t comm, ncclStream_t stream);
ncclResult_t ncclAlltoAll(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                          ncclComm_t comm, ncclStream_t stream);
ncclResult_t ncclGather(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype, int root,
                        ncclComm_t comm, ncclStream_t stream);
ncclResult_t ncclScatter(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                         int root, ncclComm_t comm, ncclStream_t stream);

/* ---- Sends, receives and groups ---- */

/* Matched in order for each pair of ranks, also with a count of 0. Those of one group advance together, and
 * there a rank may send to itself. */
ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      ncclStream_t stream);
ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      ncclStream_t stream);

/* Groups belong to a thread, and nest. Nothing runs before the outermost end, and if a call in the group was
 * refused, nothing runs at all. */
ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);

typedef struct ncclSimInfo_v22200 {
  size_t size;
  unsigned int magic;
  unsigned int version;
  float estimatedTime; /* Microseconds. */
} ncclSimInfo_t;
#define NCCL_SIM_INFO_INITIALIZER {sizeof(ncclSimInfo_t), 0x74685283, NCCL_VERSION_CODE, NCCL_UNDEF_FLOAT}

/* Ends a group without running it, and estimates its time. */
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* simInfo);

typedef enum { NCCL_ENCRYPTION_MODE_NONE = 0, NCCL_ENCRYPTION_MODE_PSK = 1 } ncclEncryptionMode_t;

typedef struct ncclEncryptionConfig_v23200 {
  size_t size;
  unsigned int magic;
  unsigned int version;
  int mode;
  const char* psk; /* A string of at least 32 bytes. */
} ncclEncryptionConfig_t;
#define NCCL_ENCRYPTION_CONFIG_INITIALIZER \
  {sizeof(ncclEncryptionConfig_t), 0xcafebeef, NCCL_VERSION_CODE, NCCL_ENCRYPTION_MODE_NONE, NULL}

/* Encrypts the TCP traffic of the ids and communicators that this process makes from now on. Null clears the
 * key, and UNISONO_SECRET then applies if it is set. */
ncclResult_t ncclSetEncryption(const ncclEncryptionConfig_t* config);

#ifdef __cplusplus
}
#endif

#endif
