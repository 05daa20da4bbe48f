// Copies of whole boxes of rows by the tensor memory accelerator, and pairs of blocks that share them. SM90
// and later.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <cstdint>

#include "cuda/check.hpp"

namespace billfish::cuda::ptx {

using RowMap = CUtensorMap;

// Of rows of bytes, aligned to 16. A box is 128 bytes of `box_rows` rows, and lands in the 128-byte swizzle.
// What lies outside the rows reads as zeros.
inline RowMap map_rows(const void* first, uint64_t rows, uint64_t row_bytes, uint64_t stride,
                       uint32_t box_rows) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "finding the driver's tensor maps");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint64_t extents[] = {row_bytes, rows};
  const cuuint64_t strides[] = {stride};
  const cuuint32_t box[] = {128, box_rows};
  const cuuint32_t steps[] = {1, 1};
  RowMap map{};
  if (encode == nullptr ||
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, const_cast<void*>(first), extents, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    check(cudaErrorInvalidValue, "describing rows as a tensor map");
  }
  return map;
}

__device__ __forceinline__ void prefetch_map(const RowMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// `barrier` counts the whole box's bytes.
__device__ __forceinline__ void copy_box(uint32_t to, const RowMap& map, int row, int byte,
                                         uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], "
      "[%4];" ::"r"(to),
      "l"(&map), "r"(byte), "r"(row), "r"(barrier)
      : "memory");
}

// The same, to the same places in both blocks of a pair.
__device__ __forceinline__ void copy_box_to_pair(uint32_t to, const RowMap& map, int row, int byte,
                                                 uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], "
      "[%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(byte), "r"(row), "r"(barrier), "h"(uint16_t{3})
      : "memory");
}

// At the same barrier in a block of the cluster. A block that has no partner is block 0.
__device__ __forceinline__ void arrive_in_cluster(uint32_t barrier, int block) {
  asm volatile(
      "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(barrier),
      "r"(block)
      : "memory");
}

// All threads of both blocks meet, after which each block's barriers are known to the other.
__device__ __forceinline__ void synchronize_pair() {
  asm volatile(
      "fence.mbarrier_init.release.cluster;\n"
      "barrier.cluster.arrive.relaxed.aligned;\n"
      "barrier.cluster.wait.aligned;" ::
          : "memory");
}

}  // namespace billfish::cuda::ptx
