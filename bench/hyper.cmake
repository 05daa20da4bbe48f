add_executable(bench_hyper hyper.cpp)
target_link_libraries(bench_hyper PRIVATE billfish_cli billfish_reference)
target_compile_options(bench_hyper PRIVATE -O1)
