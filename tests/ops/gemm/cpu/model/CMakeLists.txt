# The library's own objects for these kernels stay in their archive, since the program already has their symbols.
set(isa ${PROJECT_SOURCE_DIR}/src/ops/gemm/cpu)
add_library(billfish_x86_model OBJECT ${isa}/avx512.cpp ${isa}/avx512_bf16.cpp ${isa}/amx.cpp tiles.cpp)
target_include_directories(billfish_x86_model BEFORE PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(billfish_x86_model SYSTEM PRIVATE ${BILLFISH_SIMDE_DIR})
target_link_libraries(billfish_x86_model PRIVATE billfish_base)
target_compile_options(billfish_x86_model PRIVATE -O1 -mavx2 -mfma -mf16c -ffp-contract=off -Wno-psabi)
set_target_properties(billfish_x86_model PROPERTIES UNITY_BUILD OFF)

add_executable(x86_model_test)
target_link_libraries(x86_model_test PRIVATE
  billfish_x86_model billfish_cpu_cases billfish_backend_cases billfish_ops billfish_tables)
# The cases that reach every loop of these kernels. The others differ only in code that all backends share.
billfish_add_batch(x86_model x86_model_test --labels=amx-loops,cpu-amx,-fp8,-gpu --labels=vnni-loops,cpu-avx512,-gpu
  --labels=avx512-loops,cpu-avx512,mxfp4,-fp8,-gpu --labels=avx512-loops,cpu-avx512-bf16,mxfp4,-fp8,-gpu
  --labels=avx512-loops,cpu-avx512-bf16,int4,-fp8,-gpu
  LABELS gemm moe)
