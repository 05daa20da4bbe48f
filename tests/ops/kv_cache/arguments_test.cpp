// Wrong calls of billfish/kv_cache.h. Each is refused by name, before anything is written.
#include <billfish/kv_cache.h>

#include <algorithm>
#include <cmath>
#include <deque>

#include "support/errors.hpp"

namespace billfish::testing {
namespace {

class CacheArguments : public ::testing::Test {
 protected:
  static constexpr billfish_device kCpu{BILLFISH_CPU};

  // Zeros, and enough for any array of these calls.
  template <typename T = uint8_t>
  T* array() {
    return reinterpret_cast<T*>(arrays_.emplace_back(64 << 10).data());
  }

  template <typename Call>
  void expect_refusals(billfish_status (*entry)(const Call*), const Call& valid,
                       std::initializer_list<Fault<Call>> faults) {
    for (const auto& [spoil, message] : faults) {
      Call call = valid;
      spoil(call);
      EXPECT_TRUE(refused(entry(&call), message));
    }
    EXPECT_TRUE(refused(entry(nullptr), "call is null"));
    for (const auto& each : arrays_) EXPECT_EQ(std::ranges::max(each), 0);
    EXPECT_EQ(entry(&valid), BILLFISH_OK) << billfish_last_error();
  }

 private:
  std::deque<std::vector<uint8_t>> arrays_;
};

TEST_F(CacheArguments, OfStoreKeys) {
  using Call = billfish_store_keys_call;
  const Call valid{.struct_size = sizeof valid,
                   .device = kCpu,
                   .tokens = 1,
                   .eps = 1e-6F,
                   .key_norm_dtype = BILLFISH_F16,
                   .key_norm = array(),
                   .keys = array(),
                   .rotations = array<float>(),
                   .cache = {array(), 2, 2},
                   .slots = array<int32_t>(),
                   .latent_size = 64,
                   .latent_norm_dtype = BILLFISH_F32,
                   .latent_norm = array(),
                   .latent = array(),
                   .normed_latent = array()};
  expect_refusals<Call>(
      billfish_store_keys, valid,
      {{[](Call& call) { call.device = {}; }, "call.device.kind is AUTO"},
       {[](Call& call) { call.tokens = -1; }, "call.tokens is -1"},
       {[](Call& call) { call.eps = NAN; }, "call.eps is nan"},
       {[](Call& call) { call.key_norm_dtype = BILLFISH_E4M3; }, "call.key_norm_dtype is E4M3"},
       {[](Call& call) { call.keys = nullptr; }, "call.keys is null"},
       {[](Call& call) { call.keys_stride = 512; }, "call.keys_stride is 512, but a row takes 1024"},
       {[](Call& call) { call.cache.page_entries = 0; }, "call.cache.page_entries is 0"},
       {[](Call& call) { call.cache.page_stride = 1172; },
        "page_stride is 1172, but must be a multiple of 8"},
       {[](Call& call) { call.cache.data = call.normed_latent; },
        "call.normed_latent overlaps call.cache.data"},
       {[](Call& call) { call.extra_slots = call.slots; }, "call.extra_cache.page_entries is 0"},
       {[](Call& call) { call.latent_size = 2056; }, "call.latent_size is 2056"},
       {[](Call& call) { call.latent = call.normed_latent; }, "call.normed_latent overlaps call.latent"}});
  const Call empty{.struct_size = sizeof empty, .device = kCpu, .eps = 1};
  EXPECT_EQ(billfish_store_keys(&empty), BILLFISH_OK);
}

TEST_F(CacheArguments, OfRotateQueries) {
  using Call = billfish_rotate_queries_call;
  const Call valid{.struct_size = sizeof valid,
                   .device = kCpu,
                   .tokens = 2,
                   .eps = 1e-6F,
                   .heads = 2,
                   .queries = array(),
                   .rotations = array<float>(),
                   .rotated_queries = array(),
                   .index_heads = 2,
                   .index_weights_dtype = BILLFISH_F32,
                   .index_queries = array(),
                   .index_weights = array(),
                   .quantized_index_queries = array(),
                   .scaled_index_weights = array<float>()};
  expect_refusals<Call>(
      billfish_rotate_queries, valid,
      {{[](Call& call) { call.heads = 129; }, "call.heads is 129, but must be from 1 to 128"},
       {[](Call& call) { call.index_heads = 65; }, "call.index_heads is 65"},
       {[](Call& call) { call.rotations = nullptr; }, "call.rotations is null"},
       {[](Call& call) { call.queries_stride = 2049; }, "call.queries_stride is 2049"},
       {[](Call& call) { call.index_weights_dtype = BILLFISH_F16; }, "call.index_weights_dtype is F16"},
       {[](Call& call) { call.queries = call.rotated_queries; },
        "call.rotated_queries overlaps call.queries"},
       {[](Call& call) { call.scaled_index_weights = nullptr; }, "call.scaled_index_weights is null"}});
}

TEST_F(CacheArguments, OfCompress) {
  struct Call : billfish_compress_call {
    billfish_compressor own;
  };
  static constexpr std::array kStarts{0, 4};
  const Call valid{{.struct_size = sizeof(billfish_compress_call),
                    .device = kCpu,
                    .tokens = 4,
                    .sequences = 1,
                    .eps = 1e-6F,
                    .dtype = BILLFISH_F32,
                    .ratio = 4,
                    .query_starts = kStarts.data(),
                    .positions = array<int32_t>(),
                    .rotations = array<float>(),
                    .state_slots = array<int32_t>(),
                    .state_count = 1,
                    .table = array<int32_t>(),
                    .table_pages = 2},
                   {.struct_size = sizeof(billfish_compressor),
                    .values = array(),
                    .gates = array(),
                    .ape = array<float>(),
                    .norm = array(),
                    .norm_dtype = BILLFISH_BF16,
                    .state = array<float>(),
                    .cache = {array(), 1, 64}}};
  const auto compress = [](const Call* given) {
    if (given == nullptr) return billfish_compress(nullptr);
    billfish_compress_call call = *given;
    if (call.keys == nullptr) call.keys = &given->own;
    return billfish_compress(&call);
  };
  expect_refusals<Call>(
      compress, valid,
      {{[](Call& call) { call.ratio = 8; }, "call.ratio is 8, but must be 4 or 128"},
       {[](Call& call) { call.ratio = 128, call.index_keys = &call.own; }, "must be 4 for index keys"},
       {[](Call& call) { call.dtype = BILLFISH_F16; }, "call.dtype is F16"},
       {[](Call& call) { call.drafts = 129; }, "call.drafts is 129"},
       {[](Call& call) { call.query_starts = nullptr; }, "call.query_starts is null"},
       {[](Call& call) { call.table_stride = 4; }, "call.table_stride is 4, but a row takes 8"},
       {[](Call& call) { call.own.struct_size = 0; }, "call.keys.struct_size is 0"},
       {[](Call& call) { call.own.ape = nullptr; }, "call.keys.ape is null"},
       {[](Call& call) { call.own.state_stride = 4096; }, "call.keys.state_stride is 4096"},
       {[](Call& call) { call.own.gates = call.own.state; }, "call.keys.state overlaps call.keys.gates"},
       {[](Call& call) { call.index_keys = &call.own; }, "call.keys.state overlaps call.index_keys.state"}});
  EXPECT_TRUE(refused(billfish_compress(&valid), "call.keys and call.index_keys are both null"));
}

}  // namespace
}  // namespace billfish::testing
