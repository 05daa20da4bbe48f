// For rows that are gathered from anywhere and then used both ways round, SM80 and later.
#pragma once

#include <cstdint>

namespace billfish::cuda::ptx {

// 16 bytes from address `from` + `offset`, or zeros without a read if `from` is negative. Unlike
// cp_async_zfill it does not prefetch, since the rest of the line may be another row's.
__device__ __forceinline__ void cp_async_or_zeros(uint32_t to, int64_t from, int offset) {
  asm volatile(
      "{ .reg .pred absent; setp.lt.s32 absent, %2, 0;\n"
      "cp.async.cg.shared.global [%0], [%1], 16, absent; }" ::"r"(to),
      "l"(from + offset), "r"(static_cast<int32_t>(from >> 32))
      : "memory");
}

__device__ __forceinline__ void cp_async_two_words(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(to), "l"(from) : "memory");
}

// ldmatrix_x4, with each matrix transposed.
__device__ __forceinline__ void ldmatrix_x4_trans(uint32_t (&fragments)[4], uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
               : "r"(row_address)
               : "memory");
}

// Transposes an 8x8 matrix of 16-bit values, of which lane l has pair l % 4 of row l / 4.
__device__ __forceinline__ uint32_t movmatrix(uint32_t pair) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
  return result;
}

// cp_async_gather, unless `row` is negative. The test is inside, so that no register is kept for its result.
__device__ __forceinline__ void cp_async_row(uint32_t to, const void* rows, int row, uint32_t stride,
                                             bool present) {
  asm volatile(
      "{ .reg .pred absent, wanted; .reg .b64 from; setp.eq.u32 absent, %4, 0; setp.ge.s32 wanted, %2, 0;\n"
      "mad.wide.u32 from, %2, %3, %1;\n"
      "@wanted cp.async.cg.shared.global.L2::128B [%0], [from], 16, absent; }" ::"r"(to),
      "l"(rows), "r"(row), "r"(stride), "r"(static_cast<uint32_t>(present))
      : "memory");
}

}  // namespace billfish::cuda::ptx
