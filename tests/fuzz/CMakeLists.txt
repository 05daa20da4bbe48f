# The property tests use these too, so they are built even without libFuzzer.
add_library(fuzzed_readers STATIC readers.cpp)
target_link_libraries(fuzzed_readers PUBLIC tiny_model)
target_compile_options(fuzzed_readers PRIVATE -O0)

if(CMAKE_CXX_FLAGS MATCHES "fuzzer-no-link")
  add_executable(fuzz_readers main.cpp)
  target_link_libraries(fuzz_readers PRIVATE fuzzed_readers)
  target_link_options(fuzz_readers PRIVATE -fsanitize=fuzzer)
  # Coverage of the harness would only slow it.
  foreach(target fuzzed_readers fuzz_readers tiny_model billfish_reference)
    target_compile_options(${target} PRIVATE -fno-sanitize=fuzzer-no-link)
  endforeach()
endif()
