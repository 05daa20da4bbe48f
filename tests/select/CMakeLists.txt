billfish_add_test(select GPU SOURCES operations_test.cpp probe_test.cpp select_test.cpp
  USES billfish_ops billfish_checkpoint billfish_tables)
billfish_add_test(select_model
  SOURCES data_sheets_test.cpp host_model_test.cpp operations_model_test.cpp ${PROJECT_SOURCE_DIR}/cli/doctor/calls.cpp
  USES billfish_entries billfish_ops billfish_reference billfish_gpu_model)
target_include_directories(select_model_test PRIVATE ${PROJECT_SOURCE_DIR}/cli)
target_compile_definitions(select_model_test PRIVATE BILLFISH_DOCS="${PROJECT_SOURCE_DIR}/docs")
