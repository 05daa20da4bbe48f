add_test(NAME producers COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run.sh ${PROJECT_BINARY_DIR})
set_tests_properties(producers PROPERTIES SKIP_RETURN_CODE 77)
