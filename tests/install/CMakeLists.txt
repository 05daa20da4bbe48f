add_test(NAME Install.OnlyTheCAbiIsExported COMMAND ${CMAKE_COMMAND}
  -DLIBRARY=$<TARGET_FILE:billfish> -DHEADERS=${PROJECT_SOURCE_DIR}/include/billfish
  -DNM=${CMAKE_NM} -DREADELF=${CMAKE_READELF} -P ${CMAKE_CURRENT_SOURCE_DIR}/exports.cmake)
add_test(NAME Install.AnotherProjectFindsAndUsesThePackage COMMAND ${CMAKE_COMMAND}
  -DBUILD=${PROJECT_BINARY_DIR} -DVERSION=${PROJECT_VERSION} -DGENERATOR=${CMAKE_GENERATOR}
  -DCC=${CMAKE_C_COMPILER} -DCXX=${CMAKE_CXX_COMPILER} -P ${CMAKE_CURRENT_SOURCE_DIR}/consume.cmake)

set(machine_code Install.HoldsMachineCodeForEveryTargetInUnder40MB)
set(targets ${BILLFISH_ARCHITECTURES})
if(BILLFISH_AS_SM80)
  set(machine_code Install.HoldsNoInstructionThatSm80Lacks)
  set(targets --as-sm80)
endif()
if(BILLFISH_CUDA)
  add_test(NAME ${machine_code} COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/machine_code.py
    $<TARGET_FILE:billfish> ${PROJECT_BINARY_DIR}/cuobjdump ${targets})
  set_tests_properties(${machine_code} PROPERTIES SKIP_RETURN_CODE 77 COST 10)
else()
  billfish_leave_out(${machine_code} "Billfish was built without CUDA")
endif()

if(CMAKE_CROSSCOMPILING OR sanitized)
  return()
endif()
set(checks AParentProjectKeepsItsSettings ADriverWithoutAToolkitIsAnError)
if(BILLFISH_CUDA)
  list(APPEND checks ANativeBuildIsForTheGpusThatArePresent)
endif()
foreach(check IN LISTS checks)
  add_test(NAME Configure.${check} COMMAND ${CMAKE_COMMAND}
    -DCHECK=${check} -DSOURCE=${PROJECT_SOURCE_DIR} -DWORK=${CMAKE_CURRENT_BINARY_DIR}/${check}
    -DGENERATOR=${CMAKE_GENERATOR} -DCC=${CMAKE_C_COMPILER} -DCXX=${CMAKE_CXX_COMPILER}
    -P ${CMAKE_CURRENT_SOURCE_DIR}/configure.cmake)
endforeach()

set(surface ${CMAKE_CURRENT_SOURCE_DIR}/surface)
set(with_torch ${PROJECT_SOURCE_DIR}/tests/producers/python.sh ${PROJECT_BINARY_DIR})
add_test(NAME Surface.TheCAbiIsKept COMMAND python3 -B ${surface}/check.py ${PROJECT_BINARY_DIR} c)
add_test(NAME Surface.TheCommandLineIsKept COMMAND python3 -B ${surface}/check.py ${PROJECT_BINARY_DIR} command_line)
add_test(NAME Surface.ThePythonNamesAreKept COMMAND ${with_torch} ${surface}/check.py ${PROJECT_BINARY_DIR} python)
add_test(NAME Surface.ABreakIsCaught COMMAND python3 -B ${surface}/test_check.py)
add_test(NAME Manual.ItsExamplesRun COMMAND ${with_torch} ${CMAKE_CURRENT_SOURCE_DIR}/manual/test_examples.py --buffer)
set_tests_properties(Manual.ItsExamplesRun PROPERTIES ENVIRONMENT CXX=${CMAKE_CXX_COMPILER})
# Like the producers' test, they start once the python test has compiled torch to bytecode.
set_tests_properties(Surface.ThePythonNamesAreKept Manual.ItsExamplesRun PROPERTIES SKIP_RETURN_CODE 77 COST 20)
