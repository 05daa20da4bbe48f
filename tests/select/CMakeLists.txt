billfish_add_test(select SOURCES probe_test.cpp select_test.cpp
  USES billfish_select billfish_api_core billfish_cuda billfish_runtime)
billfish_add_test(select_model SOURCES host_model_test.cpp
  USES billfish_select billfish_api_core billfish_reference billfish_gpu_model)
