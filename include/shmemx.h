// unisono's extensions to OpenSHMEM.
#ifndef UNISONO_SHMEMX_H
#define UNISONO_SHMEMX_H

#include "shmem.h"

// The PEs of this machine.
#define SHMEMX_TEAM_NODE ((shmem_team_t)3)

#endif
