// The host model of src/cuda/ptx/row_map.cuh. Its blocks run one after another, so its device has no pairs.
#pragma once

#include <cstdint>

#include "cuda/ptx/barrier.cuh"

namespace billfish::cuda::ptx {

struct RowMap {
  const uint8_t* first;
  uint64_t rows;
  uint64_t row_bytes;
  uint64_t stride;
  uint32_t box_rows;
};

inline RowMap map_rows(const void* first, uint64_t rows, uint64_t row_bytes, uint64_t stride,
                       uint32_t box_rows) {
  if ((reinterpret_cast<uintptr_t>(first) | stride) % 16 != 0) gpu_model::fault("mapped rows are misaligned");
  return {static_cast<const uint8_t*>(first), rows, row_bytes, stride, box_rows};
}

inline void prefetch_map(const RowMap& /*map*/) {}

inline void copy_box(uint32_t to, const RowMap& map, int row, int byte, uint32_t barrier) {
  alignas(16) static constexpr uint8_t kZeros[16] = {};
  if (to % 1024 != 0) gpu_model::fault("a box lands off the swizzle's period");
  for (uint32_t chunk = 0; chunk < map.box_rows * 8; ++chunk) {
    const uint64_t from_row = row + chunk / 8;
    const uint64_t from_byte = byte + chunk % 8 * 16;
    const bool inside = from_row < map.rows && from_byte < map.row_bytes;
    gpu_model::copy_bulk(to + (chunk ^ chunk / 8 % 8) * 16,
                         inside ? map.first + from_row * map.stride + from_byte : kZeros, 16);
  }
  gpu_model::update_barrier(barrier, 0, -int64_t{map.box_rows} * 128);
}

inline void synchronize_pair() { gpu_model::fault("the host model has no pairs of blocks"); }

inline void copy_box_to_pair(uint32_t /*to*/, const RowMap& /*map*/, int /*row*/, int /*byte*/,
                             uint32_t /*barrier*/) {
  synchronize_pair();
}

inline void arrive_in_cluster(uint32_t barrier, int block) {
  block == 0 ? arrive(barrier) : synchronize_pair();
}

}  // namespace billfish::cuda::ptx
