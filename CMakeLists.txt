# Builds csrc/ into libsparse_ext.so, for LibTorch programs. Python users want setup.py.
cmake_minimum_required(VERSION 3.24)
file(STRINGS torch_sparse_ext/__init__.py version_line REGEX "^__version__ = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(sparse_ext VERSION ${version} LANGUAGES CXX)

include(CheckLanguage)
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
include(build_support/libtorch.cmake)

set(SPARSE_EXT_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF or AUTO")

# A file for each folder, which includes its sources, as in setup.py.
function(find_units units suffix)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} csrc/*${suffix})
  set(found ${sources})
  list(FILTER found INCLUDE REGEX "/simd/")
  list(REMOVE_ITEM sources ${found})
  list(TRANSFORM sources REPLACE "/[^/]+$" "" OUTPUT_VARIABLE folders)
  list(REMOVE_DUPLICATES folders)
  foreach(folder ${folders})
    set(members ${sources})
    list(FILTER members INCLUDE REGEX "^${folder}/[^/]+$")
    list(TRANSFORM members REPLACE "^csrc/(.+)$" "#include \"\\1\"\n")
    string(JOIN "" text ${members})
    file(CONFIGURE OUTPUT units/${folder}${suffix} CONTENT "${text}")
    list(APPEND found ${PROJECT_BINARY_DIR}/units/${folder}${suffix})
  endforeach()
  set(${units} ${found} PARENT_SCOPE)
endfunction()

find_units(sources .cpp)
file(STRINGS build_support/cxx_flags.txt cxx_flags)
file(STRINGS build_support/nvcc_flags.txt nvcc_flags)
if(CMAKE_BUILD_TYPE)
  list(FILTER cxx_flags EXCLUDE REGEX "^-[Og]")
endif()

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()

add_library(sparse_ext SHARED ${sources})
target_compile_features(sparse_ext PUBLIC cxx_std_20)
target_compile_options(sparse_ext PRIVATE ${cxx_flags})
target_include_directories(
  sparse_ext
  PRIVATE csrc
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/include>
         $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# For `make sanitized`, whose time is mostly the optimizer's. Only kernels that will run get it.
if(CMAKE_BUILD_TYPE STREQUAL Sanitized)
  set(kernels ${sources})
  list(FILTER kernels INCLUDE REGEX "csrc/cpu/")
  set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS -O1)
  set_source_files_properties(csrc/cpu/simd/${SPARSE_EXT_IDLE_SET}.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
endif()
target_link_libraries(sparse_ext PUBLIC sparse_ext::libtorch)
target_link_options(sparse_ext PRIVATE -fopenmp)
# torch's folder is named outright, because CMake omits a link path inside the source tree (.venv).
set_target_properties(sparse_ext PROPERTIES INSTALL_RPATH "${SPARSE_EXT_TORCH}/lib"
                                            INSTALL_RPATH_USE_LINK_PATH ON)

if(NOT SPARSE_EXT_CUDA)
  set(obstacle "SPARSE_EXT_CUDA is off")
elseif(NOT EXISTS "${SPARSE_EXT_TORCH}/lib/libc10_cuda.so")
  set(obstacle "the torch in ${SPARSE_EXT_TORCH} is not a CUDA build")
else()
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    set(obstacle "no nvcc was found")
  endif()
endif()

if(NOT obstacle)
  if(NOT CMAKE_CUDA_ARCHITECTURES)
    set(architectures "$ENV{TORCH_CUDA_ARCH_LIST}")
    if(NOT architectures)
      execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                      OUTPUT_VARIABLE found ERROR_QUIET RESULT_VARIABLE has_no_gpu)
      if(has_no_gpu)
        set(found "7.5;8.0")
      endif()
      # As in build_support/cuda.py.
      string(REGEX MATCHALL "[0-9]+\\.[0-9]" architectures "${found}")
      list(REMOVE_DUPLICATES architectures)
      list(SORT architectures COMPARE NATURAL)
      string(APPEND architectures "+PTX")
    endif()
    # From torch's "8.0;9.0+PTX" to CMake's "80-real;90".
    string(REPLACE " " ";" architectures "${architectures}")
    string(REGEX REPLACE "([0-9]+)\\.([0-9]a?)" "\\1\\2-real" architectures "${architectures}")
    string(REPLACE "-real+PTX" "" CMAKE_CUDA_ARCHITECTURES "${architectures}")
  endif()
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
  find_units(cuda_sources .cu)
  # A target of their own, since older CMakes cannot ask nvcc for C++20 as a compile feature.
  add_library(kernels OBJECT ${cuda_sources})
  target_compile_options(kernels PRIVATE ${nvcc_flags})
  target_include_directories(kernels PRIVATE csrc)
  target_include_directories(kernels SYSTEM PRIVATE "${SPARSE_EXT_TORCH}/include")
  set_target_properties(kernels PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_sources(sparse_ext PRIVATE $<TARGET_OBJECTS:kernels>)
  target_compile_definitions(sparse_ext PRIVATE SPARSE_EXT_WITH_CUDA)
  target_link_libraries(sparse_ext PRIVATE CUDA::cudart "${SPARSE_EXT_TORCH}/lib/libc10_cuda.so")
  # Nothing here names a symbol of libtorch_cuda, but it registers ATen's CUDA operators.
  target_link_libraries(sparse_ext PRIVATE -Wl,--no-as-needed "${SPARSE_EXT_TORCH}/lib/libtorch_cuda.so")
  set_target_properties(sparse_ext PROPERTIES CUDA_RUNTIME_LIBRARY None
                                              CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
elseif(SPARSE_EXT_CUDA AND NOT SPARSE_EXT_CUDA STREQUAL AUTO)
  message(FATAL_ERROR "SPARSE_EXT_CUDA is on, but ${obstacle}")
else()
  message(NOTICE "sparse_ext: building without CUDA, because ${obstacle}")
endif()

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/sparse_ext)
write_basic_package_version_file(sparse_ext-config-version.cmake COMPATIBILITY AnyNewerVersion)
configure_file(build_support/sparse_ext-config.cmake.in sparse_ext-config.cmake @ONLY)
install(TARGETS sparse_ext EXPORT targets)
install(EXPORT targets NAMESPACE sparse_ext:: DESTINATION ${package})
install(DIRECTORY csrc/include/ TYPE INCLUDE)
install(FILES build_support/libtorch.cmake ${PROJECT_BINARY_DIR}/sparse_ext-config.cmake
              ${PROJECT_BINARY_DIR}/sparse_ext-config-version.cmake DESTINATION ${package})
