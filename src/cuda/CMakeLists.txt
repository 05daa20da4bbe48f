# The host model in the tests compiles these sources too.
set(host_sources
  backends.cpp prepare.cpp slab_backend.cpp sm80/backend.cpp sm80/plan.cpp sm89/backend.cpp
  sm90/backend.cpp sm90/plan.cpp sm120/backend.cpp)
set(kernel_sources
  combine.cu export.cu grouping.cu quantize.cu repack.cu router.cu
  convert/quantize_blocks.cu convert/requantize.cu convert/scales.cu
  sm80/gemm_fp8_bf16.cu sm80/gemm_fp8_f16.cu sm80/gemm_mxfp4_bf16.cu sm80/gemm_mxfp4_f16.cu
  sm80/gemm_int8.cu sm80/gemm_nvfp4_bf16.cu sm80/gemm_nvfp4_f16.cu sm80/gemm_plain.cu)
set(e4m3_mma_sources sm89/gemm_block.cu sm89/gemm_mxfp4.cu)
set(wgmma_sources sm90/gemm_block.cu sm90/gemm_exact.cu sm90/gemm_fp8.cu sm90/gemm_nvfp4.cu)
set(scaled_mma_sources sm120/gemm_block.cu sm120/gemm_mxfp4.cu)
set(BILLFISH_CUDA_HOST_SOURCES ${host_sources} PARENT_SCOPE)
set(BILLFISH_CUDA_KERNEL_SOURCES ${kernel_sources} ${e4m3_mma_sources} ${wgmma_sources} ${scaled_mma_sources}
  PARENT_SCOPE)

# Kernels that only some architectures can run. Defines BILLFISH_<NAME>_BUILT.
function(billfish_add_special_kernels name architectures)
  string(TOUPPER ${name} upper)
  list(LENGTH architectures count)
  target_compile_definitions(billfish_cuda PRIVATE BILLFISH_${upper}_BUILT=$<BOOL:${count}>)
  if(count GREATER 0)
    billfish_add_room(${name} SOURCES ${${name}_sources} USES billfish_runtime)
    set_target_properties(billfish_${name} PROPERTIES CUDA_ARCHITECTURES "${architectures}")
    target_link_libraries(billfish_cuda PUBLIC billfish_${name})
  endif()
endfunction()

if(BILLFISH_CUDA)
  billfish_add_room(runtime SOURCES buffer.cpp runtime.cpp USES billfish_layer CUDA::cudart_static)
  billfish_add_room(cuda SOURCES ${host_sources} ${kernel_sources} USES billfish_runtime)
  list(JOIN BILLFISH_ARCHITECTURES "," architectures)
  # Not for the kernels, since nvcc splits a definition at its commas.
  set_source_files_properties(slab_backend.cpp PROPERTIES COMPILE_DEFINITIONS BILLFISH_ARCHITECTURES=${architectures})
  set(special ${CMAKE_CUDA_ARCHITECTURES})
  list(FILTER special EXCLUDE REGEX "^8[0-8]-")
  billfish_add_special_kernels(e4m3_mma "${special}")
  set(hopper ${special})
  list(FILTER hopper INCLUDE REGEX "^90a-")
  billfish_add_special_kernels(wgmma "${hopper}")
  list(FILTER special INCLUDE REGEX "^12[01]-")
  list(TRANSFORM special REPLACE "-real" "a-real")
  billfish_add_special_kernels(scaled_mma "${special}")
else()
  billfish_add_room(runtime SOURCES buffer.cpp runtime_absent.cpp USES billfish_layer)
  billfish_add_room(cuda SOURCES backends_absent.cpp USES billfish_runtime)
endif()
