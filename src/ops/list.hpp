// Every op that has no layer. The probe, `doctor`, the tests of each kernel and the docs' table go through
// it. Folders are in the order in which they may include one another's op.hpp.
#pragma once

#include <tuple>

// clang-format off
#include "ops/quantize/op.hpp"
#include "ops/gemm/op.hpp"
#include "ops/moe/op.hpp"
#include "ops/router/op.hpp"
#include "ops/prenorm/op.hpp"
#include "ops/indexer/op.hpp"
#include "ops/topk/op.hpp"
#include "ops/hyper/op.hpp"
#include "ops/kv_cache/op.hpp"
#include "ops/attention/op.hpp"
#include "ops/dequantize/op.hpp"
#include "ops/gating/op.hpp"
// clang-format on

namespace billfish::ops {

// Gemm is not among them. Its weights are prepared, so layers probe it, with the rest of their steps.
using All = std::tuple<Quantize, Requantize, ConvertScales, RowMajorGemm, Route, Prenorm, Indexer, Topk,
                       Hyper, StoreKeys, RotateQueries, Compress, SparseAttention, Dequantize, ApplyGating>;

// Calls `body` with a value of each op's type.
template <typename Body>
void for_each_op(const Body& body) {
  std::apply([&](auto... op) { (body(op), ...); }, All{});
}

}  // namespace billfish::ops
