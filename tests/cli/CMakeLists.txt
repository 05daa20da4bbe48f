billfish_add_test(cli
  SOURCES commands_test.cpp doctor_test.cpp families_test.cpp parts_test.cpp program_fixture.cpp run_test.cpp
  USES billfish_cli tiny_model)
target_compile_definitions(cli_test PRIVATE BILLFISH_PROGRAM="$<TARGET_FILE:billfish_program>")
add_dependencies(cli_test billfish_program)

add_subdirectory(../producers producers)
