// The mma.sync kernels for INT4.
#include "formats/int4/dequant.cuh"
#include "ops/gemm/sm80/gemm.cuh"

namespace billfish::cuda::sm80 {

// On SM120, its tile of 16 tokens needs more registers than four CTAs would leave.
struct WideInt4Tiles {
  static constexpr auto kTiles = [] {
    std::array tiles = kF16Tiles;
    tiles[kSmallTiles.size() - 1].min_blocks = 3;
    return tiles;
  }();
};

template <DType kType>
void launch_wide_int4(const Stream& stream, size_t tile, const GemmArguments& gemm) {
  using Tiles = WideInt4Tiles;
  with_index<Tiles::kTiles.size()>(kernel_of_tile(Tiles::kTiles, tile), [&](auto index) {
    launch_tile<Tiles, decltype(index)::value, WideInt4Dequant<kType, 2>>(stream, gemm);
  });
}

template void launch_wide_int4<BILLFISH_BF16>(const Stream&, size_t, const GemmArguments&);
template void launch_wide_int4<BILLFISH_F16>(const Stream&, size_t, const GemmArguments&);
template void launch_gemm<BILLFISH_INT4, BILLFISH_BF16>(const Stream&, size_t, const GemmArguments&);
template void launch_gemm<BILLFISH_INT4, BILLFISH_F16>(const Stream&, size_t, const GemmArguments&);

}  // namespace billfish::cuda::sm80
