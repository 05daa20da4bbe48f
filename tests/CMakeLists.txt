# The folders mirror src, beside those that test the whole product. docs/testing.md describes the labels.
string(REGEX MATCH -fsanitize sanitized "${CMAKE_CXX_FLAGS}")  # the whole build, as by scripts/sanitize
set(left_out_status 77)  # kLeftOutStatus in support/gpu.hpp

# Sets `result` to the labels that the given sources' cases get from their folders, such as gemm or api.
function(billfish_folder_labels result)
  set(labels)
  foreach(source IN LISTS ARGN)
    file(REAL_PATH ${source} path)
    if(path MATCHES "^.*/tests/(ops/)?([^/]+)/.*(_test|_cases)[.]cpp$")
      list(APPEND labels ${CMAKE_MATCH_2})
    endif()
  endforeach()
  list(REMOVE_DUPLICATES labels)
  set(${result} ${labels} PARENT_SCOPE)
endfunction()

# billfish_add_batch(name command... [LABELS label...] [SHARDS count])
# A CTest test that runs many of a program's cases in one process, so that CUDA starts once and the references'
# results are reused. It leaves a report, from which scripts/count_tests.py counts each case.
function(billfish_add_batch name)
  cmake_parse_arguments(batch "" SHARDS LABELS ${ARGN})
  set(command ${batch_UNPARSED_ARGUMENTS})
  if(batch_SHARDS)
    foreach(number RANGE 1 ${batch_SHARDS})
      math(EXPR index "${number} - 1")
      billfish_add_batch(${name}_${number} ${command} LABELS ${batch_LABELS})
      set_tests_properties(${name}_${number} PROPERTIES
        COST 60 ENVIRONMENT "GTEST_TOTAL_SHARDS=${batch_SHARDS};GTEST_SHARD_INDEX=${index}")
    endforeach()
    return()
  endif()
  add_test(NAME ${name} COMMAND ${command} --gtest_brief=1 --gtest_output=xml:${PROJECT_BINARY_DIR}/batches/${name}.xml)
  # CTest starts tests in order of COST, which is roughly seconds, so that no long one is left to run alone.
  set_tests_properties(${name} PROPERTIES COST 30 LABELS "${batch_LABELS}" SKIP_RETURN_CODE ${left_out_status})
endfunction()

# <op>_<name>_on_cpu and <op>_<name>_on_gpu, for each of the given ops' cases in <name>_test.
function(billfish_add_batches_by_op name)
  foreach(op IN LISTS ARGN)
    billfish_add_batch(${op}_${name}_on_cpu ${name}_test --labels=${op},-gpu LABELS ${op})
    billfish_add_batch(${op}_${name}_on_gpu ${name}_test --labels=${op},gpu LABELS ${op} gpu)
  endforeach()
endfunction()

# billfish_add_test(name [GPU] SOURCES source... USES target...)
# The GoogleTest program <name>_test, as one batch. With GPU, the cases labelled gpu are a second one.
function(billfish_add_test name)
  cmake_parse_arguments(test GPU "" "SOURCES;USES" ${ARGN})
  add_executable(${name}_test ${test_SOURCES})
  target_link_libraries(${name}_test PRIVATE billfish_test_main ${test_USES})
  target_compile_options(${name}_test PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
  billfish_folder_labels(labels ${test_SOURCES})
  if(test_GPU)
    billfish_add_batch(${name} ${name}_test --labels=-gpu LABELS ${labels})
    billfish_add_batch(${name}_on_gpu ${name}_test --labels=gpu LABELS ${labels} gpu)
  else()
    billfish_add_batch(${name} ${name}_test LABELS ${labels})
  endif()
endfunction()

# Says in the summary that this build lacks a test.
function(billfish_leave_out name reason)
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo "Left out: ${name} (${reason})")
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "Left out")
endfunction()

foreach(folder support core cpu formats select ops cuda checkpoint api cli fuzz properties soak sanitized install scripts python
    engines)
  add_subdirectory(${folder})
endforeach()
