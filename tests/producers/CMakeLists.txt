add_test(NAME producers COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run.sh ${PROJECT_BINARY_DIR} test_producers test_saved)
# It starts well after the python test, which leaves torch and transformers compiled to bytecode.
set_tests_properties(producers PROPERTIES SKIP_RETURN_CODE 77 COST 50)

add_test(NAME families COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run.sh ${PROJECT_BINARY_DIR} test_families test_layouts)
set_tests_properties(families PROPERTIES SKIP_RETURN_CODE 77 COST 30)

add_test(NAME models COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run.sh ${PROJECT_BINARY_DIR} test_every_moe test_published)
set_tests_properties(models PROPERTIES SKIP_RETURN_CODE 77 COST 45)

add_test(NAME pretrained COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run.sh ${PROJECT_BINARY_DIR} test_pretrained)
set_tests_properties(pretrained PROPERTIES SKIP_RETURN_CODE 77 COST 100 ENVIRONMENT HF_HUB_OFFLINE=0)
