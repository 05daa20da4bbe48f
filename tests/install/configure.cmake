# Configures Billfish anew in the folder WORK, and makes the check CHECK. The library is not compiled.
cmake_minimum_required(VERSION 3.25)
include(${CMAKE_CURRENT_LIST_DIR}/run.cmake)

file(REMOVE_RECURSE ${WORK})
set(configure ${CMAKE_COMMAND} -B ${WORK}/build -G ${GENERATOR} -DCMAKE_C_COMPILER=${CC} -DCMAKE_CXX_COMPILER=${CXX})

function(AParentProjectKeepsItsSettings)
  # These two compile only apart, without NDEBUG and before C++20.
  foreach(name one two)
    file(WRITE ${WORK}/parent/${name}.cpp
      "#ifdef NDEBUG\n#error the build type changed\n#endif\n"
      "static int concept() { return 1; }\nint ${name}() { return concept(); }\n")
  endforeach()
  foreach(module Cuda Dependencies Install)
    file(WRITE ${WORK}/parent/cmake/${module}.cmake "message(FATAL_ERROR \"the parent's module was included\")")
  endforeach()
  run(${configure} -S ${CMAKE_CURRENT_LIST_DIR}/parent -DFILES=${WORK}/parent -DSOURCE=${SOURCE}
      -DBILLFISH_WITH_CUDA=OFF)
  run(${CMAKE_COMMAND} --build ${WORK}/build --target engine)
  file(READ ${WORK}/build/billfish/cmake_install.cmake rules)
  if(rules MATCHES "doc/parent")
    message(FATAL_ERROR "Billfish's licence would replace the parent's")
  endif()
endfunction()

function(ADriverWithoutAToolkitIsAnError)
  file(WRITE ${WORK}/driver/libcuda.so.1 "")
  list(APPEND configure -S ${SOURCE} -DCMAKE_LIBRARY_PATH=${WORK}/driver -DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON)
  execute_process(COMMAND ${configure} RESULT_VARIABLE status OUTPUT_QUIET ERROR_VARIABLE errors)
  if(status EQUAL 0 OR NOT errors MATCHES "CUDAToolkit_ROOT.*CMAKE_ARGS=-DBILLFISH_WITH_CUDA=OFF")
    message(FATAL_ERROR "it must fail and say what to do, but gave ${status}:\n${errors}")
  endif()
  run(${configure} -DBILLFISH_WITH_CUDA=OFF)
endfunction()

function(ANativeBuildIsForTheGpusThatArePresent)
  file(WRITE ${WORK}/driver/libcuda.so.1 "")
  file(WRITE ${WORK}/driver/nvidia-smi "#!/bin/sh\nprintf '10.3\\n8.6\\n7.5\\n8.6\\n'")
  file(CHMOD ${WORK}/driver/nvidia-smi PERMISSIONS OWNER_READ OWNER_EXECUTE)
  set(ENV{PATH} ${WORK}/driver:$ENV{PATH})
  list(APPEND configure -S ${SOURCE} -DCMAKE_LIBRARY_PATH=${WORK}/driver)
  function(expect_code_for architectures)
    run(${configure} ${ARGN})
    if(NOT output MATCHES "machine code for SM ${architectures}(\n|$)")
      message(FATAL_ERROR "with ${ARGN} it must build for ${architectures}, but says:\n${output}")
    endif()
  endfunction()
  expect_code_for("86;100" -DBILLFISH_NATIVE=ON)
  expect_code_for("80;86;.*;121" -DBILLFISH_NATIVE=OFF)
  expect_code_for(90 -DBILLFISH_NATIVE=ON -DBILLFISH_ARCHITECTURES=90)
endfunction()

cmake_language(CALL ${CHECK})
