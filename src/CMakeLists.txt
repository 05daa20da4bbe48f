# The build list. Sources are grouped by how they are compiled or linked; cmake/Library.cmake makes the targets.

set(base_sources
  core/boundary.cpp core/gpus.cpp
  cpu/system.cpp cpu/thread_group.cpp cpu/threads.cpp
  formats/activation.cpp formats/table.cpp formats/weight_faults.cpp)

# The float64 references, and random data for them.
set(reference_sources
  formats/random_weights.cpp formats/reference.cpp
  ops/quantize/reference.cpp
  ops/gemm/reference.cpp ops/gemm/row_major/reference.cpp
  ops/moe/reference.cpp
  ops/router/reference.cpp
  ops/prenorm/reference.cpp
  ops/indexer/reference.cpp
  ops/topk/reference.cpp
  ops/hyper/reference.cpp
  ops/kv_cache/reference.cpp ops/kv_cache/samples.cpp
  ops/attention/reference.cpp
  ops/dequantize/reference.cpp
  ops/gating/reference.cpp)

# Selection and layers. The router is here since tests of layers link it.
set(ops_sources
  select/probe.cpp select/select.cpp
  ops/moe/known_answer.cpp ops/moe/machine.cpp
  ops/router/api.cpp
  api/checks.cpp api/dequantize.cpp api/layer.cpp api/preparation.cpp api/storage.cpp)

# The C entries that take no layer.
set(entries_sources
  ops/quantize/api.cpp
  ops/gemm/row_major/api.cpp
  ops/prenorm/api.cpp
  ops/indexer/api.cpp
  ops/topk/api.cpp
  ops/hyper/api.cpp
  ops/kv_cache/api.cpp
  ops/attention/api.cpp
  ops/dequantize/api.cpp
  ops/gating/api.cpp)

set(checkpoint_sources
  checkpoint/checkpoint.cpp checkpoint/config.cpp checkpoint/copies.cpp checkpoint/dense_layers.cpp
  checkpoint/family.cpp checkpoint/file.cpp checkpoint/find_moe.cpp checkpoint/json.cpp checkpoint/layers.cpp
  checkpoint/layout.cpp checkpoint/model_files.cpp checkpoint/quantization.cpp checkpoint/read_moe.cpp
  checkpoint/safetensors.cpp checkpoint/settings.cpp checkpoint/share.cpp checkpoint/stored_matrix.cpp
  checkpoint/tensor_store.cpp checkpoint/unfinished.cpp checkpoint/weight.cpp)

# The C entries that take a layer or a checkpoint, and the Python package's bindings, which register themselves and
# so are linked as objects.
set(library_sources
  core/tensor_binding.cpp
  ops/quantize/binding.cpp
  ops/gemm/row_major/binding.cpp
  ops/router/binding.cpp
  ops/prenorm/binding.cpp
  ops/indexer/binding.cpp
  ops/topk/binding.cpp
  ops/hyper/binding.cpp
  ops/kv_cache/binding.cpp
  ops/attention/binding.cpp
  ops/dequantize/binding.cpp
  ops/gating/binding.cpp
  api/abi.cpp api/binding.cpp)

# ---- CPU kernels ----

set(cpu_sources
  ops/quantize/cpu.cpp
  ops/gemm/cpu/panels.cpp ops/gemm/cpu/product.cpp
  ops/gemm/row_major/cpu.cpp
  ops/moe/cpu.cpp
  ops/router/cpu.cpp
  ops/prenorm/cpu.cpp
  ops/indexer/cpu.cpp
  ops/topk/cpu.cpp
  ops/hyper/cpu.cpp
  ops/kv_cache/cpu.cpp
  ops/attention/cpu.cpp
  ops/dequantize/cpu.cpp
  ops/gating/cpu.cpp)
# Every row goes through the same loops, so fused multiply-adds cannot make its bits depend on its batch.
set_source_files_properties(ops/attention/cpu.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)

# Each compiles ops/gemm/cpu/loops for one instruction set.
set(portable_sources ops/gemm/cpu/portable.cpp)
set(x86_sources
  cpu/features.cpp
  ops/gemm/cpu/amx.cpp ops/gemm/cpu/avx2.cpp ops/gemm/cpu/avx512.cpp ops/gemm/cpu/avx512_bf16.cpp)
set(arm_sources ops/gemm/cpu/neon.cpp)

# ---- GPU kernels ----

# Kernel tables and planners. They depend on which groups below are built, so the host model compiles its own copy.
set(tables_sources
  select/family.cpp
  ops/quantize/kernels.cpp
  ops/gemm/kernels.cpp ops/gemm/sm80/cost.cpp ops/gemm/row_major/kernels.cpp
  ops/router/kernels.cpp
  ops/prenorm/kernels.cpp
  ops/indexer/kernels.cpp
  ops/topk/kernels.cpp
  ops/hyper/kernels.cpp
  ops/kv_cache/kernels.cpp
  ops/attention/kernels.cpp
  ops/dequantize/kernels.cpp
  ops/gating/kernels.cpp)
# Layers launch some kernels that are in no table, so a build without CUDA has a stand-in for these.
set(gpu_layers_sources ops/gemm/packing/prepare.cpp ops/moe/gpu.cpp ops/moe/gpu_backend.cpp)
set(no_gpu_layers_sources ops/moe/gpu_absent.cpp)

include(../cmake/Library.cmake)

# formats/dequants.cuh includes every format's dequant, for a kernel that takes them all.
file(GLOB dequants CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} formats/*/dequant.cuh)
list(TRANSFORM dequants REPLACE ".+" "#include \"\\0\"\n")
string(JOIN "" text ${dequants})
file(CONFIGURE OUTPUT formats/dequants.cuh CONTENT "${text}")

# PTX lists the versions that a group's code tells apart. Each group defines BILLFISH_<NAME>_BUILT for the tables.
billfish_add_kernels(quantize PTX 80 89 90 SOURCES
  ops/quantize/activations.cu
  ops/quantize/sm80_quantize.cu ops/quantize/sm80_requantize.cu ops/quantize/sm80_scales.cu)
billfish_add_kernels(small PTX 80 90 SOURCES
  ops/gemm/activate.cu ops/gemm/combine.cu ops/gemm/packing/pack.cu ops/gemm/packing/unpack.cu
  ops/moe/sort.cu
  ops/router/sm80.cu ops/router/sm80_staged.cu
  ops/topk/sm80.cu)
billfish_add_kernels(row_major PTX 80 90 SOURCES
  ops/gemm/row_major/sm80/gemm.cu ops/gemm/row_major/sm80/widen_input.cu ops/gemm/row_major/zero_padding.cu
  ops/prenorm/sm80.cu
  ops/indexer/sm80.cu)
billfish_add_kernels(hyper PTX 80 90 SOURCES
  ops/hyper/sm80.cu ops/hyper/sm80_direct.cu ops/hyper/sm80_staged.cu ops/hyper/sm80_collapse.cu)
billfish_add_kernels(kv_cache PTX 80 90 SOURCES
  ops/kv_cache/sm80_compress.cu ops/kv_cache/sm80_rotate_queries.cu ops/kv_cache/sm80_store_keys.cu)
billfish_add_kernels(attention PTX 80 90 SOURCES ops/attention/sm80/attention.cu)
billfish_add_kernels(training PTX 80 90 SOURCES ops/dequantize/sm80.cu ops/gating/sm80.cu)
billfish_add_kernels(mma PTX 80 90 SOURCES
  ops/gemm/sm80/add_splits.cu
  ops/gemm/sm80/gemm_bf16.cu ops/gemm/sm80/gemm_f16.cu ops/gemm/sm80/gemm_int8.cu ops/gemm/sm80/skinny.cu
  ops/gemm/sm80/gemm_int4.cu ops/gemm/sm80/gemm_mxfp8.cu)
billfish_add_kernels(e4m3_mma PTX 89 90 SOURCES ops/gemm/sm89/gemm.cu)
billfish_add_kernels(wgmma PTX 90a SOURCES
  ops/gemm/sm90/dense/gemm.cu
  ops/gemm/row_major/sm90/fp8.cu ops/indexer/sm90.cu ops/gemm/row_major/sm90/rescaling.cu
  ops/gemm/row_major/sm90/mxfp4.cu
  ops/gemm/sm90/gemm_a16.cu ops/gemm/sm90/gemm_a8.cu ops/gemm/sm90/gemm_int4.cu ops/gemm/sm90/gemm_mxfp8.cu)
billfish_add_kernels(scaled_mma PTX 120f SOURCES ops/gemm/sm120/gemm.cu)
