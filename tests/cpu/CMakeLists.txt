billfish_add_test(cpu SOURCES cpu_test.cpp
  USES billfish_api_core billfish_cuda billfish_runtime billfish_reference)
