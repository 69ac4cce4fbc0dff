# Defines sparse_ext::libtorch from the LibTorch, or the Python torch folder, on CMAKE_PREFIX_PATH.
# torch's own package is not used: with a CUDA torch it fails wherever there is no CUDA toolkit.
find_library(SPARSE_EXT_TORCH_CPU torch_cpu PATH_SUFFIXES ../../lib)
if(NOT SPARSE_EXT_TORCH_CPU)
  message(FATAL_ERROR "LibTorch was not found: add its folder to CMAKE_PREFIX_PATH")
endif()
get_filename_component(SPARSE_EXT_TORCH "${SPARSE_EXT_TORCH_CPU}/../.." ABSOLUTE)
file(STRINGS "${SPARSE_EXT_TORCH}/include/torch/headeronly/version.h" SPARSE_EXT_TORCH_VERSION
     REGEX "^#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
string(REGEX MATCHALL "[0-9]+" SPARSE_EXT_TORCH_VERSION "${SPARSE_EXT_TORCH_VERSION}")
list(JOIN SPARSE_EXT_TORCH_VERSION . SPARSE_EXT_TORCH_VERSION)

if(NOT TARGET sparse_ext::libtorch)
  add_library(sparse_ext::libtorch INTERFACE IMPORTED)
  target_include_directories(sparse_ext::libtorch INTERFACE "${SPARSE_EXT_TORCH}/include"
                             "${SPARSE_EXT_TORCH}/include/torch/csrc/api/include")
  target_link_libraries(sparse_ext::libtorch INTERFACE "${SPARSE_EXT_TORCH}/lib/libtorch_cpu.so"
                        "${SPARSE_EXT_TORCH}/lib/libc10.so")
endif()
