add_library(billfish_attention_cases OBJECT attention_cases.cpp)
target_link_libraries(billfish_attention_cases PUBLIC billfish_reference billfish_test_main)
target_compile_options(billfish_attention_cases PRIVATE -O1)

billfish_add_test(attention GPU SOURCES arguments_test.cpp stream_cases.cpp ../../support/stream.cpp
  USES billfish_attention_cases billfish billfish_runtime)

add_executable(attention_model_test plan_test.cpp)
target_link_libraries(attention_model_test PRIVATE
  billfish_attention_cases billfish_entries billfish_ops billfish_model_abi_main)
billfish_add_batch(attention_on_host_model_not_hardware attention_model_test --labels=-cpu,-large
  LABELS attention host-model)
