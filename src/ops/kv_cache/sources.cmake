list(APPEND reference_sources ops/kv_cache/reference.cpp ops/kv_cache/samples.cpp)
list(APPEND entries_sources ops/kv_cache/api.cpp)
list(APPEND library_sources ops/kv_cache/binding.cpp)
list(APPEND cpu_sources ops/kv_cache/cpu.cpp)
list(APPEND tables_sources ops/kv_cache/kernels.cpp)
set(kv_cache_ptx 80 90)
set(kv_cache_kernels
  ops/kv_cache/sm80_compress.cu ops/kv_cache/sm80_rotate_queries.cu ops/kv_cache/sm80_store_keys.cu)
