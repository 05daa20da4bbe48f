add_subdirectory(model)

billfish_add_test(slabs SOURCES slabs_test.cpp USES billfish_cli)
billfish_add_test(plan SOURCES plan_test.cpp USES billfish_gpu_model)

add_library(billfish_model_cases OBJECT model_test.cpp)
target_link_libraries(billfish_model_cases PRIVATE billfish_as_kernel billfish_layer GTest::gtest)

add_executable(host_model_test main.cpp prepare_test.cpp)
target_compile_options(host_model_test PRIVATE -O1)
target_link_libraries(host_model_test PRIVATE
  billfish_model_cases billfish_backend_cases billfish_api_core billfish_gpu_model)

# Block FP8 never reaches the wgmma kernel, so holding sm90 to a tile would only repeat its planned cases.
set(repeated "*/sm90_*_exact_block:*/sm90_*_fp8_block")
# Thousands of short cases, in a few processes.
set(shards 4)
foreach(number RANGE 1 ${shards})
  math(EXPR index "${number} - 1")
  set(name host_model_not_hardware_${number}_of_${shards})
  add_test(NAME ${name} COMMAND host_model_test --gtest_filter=-${repeated} --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "GTEST_TOTAL_SHARDS=${shards};GTEST_SHARD_INDEX=${index}")
endforeach()
