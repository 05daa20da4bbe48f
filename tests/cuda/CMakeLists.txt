add_subdirectory(model)

billfish_add_test(slabs SOURCES slabs_test.cpp USES billfish_cli)
# Planning needs no GPU, but only a CUDA build has the wgmma kernels to choose from.
billfish_add_test(plan SOURCES plan_test.cpp USES $<IF:$<BOOL:${BILLFISH_CUDA}>,billfish_cuda,billfish_gpu_model>)

add_library(billfish_model_cases OBJECT model_test.cpp)
target_link_libraries(billfish_model_cases PRIVATE billfish_as_kernel billfish_layer GTest::gtest)

add_executable(host_model_test main.cpp prepare_test.cpp)
target_compile_options(host_model_test PRIVATE -O1)
target_link_libraries(host_model_test PRIVATE
  billfish_model_cases billfish_backend_cases billfish_api_core billfish_gpu_model)

# Hundreds of short cases, in a few processes. The model has no wgmma.
set(shards 4)
foreach(number RANGE 1 ${shards})
  math(EXPR index "${number} - 1")
  set(name host_model_not_hardware_${number}_of_${shards})
  add_test(NAME ${name} COMMAND host_model_test --gtest_filter=-*/sm90* --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "GTEST_TOTAL_SHARDS=${shards};GTEST_SHARD_INDEX=${index}")
endforeach()
