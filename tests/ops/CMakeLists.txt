add_subdirectory(quantize)
add_subdirectory(topk)
add_subdirectory(hyper)
add_subdirectory(kv_cache)
add_subdirectory(attention)
add_subdirectory(gemm/cpu)
billfish_add_test(plan SOURCES gemm/plan_test.cpp USES billfish_gpu_model)

# The programs below hold several ops' cases, so that the fixtures are compiled once.

# The cases of layers, for every backend. A program links them with billfish_ops, and with either billfish_tables
# or the host model.
add_library(billfish_backend_cases OBJECT
  ../support/examples.cpp ../support/harness.cpp ../support/pooled_layer.cpp ../support/rigs.cpp
  ../support/subjects.cpp ../support/uploads.cpp
  gemm/float_scales_cases.cpp
  gemm/header_cases.cpp gemm/linear_cases.cpp gemm/nvfp4_cases.cpp gemm/promotion_cases.cpp gemm/rounding_cases.cpp
  gemm/packing/export_cases.cpp gemm/packing/needs_cases.cpp gemm/packing/weights_cases.cpp
  moe/dispatch_cases.cpp moe/experts_cases.cpp moe/large_cases.cpp moe/option_cases.cpp
  router/router_cases.cpp
  dequantize/dequantize_cases.cpp)
target_link_libraries(billfish_backend_cases PUBLIC billfish_cpu billfish_reference billfish_test_main)
target_compile_options(billfish_backend_cases PRIVATE -O1)

# These cases need what the host model lacks: streams, threads, gigabytes, or the real allocators.
add_executable(backends_test
  ../support/green_context.cpp ../support/ledger.cpp ../support/standing_call.cpp ../support/stream.cpp
  gemm/packing/memory_cases.cpp moe/offset_cases.cpp moe/progress_cases.cpp moe/replay_cases.cpp)
target_compile_options(backends_test PRIVATE -O0)
target_link_options(backends_test PRIVATE LINKER:--wrap=aligned_alloc,--wrap=free,--wrap=cudaMalloc,--wrap=cudaFree)
target_link_libraries(backends_test PRIVATE billfish_backend_cases billfish_ops billfish_tables)
get_target_property(sources billfish_backend_cases SOURCES)
get_target_property(own_sources backends_test SOURCES)
billfish_folder_labels(ops ${sources} ${own_sources})
billfish_add_batches_by_op(backends ${ops})

# tests/cuda makes the program. Its thousands of short cases are the longest part of a run.
billfish_folder_labels(ops ${sources})
foreach(op IN LISTS ops)
  billfish_add_batch(${op}_on_host_model_not_hardware host_model_test --labels=${op},-repeat,-large
    LABELS ${op} host-model SHARDS 3)
endforeach()
list(JOIN ops ",-" others)
billfish_add_batch(host_model_itself host_model_test --labels=-${others} LABELS api cuda host-model)

# The cases of direct.h.
add_library(billfish_direct_cases OBJECT
  gemm/row_major/gemm_cases.cpp indexer/indexer_cases.cpp prenorm/prenorm_cases.cpp)
target_link_libraries(billfish_direct_cases PUBLIC billfish_reference billfish_test_main)
target_compile_options(billfish_direct_cases PRIVATE -O1)

add_executable(direct_test ../api/direct_arguments_test.cpp)
target_link_libraries(direct_test PRIVATE billfish_direct_cases billfish billfish_runtime)
target_compile_options(direct_test PRIVATE -O1)
get_target_property(sources billfish_direct_cases SOURCES)
billfish_folder_labels(ops ${sources})
billfish_add_batches_by_op(direct ${ops})
billfish_add_batch(direct_arguments direct_test --labels=api,-gpu LABELS api)

add_executable(direct_model_test)
target_link_libraries(direct_model_test PRIVATE
  billfish_direct_cases billfish_entries billfish_ops billfish_ops billfish_model_abi_main)
foreach(backend sm80 sm90)
  billfish_add_batch(direct_on_host_model_not_hardware_${backend}
    direct_model_test ${backend} --labels=${backend},-large LABELS ${ops} host-model)
endforeach()
