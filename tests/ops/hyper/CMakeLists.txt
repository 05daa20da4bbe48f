add_library(billfish_hyper_cases OBJECT hyper_cases.cpp)
target_link_libraries(billfish_hyper_cases PUBLIC billfish_reference billfish_test_main)
target_compile_options(billfish_hyper_cases PRIVATE -O1)

billfish_add_test(hyper GPU SOURCES arguments_test.cpp stream_cases.cpp ../../support/stream.cpp
  USES billfish_hyper_cases billfish billfish_runtime)

add_executable(hyper_model_test)
target_link_libraries(hyper_model_test PRIVATE
  billfish_hyper_cases billfish_entries billfish_ops billfish_model_abi_main)
billfish_add_batch(hyper_on_host_model_not_hardware hyper_model_test --labels=-cpu,-large LABELS hyper host-model)
