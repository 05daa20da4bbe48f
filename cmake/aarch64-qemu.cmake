# A toolchain file: builds for 64-bit Arm on Debian, and runs the tests under qemu-user. docs/cpu.md has the commands.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu)
set(BILLFISH_WITH_CUDA OFF CACHE STRING "")

# The host's packages serve: only fmt's headers are used, and GoogleTest's package comes with its sources.
set(fmt_DIR /usr/lib/${CMAKE_HOST_SYSTEM_PROCESSOR}-linux-gnu/cmake/fmt CACHE PATH "")
set(FETCHCONTENT_SOURCE_DIR_GTEST /usr/src/googletest CACHE PATH "")
set(CMAKE_DISABLE_FIND_PACKAGE_GTest ON)
