target_sources(billfish_cli PRIVATE
  bench.cpp cpu_ceilings.cpp models.cpp multipliers.cpp stopwatch.cpp subject.cpp workload.cpp)
target_link_libraries(billfish_cli PUBLIC billfish_cpu billfish_reference billfish_runtime OpenMP::OpenMP_CXX)
if(BILLFISH_CUDA)
  target_sources(billfish_cli PRIVATE gpu_ceilings.cu)
  billfish_code_flags(flags 80 90 90a)
  set_target_properties(billfish_cli PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(billfish_cli PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
endif()
