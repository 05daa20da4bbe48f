# The host model in the tests compiles these sources too.
set(host_sources
  backends.cpp prepare.cpp slab_backend.cpp sm80/backend.cpp sm80/plan.cpp sm90/backend.cpp sm90/plan.cpp)
set(kernel_sources
  combine.cu export.cu grouping.cu quantize.cu repack.cu router.cu
  convert/quantize_blocks.cu convert/requantize.cu convert/scales.cu
  sm80/gemm_fp8_bf16.cu sm80/gemm_fp8_f16.cu sm80/gemm_mxfp4_bf16.cu sm80/gemm_mxfp4_f16.cu
  sm80/gemm_nvfp4_bf16.cu sm80/gemm_nvfp4_f16.cu sm80/gemm_plain.cu)
set(wgmma_sources sm90/gemm_exact.cu sm90/gemm_fp8.cu sm90/gemm_nvfp4.cu)
set(BILLFISH_CUDA_HOST_SOURCES ${host_sources} PARENT_SCOPE)
set(BILLFISH_CUDA_KERNEL_SOURCES ${kernel_sources} ${wgmma_sources} PARENT_SCOPE)

if(BILLFISH_CUDA)
  billfish_add_room(runtime SOURCES buffer.cpp runtime.cpp USES billfish_layer CUDA::cudart_static)
  billfish_add_room(cuda SOURCES ${host_sources} ${kernel_sources} USES billfish_runtime)
  list(JOIN BILLFISH_ARCHITECTURES "," architectures)
  # Not for the kernels, since nvcc splits a definition at its commas.
  set_source_files_properties(slab_backend.cpp PROPERTIES COMPILE_DEFINITIONS BILLFISH_ARCHITECTURES=${architectures})
  target_compile_definitions(billfish_cuda PRIVATE BILLFISH_WGMMA_BUILT=$<BOOL:${BILLFISH_WGMMA}>)
  if(BILLFISH_WGMMA)
    billfish_add_room(wgmma SOURCES ${wgmma_sources} USES billfish_runtime)
    set_target_properties(billfish_wgmma PROPERTIES CUDA_ARCHITECTURES 90a-real)
    target_link_libraries(billfish_cuda PUBLIC billfish_wgmma)
  endif()
else()
  billfish_add_room(runtime SOURCES buffer.cpp runtime_absent.cpp USES billfish_layer)
  billfish_add_room(cuda SOURCES backends_absent.cpp USES billfish_runtime)
endif()
