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

// `rows` + `row` * `stride`, in one IMAD.WIDE. From mad.wide in a loop, ptxas makes a product and two
// additions.
__device__ __forceinline__ const void* row_address(const void* rows, uint32_t row, uint32_t stride) {
  const void* address;
  asm("{ .reg .b32 low, high; mov.b64 {low, high}, %1;\n"
      "mad.lo.cc.u32 low, %2, %3, low; madc.hi.u32 high, %2, %3, high; mov.b64 %0, {low, high}; }"
      : "=l"(address)
      : "l"(rows), "r"(row), "r"(stride));
  return address;
}

// cp_async_zfill, unless `sign` is negative. The test is inside, so that no register is kept for its result.
__device__ __forceinline__ void cp_async_unless_negative(int sign, uint32_t to, const void* from,
                                                         bool present) {
  asm volatile(
      "{ .reg .pred absent, wanted; setp.eq.u32 absent, %3, 0; setp.ge.s32 wanted, %2, 0;\n"
      "@wanted cp.async.cg.shared.global.L2::128B [%0], [%1], 16, absent; }" ::"r"(to),
      "l"(from), "r"(sign), "r"(static_cast<uint32_t>(present))
      : "memory");
}

}  // namespace billfish::cuda::ptx
