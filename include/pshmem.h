// OpenSHMEM's profiling interface: every call again, with a p before its name.
#ifndef UNISONO_PSHMEM_H
#define UNISONO_PSHMEM_H

#include "shmem.h"

#define UNISONO_NAME(name) p##name
#include "unisono/openshmem/calls.h"
#undef UNISONO_NAME

#endif
