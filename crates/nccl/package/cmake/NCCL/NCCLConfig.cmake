# Defines NCCL::nccl for find_package(NCCL), wherever the prefix has been moved to.

get_filename_component(_unisono_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
set(NCCL_INCLUDE_DIRS "${_unisono_prefix}/include")
set(NCCL_LIBRARIES NCCL::nccl)

if(NOT TARGET NCCL::nccl)
  add_library(NCCL::nccl SHARED IMPORTED)
  set_target_properties(NCCL::nccl PROPERTIES
    IMPORTED_LOCATION "${_unisono_prefix}/lib/libnccl.so.2"
    IMPORTED_SONAME libnccl.so.2
    INTERFACE_INCLUDE_DIRECTORIES "${NCCL_INCLUDE_DIRS}")
endif()
unset(_unisono_prefix)
