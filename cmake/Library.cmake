# Makes the library's targets from the lists in src/CMakeLists.txt.

# billfish_<name>, from <name>_sources. The other arguments are the targets that it uses.
function(billfish_add_module name type)
  add_library(billfish_${name} ${type} ${${name}_sources})
  target_link_libraries(billfish_${name} PUBLIC billfish_settings ${ARGN})
endfunction()

billfish_add_module(base STATIC billfish_fmt OpenMP::OpenMP_CXX)
billfish_add_module(reference STATIC billfish_base)
billfish_add_module(checkpoint STATIC billfish_base)
target_link_libraries(billfish_checkpoint PRIVATE nlohmann_json::nlohmann_json)

billfish_add_module(cpu STATIC billfish_base)
set(isa_sources ${portable_sources})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  list(APPEND isa_sources ${x86_sources})
  target_compile_definitions(billfish_cpu PRIVATE BILLFISH_X86)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  list(APPEND isa_sources ${arm_sources})
  target_compile_definitions(billfish_cpu PRIVATE BILLFISH_ARM)
endif()
target_sources(billfish_cpu PRIVATE ${isa_sources})
set_source_files_properties(${isa_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# A compiler may fuse a multiply and an add in one loop and not in another, and a token's bits would then depend on
# its batch. Without traps, loops that round to e4m3 can be vectorised.
target_compile_options(billfish_cpu PRIVATE -ffp-contract=off -fno-trapping-math)

# These two leave the kernel tables and the CUDA runtime to the final link, where a test can supply the host model's.
billfish_add_module(ops OBJECT billfish_cpu billfish_reference)
billfish_add_module(entries OBJECT billfish_ops)

if(BILLFISH_CUDA)
  set(runtime_sources cuda/runtime/buffer.cpp cuda/runtime/runtime.cpp)
  billfish_add_module(runtime STATIC billfish_base CUDA::cudart_static)
  if(BILLFISH_AS_SM80)  # for runtime.cpp and launch.cuh
    target_compile_definitions(billfish_runtime
      PRIVATE BILLFISH_AS_SM80 INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:BILLFISH_AS_SM80>)
  endif()
else()
  set(runtime_sources cuda/runtime/buffer.cpp cuda/runtime/runtime_absent.cpp)
  billfish_add_module(runtime STATIC billfish_base)
endif()
billfish_add_module(tables STATIC billfish_runtime billfish_cpu)
target_sources(billfish_tables PRIVATE "$<IF:$<BOOL:${BILLFISH_CUDA}>,${gpu_layers_sources},${no_gpu_layers_sources}>")
list(JOIN BILLFISH_ARCHITECTURES "," architectures)
target_compile_definitions(billfish_tables PRIVATE BILLFISH_ARCHITECTURES=${architectures})
set_property(GLOBAL PROPERTY BILLFISH_TABLES_SOURCES ${tables_sources} ${gpu_layers_sources})

# A group of kernels that nvcc compiles for the same architectures. The host model reads the global properties.
function(billfish_add_kernels name)
  cmake_parse_arguments(group "" "" "PTX;SOURCES" ${ARGN})
  set_property(GLOBAL APPEND PROPERTY BILLFISH_KERNEL_GROUPS ${name})
  set_property(GLOBAL PROPERTY BILLFISH_KERNELS_${name} ${group_SOURCES})
  set(flags)
  if(BILLFISH_CUDA)
    billfish_code_flags(flags ${group_PTX})
  endif()
  list(LENGTH flags count)
  string(TOUPPER ${name} upper)
  target_compile_definitions(billfish_tables PRIVATE BILLFISH_${upper}_BUILT=$<BOOL:${count}>)
  if(count EQUAL 0)
    return()
  endif()
  set(${name}_sources ${group_SOURCES})
  if(BILLFISH_MERGE_KERNELS)  # CMake's own unity builds take CUDA only from 3.31
    list(TRANSFORM group_SOURCES REPLACE ".+" "#include \"\\0\"\n" OUTPUT_VARIABLE lines)
    string(JOIN "" text ${lines})
    set(${name}_sources ${CMAKE_CURRENT_BINARY_DIR}/${name}.cu)
    file(CONFIGURE OUTPUT ${${name}_sources} CONTENT "${text}")
  endif()
  billfish_add_module(${name} STATIC billfish_runtime)
  set_target_properties(billfish_${name} PROPERTIES CUDA_ARCHITECTURES OFF UNITY_BUILD OFF)
  target_compile_options(billfish_${name} PRIVATE ${flags})
  target_link_libraries(billfish_tables PUBLIC billfish_${name})
endfunction()

add_library(billfish SHARED ${library_sources})
add_library(billfish::billfish ALIAS billfish)
target_link_libraries(billfish PRIVATE nlohmann_json::nlohmann_json billfish_entries billfish_ops billfish_checkpoint
  billfish_tables)
target_include_directories(billfish PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_definitions(billfish PRIVATE BILLFISH_VERSION_TEXT="${PROJECT_VERSION}")
# The script also hides the C++ library's templates and the static CUDA runtime. Unloading the library would
# pull the code from under idle threads.
set(exports ${PROJECT_SOURCE_DIR}/src/api/exports.map)
target_link_options(billfish PRIVATE "LINKER:--version-script=${exports}" LINKER:-z,nodelete)
set_target_properties(billfish PROPERTIES LINK_DEPENDS ${exports})
# A wheel cannot hold links, and would have a copy for each name.
if(NOT SKBUILD)
  set_target_properties(billfish PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
endif()

if(BILLFISH_CUDA)
  find_path(BILLFISH_NVTX_DIR nvtx3/nvToolsExt.h PATHS ${CUDAToolkit_INCLUDE_DIRS} NO_DEFAULT_PATH)
  if(BILLFISH_NVTX_DIR)
    foreach(target billfish billfish_entries)
      target_compile_definitions(${target} PRIVATE BILLFISH_NVTX)
      target_include_directories(${target} SYSTEM PRIVATE ${BILLFISH_NVTX_DIR})
      target_link_libraries(${target} PRIVATE ${CMAKE_DL_LIBS})
    endforeach()
  endif()
endif()
