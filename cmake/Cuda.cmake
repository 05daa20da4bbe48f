# Finds the CUDA toolkit, and sets BILLFISH_CUDA to whether GPU code is built.
set(BILLFISH_WITH_CUDA AUTO CACHE STRING "Build GPU code: AUTO, ON or OFF")
option(BILLFISH_MERGE_KERNELS "Compile each group of kernels as one source: less work, on fewer cores" OFF)
option(BILLFISH_AS_SM80 "For tests: build SM80's code for Hopper, and take that GPU for an SM80" OFF)
set(minimum_toolkit 12.9)

set(BILLFISH_CUDA OFF)
if(BILLFISH_WITH_CUDA)
  find_package(CUDAToolkit ${minimum_toolkit} QUIET)
  if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
    set(BILLFISH_CUDA ON)
  elseif(NOT BILLFISH_WITH_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "BILLFISH_WITH_CUDA is ON, but no CUDA toolkit ${minimum_toolkit} or later was found")
  elseif(NOT CMAKE_CROSSCOMPILING)
    # A notice would not do: pip hides the output of a build that succeeds. A container has the driver's library
    # only if it was given a GPU.
    find_library(billfish_driver libcuda.so.1 PATHS /usr/lib/wsl/lib ENV LD_LIBRARY_PATH NO_CACHE)
    if(billfish_driver)
      message(FATAL_ERROR
        "This machine has an NVIDIA driver (${billfish_driver}), but no CUDA toolkit ${minimum_toolkit} or later was "
        "found, so Billfish cannot be built for its GPU.\n"
        "To use the GPU, install the toolkit from https://developer.nvidia.com/cuda-downloads, or set "
        "CUDAToolkit_ROOT to the folder of one that is installed. Then run the same command again.\n"
        "To build for the CPU alone, give cmake -DBILLFISH_WITH_CUDA=OFF, or start a make or pip command with\n"
        "  CMAKE_ARGS=-DBILLFISH_WITH_CUDA=OFF\n")
    endif()
  endif()
endif()

set(architectures 80 86 87 89 90 100 110 120 121)
if(BILLFISH_CUDA AND CUDAToolkit_VERSION VERSION_LESS 13)
  list(REMOVE_ITEM architectures 110)  # which that nvcc does not know
endif()
set(BILLFISH_ARCHITECTURES "${architectures}" CACHE STRING "GPUs to build machine code for")
if(BILLFISH_AS_SM80)
  if(NOT BILLFISH_CUDA)
    message(FATAL_ERROR "BILLFISH_AS_SM80 is ON, but this build has no CUDA")
  endif()
  set(BILLFISH_ARCHITECTURES 80)
  message(NOTICE "Billfish: BILLFISH_AS_SM80 is ON, so this build is for tests, and its SM80 code runs only on SM90")
endif()

if(BILLFISH_CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  list(TRANSFORM BILLFISH_ARCHITECTURES APPEND -real OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)
  list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90-" "90a-")
  enable_language(CUDA)
  message(STATUS "Billfish: CUDA ${CUDAToolkit_VERSION}, machine code for SM ${BILLFISH_ARCHITECTURES}")
elseif(BILLFISH_WITH_CUDA)
  message(NOTICE "Billfish: no CUDA toolkit ${minimum_toolkit} or later was found, so this build is for the CPU alone")
else()
  message(NOTICE "Billfish: CUDA is switched off, so this build is for the CPU alone")
endif()

# Sets `result` to nvcc's flags for kernels whose source differs between the given PTX targets, in ascending order.
# Compiling to PTX is slow, so each architecture is assembled from the last target that suits it, or is left out. 90a
# suits SM90 alone, and 120f its whole family. From the same PTX, SM89 gets the same machine code as SM86, and SM121 as
# SM120, so only the older of each pair is built.
function(billfish_code_flags result)
  set(flags)
  set(duplicates)
  foreach(architecture IN LISTS BILLFISH_ARCHITECTURES)
    set(flag)
    foreach(version IN LISTS ARGN)
      math(EXPR family "${architecture} / 10 * 10")
      if(version STREQUAL "${architecture}a" OR version STREQUAL "${family}f")
        set(flag --generate-code=arch=compute_${version},code=sm_${version})
      elseif(NOT version MATCHES "[af]$" AND version LESS_EQUAL architecture)
        set(flag --generate-code=arch=compute_${version},code=sm_${architecture})
      endif()
    endforeach()
    list(APPEND flags ${flag})
    if(flag MATCHES "(.*sm_)86$")
      list(APPEND duplicates ${CMAKE_MATCH_1}89)
    elseif(flag MATCHES "(.*sm_)120$")
      list(APPEND duplicates ${CMAKE_MATCH_1}121)
    endif()
  endforeach()
  list(REMOVE_DUPLICATES flags)
  list(REMOVE_ITEM flags ${duplicates})
  if(BILLFISH_AS_SM80)
    list(TRANSFORM flags REPLACE "code=sm_80$" "code=sm_90")
  endif()
  set(${result} ${flags} PARENT_SCOPE)
endfunction()
