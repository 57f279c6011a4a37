/* RCCL's interface, as unisono serves it: NCCL's, with HIP's streams and two more collectives. */

#ifndef UNISONO_RCCL_H_
#define UNISONO_RCCL_H_

#define UNISONO_NCCL_HIP 1
#include "../nccl.h"

#define RCCL_BFLOAT16 1
#define RCCL_FLOAT8 1
#define RCCL_GATHER_SCATTER 1
#define RCCL_ALLTOALLV 1

#ifdef __cplusplus
extern "C" {
#endif

/* The same as ncclAlltoAll. */
ncclResult_t ncclAllToAll(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                          ncclComm_t comm, ncclStream_t stream);

/* An all-to-all with a count and an offset, both in elements, for each peer. */
ncclResult_t ncclAllToAllv(const void* sendbuff, const size_t sendcounts[], const size_t sdispls[],
                           void* recvbuff, const size_t recvcounts[], const size_t rdispls[],
                           ncclDataType_t datatype, ncclComm_t comm, ncclStream_t stream);

#ifdef __cplusplus
}
#endif

#endif
