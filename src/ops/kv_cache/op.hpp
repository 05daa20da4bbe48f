// The three calls of billfish/kv_cache.h. Their params are checked, with no stride left at 0.
#pragma once

#include <billfish/kv_cache.h>

#include "formats/kv_cache.hpp"
#include "select/kernel.hpp"

namespace billfish {

struct StoreKeysParams : billfish_store_keys_call {
  static constexpr int kMaxLatent = 2048;
};

struct RotateQueriesParams : billfish_rotate_queries_call {
  static constexpr int kMaxHeads = 128;
  static constexpr int kMaxIndexHeads = 64;
};

struct CompressParams : billfish_compress_call {
  static constexpr int kIndexedRatio = 4;
  static constexpr int kDenseRatio = 128;
  static constexpr int kMaxDrafts = 128;
  static constexpr int kMaxPosition = (1 << 30) - 1;

  // How many groups of `ratio` tokens an entry pools.
  static BILLFISH_HOST_DEVICE constexpr int overlap_of(int64_t ratio) {
    return ratio == kIndexedRatio ? 2 : 1;
  }

  // Copies of what `keys` and `index_keys` point to, which a GPU cannot read. An absent one has no `ape`.
  billfish_compressor key_compressor;
  billfish_compressor index_compressor;
};

namespace ops {

struct StoreKeys : select::Operation<StoreKeysParams> {
  static constexpr const char* kName = "store_keys";
  static std::span<const select::Kernel<StoreKeys>> kernels();
  static void samples(select::Samples<Params>& samples);
};

struct RotateQueries : select::Operation<RotateQueriesParams> {
  static constexpr const char* kName = "rotate_queries";
  static std::span<const select::Kernel<RotateQueries>> kernels();
  static void samples(select::Samples<Params>& samples);
};

struct Compress : select::Operation<CompressParams> {
  static constexpr const char* kName = "compress";
  static std::span<const select::Kernel<Compress>> kernels();
  static void samples(select::Samples<Params>& samples);
};

}  // namespace ops

namespace cpu {
void run_store_keys(const StoreKeysParams& params);
void run_rotate_queries(const RotateQueriesParams& params);
void run_compress(const CompressParams& params);
}  // namespace cpu

namespace cuda {
void launch_store_keys(const Stream& stream, size_t tile, const StoreKeysParams& params);
void launch_rotate_queries(const Stream& stream, size_t tile, const RotateQueriesParams& params);
void launch_compress(const Stream& stream, size_t tile, const CompressParams& params);
}  // namespace cuda

}  // namespace billfish
