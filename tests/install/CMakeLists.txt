add_test(NAME Install.OnlyTheCAbiIsExported COMMAND ${CMAKE_COMMAND}
  -DLIBRARY=$<TARGET_FILE:billfish> -DHEADERS=${PROJECT_SOURCE_DIR}/include/billfish
  -DNM=${CMAKE_NM} -DREADELF=${CMAKE_READELF} -P ${CMAKE_CURRENT_SOURCE_DIR}/exports.cmake)
add_test(NAME Install.AnotherProjectFindsAndUsesThePackage COMMAND ${CMAKE_COMMAND}
  -DBUILD=${PROJECT_BINARY_DIR} -DVERSION=${PROJECT_VERSION} -DGENERATOR=${CMAKE_GENERATOR}
  -DCC=${CMAKE_C_COMPILER} -DCXX=${CMAKE_CXX_COMPILER} -P ${CMAKE_CURRENT_SOURCE_DIR}/consume.cmake)

set(machine_code Install.HoldsMachineCodeForEveryTargetInUnder40MB)
if(BILLFISH_CUDA)
  add_test(NAME ${machine_code} COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/machine_code.py
    $<TARGET_FILE:billfish> ${PROJECT_BINARY_DIR}/cuobjdump ${BILLFISH_ARCHITECTURES})
  set_tests_properties(${machine_code} PROPERTIES SKIP_RETURN_CODE 77)
else()
  # So that it is counted as skipped.
  add_test(NAME ${machine_code} COMMAND ${CMAKE_COMMAND} -E false)
  set_tests_properties(${machine_code} PROPERTIES DISABLED ON)
endif()
