add_library(billfish_kv_cache_cases OBJECT compress_cases.cpp rig.cpp row_cases.cpp)
target_link_libraries(billfish_kv_cache_cases PUBLIC billfish_reference billfish_test_main)
target_compile_options(billfish_kv_cache_cases PRIVATE -O1)

billfish_add_test(kv_cache GPU SOURCES arguments_test.cpp stream_cases.cpp tasks_test.cpp ../../support/stream.cpp
  USES billfish_kv_cache_cases billfish billfish_runtime)

add_executable(kv_cache_model_test)
target_link_libraries(kv_cache_model_test PRIVATE
  billfish_kv_cache_cases billfish_entries billfish_ops billfish_model_abi_main)
billfish_add_batch(kv_cache_on_host_model_not_hardware kv_cache_model_test --labels=-cpu,-large
  LABELS kv_cache host-model)
