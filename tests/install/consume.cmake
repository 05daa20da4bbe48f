# Installs Billfish, moves the installation, and builds and runs another project against it.
cmake_minimum_required(VERSION 3.25)
include(${CMAKE_CURRENT_LIST_DIR}/run.cmake)

set(work ${BUILD}/tests/install/work)
file(REMOVE_RECURSE ${work})
run(${CMAKE_COMMAND} --install ${BUILD} --prefix ${work}/installed)
file(RENAME ${work}/installed "${work}/moved here")

run(${CMAKE_COMMAND} -S ${CMAKE_CURRENT_LIST_DIR}/consumer -B ${work}/consumer -G ${GENERATOR}
    "-DCMAKE_PREFIX_PATH=${work}/moved here" -DCMAKE_C_COMPILER=${CC} -DCMAKE_CXX_COMPILER=${CXX})
run(${CMAKE_COMMAND} --build ${work}/consumer)

# The loader reports every library that is looked for, so this also holds on a machine that has a driver.
run(${CMAKE_COMMAND} -E env LD_DEBUG=libs ${work}/consumer/from_c)
expect_equal("${output}" 42C0)  # 96 in bf16
if(NOT errors MATCHES "libbillfish" OR errors MATCHES "libcuda")
  message(FATAL_ERROR "a layer on the CPU must load Billfish and not the driver, but the loader says:\n${errors}")
endif()

run(${work}/consumer/quantize_from_c)
expect_equal("${output}" "7E 0.75, then 7A 1")

run(${work}/consumer/from_cpp)
expect_equal("${output}" "${VERSION}: 3 outputs; shape.k is 33, but must be a multiple of 32")

run("${work}/moved here/bin/billfish" --help)
