# The host model in the tests compiles these sources too.
set(host_sources
  backends.cpp prepare.cpp slab_backend.cpp sm80/backend.cpp sm80/plan.cpp sm89/backend.cpp
  sm90/backend.cpp sm90/plan.cpp sm120/backend.cpp)
set(small_kernels_sources
  combine.cu export.cu grouping.cu quantize.cu repack.cu router.cu widen.cu
  convert/quantize_blocks.cu convert/requantize.cu convert/scales.cu)
set(mma_sources
  sm80/gemm_fp8_bf16.cu sm80/gemm_fp8_f16.cu sm80/gemm_int8.cu sm80/gemm_mxfp4_bf16.cu sm80/gemm_mxfp4_f16.cu
  sm80/gemm_nvfp4_bf16.cu sm80/gemm_nvfp4_f16.cu sm80/gemm_plain.cu)
set(e4m3_mma_sources sm89/gemm_block.cu sm89/gemm_mxfp4.cu)
set(wgmma_sources sm90/gemm_block.cu sm90/gemm_exact.cu sm90/gemm_fp8.cu sm90/gemm_nvfp4.cu)
set(scaled_mma_sources sm120/gemm_block.cu sm120/gemm_mxfp4.cu)
set(BILLFISH_CUDA_HOST_SOURCES ${host_sources} PARENT_SCOPE)
set(BILLFISH_CUDA_KERNEL_SOURCES
  ${small_kernels_sources} ${mma_sources} ${e4m3_mma_sources} ${wgmma_sources} ${scaled_mma_sources} PARENT_SCOPE)

# Builds <name>_sources, and defines BILLFISH_<NAME>_BUILT. The other arguments are the versions of PTX that these
# kernels tell apart, in order. Each architecture is assembled from the last that suits it, or is left out: making
# PTX takes three quarters of the time.
function(billfish_add_kernels name)
  set(flags)
  foreach(architecture IN LISTS BILLFISH_ARCHITECTURES)
    set(flag)
    foreach(version IN LISTS ARGN)
      if(version STREQUAL "${architecture}a")
        set(flag --generate-code=arch=compute_${version},code=sm_${version})
      elseif(NOT version MATCHES "a$" AND version LESS_EQUAL architecture)
        set(flag --generate-code=arch=compute_${version},code=sm_${architecture})
      endif()
    endforeach()
    list(APPEND flags ${flag})
  endforeach()
  list(LENGTH flags count)
  string(TOUPPER ${name} upper)
  target_compile_definitions(billfish_cuda PRIVATE BILLFISH_${upper}_BUILT=$<BOOL:${count}>)
  if(count GREATER 0)
    billfish_add_room(${name} SOURCES ${${name}_sources} USES billfish_runtime)
    set_target_properties(billfish_${name} PROPERTIES CUDA_ARCHITECTURES OFF)
    target_compile_options(billfish_${name} PRIVATE ${flags})
    target_link_libraries(billfish_cuda PUBLIC billfish_${name})
  endif()
endfunction()

if(BILLFISH_CUDA)
  billfish_add_room(runtime SOURCES buffer.cpp runtime.cpp USES billfish_layer CUDA::cudart_static)
  billfish_add_room(cuda SOURCES ${host_sources} USES billfish_runtime)
  list(JOIN BILLFISH_ARCHITECTURES "," architectures)
  target_compile_definitions(billfish_cuda PRIVATE BILLFISH_ARCHITECTURES=${architectures})
  billfish_add_kernels(small_kernels 80 89 90)
  billfish_add_kernels(mma 80 90)
  billfish_add_kernels(e4m3_mma 89 90)
  billfish_add_kernels(wgmma 90a)
  billfish_add_kernels(scaled_mma 120a 121a)
else()
  billfish_add_room(runtime SOURCES buffer.cpp runtime_absent.cpp USES billfish_layer)
  billfish_add_room(cuda SOURCES backends_absent.cpp USES billfish_runtime)
endif()
