# Another project, which knows Billfish only as an installed package.
cmake_minimum_required(VERSION 3.16)
project(consumer LANGUAGES C CXX)

find_package(billfish 0.1 REQUIRED)

set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON)  # or warnings in the headers would be hidden
add_compile_options(-Wall -Wextra -Wpedantic -Wconversion -Werror)

add_executable(from_c from_c.c)
target_link_libraries(from_c PRIVATE billfish::billfish)
add_executable(quantize_from_c quantize_from_c.c)
target_link_libraries(quantize_from_c PRIVATE billfish::billfish)
add_executable(from_cpp from_cpp.cpp)
target_link_libraries(from_cpp PRIVATE billfish::billfish)
