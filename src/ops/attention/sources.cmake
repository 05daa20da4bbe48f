list(APPEND reference_sources ops/attention/reference.cpp)
list(APPEND entries_sources ops/attention/api.cpp)
list(APPEND library_sources ops/attention/binding.cpp)
list(APPEND cpu_sources ops/attention/cpu.cpp)
# Every row goes through the same loops, so fused multiply-adds cannot make its bits depend on its batch.
set_source_files_properties(ops/attention/cpu.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
list(APPEND tables_sources ops/attention/kernels.cpp)
set(attention_ptx 80 90)
set(attention_kernels ops/attention/sm80/attention.cu)
