// The router, from hidden states to each token's experts and their weights: billfish_route.
#pragma once

#include "core/call.hpp"
#include "select/kernel.hpp"

namespace billfish {

struct RouteParams {
  Router router;
  Call call;
  RouterChoice choice;
};

namespace ops {
struct Route : select::Operation<RouteParams> {
  static constexpr const char* kName = "router";
  static std::span<const select::Kernel<Route>> kernels();
  static void samples(select::Samples<Params>& samples);
};
}  // namespace ops

namespace api {
// These take the caller's own arguments, and throw a Failure that names the field.
Router checked_router(Router router);  // fills in its defaults
size_t route_workspace_bytes(const Router& router, int64_t tokens);
void route(const Router& router, const Call& call, const RouterChoice& choice);
}  // namespace api

namespace cpu {
size_t route_workspace_bytes(const Router& router, int64_t tokens);
void route(const Router& router, const Call& call, const RouterChoice& choice);
}  // namespace cpu

namespace cuda::router {

inline constexpr int64_t kMaxFewTokens = 256;

struct TileShape {
  const char* name;
  int experts;
  int groups;  // of 8 tokens
  int unroll;  // blocks of 32 k in flight
};

// A few tokens need all of the weights in flight at once, on many multiprocessors. Many tokens need each load
// to serve several MMAs.
inline constexpr std::array kTiles{
    TileShape{"sm80/one_group", 4, 1, 16}, TileShape{"sm80/few_tokens", 16, 1, 8},
    TileShape{"sm80/32x32", 32, 4, 2},     TileShape{"sm80/many_tokens", 64, 4, 1},
    TileShape{"sm80/128x32", 128, 4, 6},   TileShape{"sm80/128x64", 128, 8, 6},
    TileShape{"sm80/128x128", 128, 16, 4}};

// From this one on, tiles go through shared memory.
inline constexpr size_t kFirstStagedTile = 4;

// The last tile has no registers left for an F32 weight's terms, so the one before it takes its place.
constexpr size_t last_tile(DType weight_dtype) {
  return kTiles.size() - (weight_dtype == BILLFISH_F32 ? 2 : 1);
}

void launch_router(const Stream& stream, size_t tile, const RouteParams& params);

}  // namespace cuda::router
}  // namespace billfish
