# RCCL numbers its releases as NCCL does.

include("${CMAKE_CURRENT_LIST_DIR}/../NCCL/NCCLConfigVersion.cmake")
