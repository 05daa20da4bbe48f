# The library exports the functions of its C headers, the Python package's one entry and nothing else.
# It needs no library of CUDA's.
cmake_minimum_required(VERSION 3.25)
include(${CMAKE_CURRENT_LIST_DIR}/run.cmake)

file(GLOB paths ${HEADERS}/*.h)
foreach(path IN LISTS paths)
  file(READ ${path} text)
  string(APPEND header "${text}")
endforeach()
string(REGEX MATCHALL "\nBILLFISH_API [^(]+" declared "${header}")
list(TRANSFORM declared REPLACE ".*[ \n]" "")
list(APPEND declared billfish_python_1)
list(SORT declared)

run(${NM} --dynamic --defined-only --format=posix ${LIBRARY})
string(REGEX REPLACE " [^\n]*" "" output "${output}")
string(REPLACE "\n" ";" exported "${output}")
list(SORT exported)
expect_equal("${exported}" "${declared}")

run(${READELF} --dynamic ${LIBRARY})
string(REGEX MATCHALL "NEEDED[^\n]*" needed "${output}")
if(NOT needed MATCHES "libc\\.so" OR needed MATCHES "lib(cu|nv)")
  message(FATAL_ERROR "the library must need libc and nothing of CUDA's, but has: ${needed}")
endif()
