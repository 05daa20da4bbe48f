# Settings that all of Billfish's own code shares.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CUDA_STANDARD 20)
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # Debian 12 has 3.25.1, which does not know that nvcc takes C++20
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

# Headers and their templates cost far more to compile than a source's own code does. This is no option(),
# because the cache is shared with a parent project.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

# A parent project, or a launcher that is given, decides for itself.
option(BILLFISH_CCACHE "Use ccache if it is installed" ON)
find_program(billfish_ccache ccache NO_CACHE)
if(BILLFISH_CCACHE AND billfish_ccache AND PROJECT_IS_TOP_LEVEL AND NOT SKBUILD)
  foreach(language C CXX CUDA)
    if(NOT CMAKE_${language}_COMPILER_LAUNCHER)
      set(CMAKE_${language}_COMPILER_LAUNCHER ${billfish_ccache})
    endif()
  endforeach()
endif()

# Any launcher may be ccache. Without depend mode it would preprocess each source that it has not seen, and for nvcc it
# would see one architecture's side of an #if, and miss an edit to another's.
foreach(language C CXX CUDA)
  if(CMAKE_${language}_COMPILER_LAUNCHER)
    list(PREPEND CMAKE_${language}_COMPILER_LAUNCHER env CCACHE_DEPEND=1)
  endif()
endforeach()

add_library(billfish_settings INTERFACE)
target_include_directories(billfish_settings INTERFACE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_BINARY_DIR}/src)
target_compile_definitions(billfish_settings INTERFACE BILLFISH_CUDA_BUILT=$<BOOL:${BILLFISH_CUDA}>)
# Public structs default to zero, so designated initialisers leave fields out on purpose.
set(host_flags -Wall -Wextra -Wshadow -Wno-missing-field-initializers)
set(cuda_flags --expt-relaxed-constexpr -Xfatbin=-compress-all)
if(NOT BILLFISH_AS_SM80)  # whose registers are allocated as for no real card
  list(APPEND cuda_flags -Xptxas=--warn-on-spills)
endif()
if(BILLFISH_STRICT)
  list(APPEND host_flags -Werror)
  list(APPEND cuda_flags --Werror=all-warnings -Xptxas=--warning-as-error)
  list(PREPEND CMAKE_CUDA_COMPILER_LAUNCHER sh ${CMAKE_CURRENT_LIST_DIR}/fail-on-serialised-wgmma.sh)
endif()
target_compile_options(billfish_settings INTERFACE
  "$<$<COMPILE_LANGUAGE:C,CXX>:${host_flags}>" "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
