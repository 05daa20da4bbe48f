include(GoogleTest)

# The GoogleTest program <name>_test, with each of its cases known to CTest.
function(billfish_add_test name)
  cmake_parse_arguments(test "" "" "SOURCES;USES" ${ARGN})
  add_executable(${name}_test ${test_SOURCES})
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name}_test PRIVATE billfish_settings ${test_USES} GTest::gmock_main)
  target_compile_options(${name}_test PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)
endfunction()

foreach(room format reference checkpoint cpu backends cuda quantize select api cli install python)
  add_subdirectory(${room})
endforeach()
