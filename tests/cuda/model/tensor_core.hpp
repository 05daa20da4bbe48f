// The MMAs. Each rounds its sums once, to nearest. A tensor core keeps fewer bits, most of all for e4m3.
#pragma once

#include <cstdint>

#include "format/dtype.hpp"

namespace billfish::gpu_model {

// m16n8k16
void mma(DType type, float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);

// One lane's operands. Each warp multiplies its own 16 rows, and never meets the others of its warpgroup.
struct Wgmma {
  bool e4m3;  // or else bf16
  int width;
  float* sums;
  const uint32_t* a;
  uint32_t b_address;  // rows of 128 bytes, in the 128-byte swizzle
};

// It reads its operands, and writes its sums, only at the wait that covers it.
void start_wgmma(const Wgmma& wgmma);
void commit_wgmmas();
void wait_wgmmas(int pending_groups);
bool is_any_wgmma_in_flight();

}  // namespace billfish::gpu_model
