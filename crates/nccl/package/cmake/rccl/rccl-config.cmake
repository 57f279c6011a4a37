# Defines rccl and roc::rccl for find_package(rccl).

include("${CMAKE_CURRENT_LIST_DIR}/../NCCL/NCCLConfig.cmake")
set(rccl_INCLUDE_DIRS "${NCCL_INCLUDE_DIRS}")
set(rccl_LIBRARIES roc::rccl)

foreach(_unisono_target rccl roc::rccl)
  if(NOT TARGET ${_unisono_target})
    add_library(${_unisono_target} INTERFACE IMPORTED)
    set_target_properties(${_unisono_target} PROPERTIES INTERFACE_LINK_LIBRARIES NCCL::nccl)
  endif()
endforeach()
