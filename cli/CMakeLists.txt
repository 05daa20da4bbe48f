add_library(billfish_cli STATIC
  check.cpp common.cpp comparison.cpp fit.cpp inspect.cpp inventory.cpp program.cpp run.cpp sample.cpp terminal.cpp
  bench/bench.cpp bench/cpu_ceilings.cpp bench/models.cpp bench/stopwatch.cpp bench/subject.cpp bench/workload.cpp
  doctor/calls.cpp doctor/doctor.cpp doctor/survey.cpp doctor/tiles.cpp doctor/trials.cpp)
target_include_directories(billfish_cli PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(billfish_cli
  PUBLIC billfish billfish_checkpoint billfish_reference billfish_runtime billfish_cpu OpenMP::OpenMP_CXX
  PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json)
# Optimising CLI11 would take longer than all the rest.
set_source_files_properties(program.cpp PROPERTIES COMPILE_OPTIONS -O0)
if(BILLFISH_CUDA)
  target_sources(billfish_cli PRIVATE bench/gpu_ceilings.cu)
  billfish_code_flags(flags 80 90 90a)
  set_target_properties(billfish_cli PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(billfish_cli PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
endif()

# The linker keeps the first copy of a template. With program.cpp's unoptimised std::string, JSON is read four times
# slower.
add_executable(billfish_program $<TARGET_OBJECTS:billfish_checkpoint> main.cpp)
target_link_libraries(billfish_program PRIVATE billfish_cli)
file(RELATIVE_PATH library_from_program ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(billfish_program PROPERTIES
  OUTPUT_NAME billfish INSTALL_RPATH "$ORIGIN/${library_from_program}")
install(TARGETS billfish_program)
