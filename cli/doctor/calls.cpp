#include "doctor/calls.hpp"

#include <billfish/attention.h>
#include <billfish/direct.h>
#include <billfish/hyper.h>
#include <billfish/topk.h>
#include <fmt/core.h>

#include <cstdlib>
#include <random>

#include "core/workspace.hpp"
#include "cuda/runtime/runtime.hpp"
#include "formats/random_weights.hpp"
#include "select/family.hpp"

namespace billfish::cli {
namespace {

constexpr int64_t kPatternValues = 1 << 19;
constexpr int64_t kCallWidth = 4096;

// Random numbers are slow to make, so a pool repeats them.
template <typename T>
Buffer repeated(const Device& gpu, const std::vector<T>& pattern, size_t bytes) {
  Buffer pool(gpu, bytes);
  size_t filled = pattern.size() * sizeof(T);
  pool.write(0, pattern.data(), filled);
  for (; filled < bytes; filled *= 2)
    cuda::copy_async(pool.data() + filled, pool.data(), std::min(filled, bytes - filled), nullptr);
  cuda::synchronize(nullptr);
  return pool;
}

template <typename T>
std::vector<T> uniform(int least, int most) {
  std::minstd_rand random;  // NOLINT(cert-msc32-c,cert-msc51-cpp): runs are to be comparable
  std::vector<T> values(kPatternValues);
  for (T& value : values) value = static_cast<T>(least + random() % (most - least + 1));
  return values;
}

const uint8_t* piece(const Buffer& pool, int64_t bytes, int index) {
  const int64_t stride = round_up(bytes, kBufferAlignment);
  return pool.data() + index % (static_cast<int64_t>(pool.size()) / stride) * stride;
}

template <typename T>
const T* as(const uint8_t* bytes) {
  return reinterpret_cast<const T*>(bytes);
}

// What an op's outputs have left of the scratch memory.
template <typename Call>
void give_workspace(Call& call, WorkspaceCutter& cutter) {
  call.workspace_bytes = CallMemory::kPoolBytes - round_up(cutter.bytes(), kBufferAlignment);
  call.workspace = cutter.take<uint8_t>(static_cast<int64_t>(call.workspace_bytes));
}

TypicalCall gemm_call(const CallMemory& memory, int64_t m) {
  const auto run = [=, &memory](const char* backend, int index, void* stream) {
    constexpr int64_t kBlock = 128;
    const auto operand = [&](int64_t rows, int block_rows, int place) {
      return billfish_operand{.struct_size = sizeof(billfish_operand),
                              .values = memory.finite(rows * kCallWidth, place),
                              .encoding = {BILLFISH_FP8_BLOCK, block_rows, kBlock},
                              .scales_dtype = BILLFISH_F32,
                              .scales = memory.finite(1),
                              .scales_row_stride = kCallWidth / kBlock * 4,
                              .scales_word_stride = 4};
    };
    const billfish_operand input = operand(m, 1, 0);
    const billfish_operand weights = operand(kCallWidth, kBlock, index);
    WorkspaceCutter cutter(memory.scratch());
    billfish_gemm_call call{.struct_size = sizeof call,
                            .device = memory.device(),
                            .stream = stream,
                            .backend = backend,
                            .m = m,
                            .n = kCallWidth,
                            .k = kCallWidth,
                            .output = cutter.take<uint16_t>(m * kCallWidth),
                            .output_dtype = BILLFISH_BF16};
    give_workspace(call, cutter);
    return billfish_gemm(&call, &input, &weights);
  };
  return {"gemm", fmt::format("fp8_block, {0} x {1} x {1}", m, kCallWidth), m >= 1024, run};
}

// For the calls that have no `backend` of their own, and read the environment.
class Steered {
 public:
  explicit Steered(const char* backend) : before_(select::variable(select::kDemandVariable)) {
    if (backend != nullptr) setenv(select::kDemandVariable, backend, 1);
  }
  ~Steered() {
    before_.empty() ? unsetenv(select::kDemandVariable) : setenv(select::kDemandVariable, before_.c_str(), 1);
  }
  Steered(const Steered&) = delete;
  Steered& operator=(const Steered&) = delete;

 private:
  std::string before_;
};

TypicalCall router_call(const CallMemory& memory, int64_t tokens) {
  constexpr int kRouted = 256;
  constexpr int kChosen = 6;
  const auto run = [=, &memory](const char* backend, int index, void* stream) {
    billfish_router router{.struct_size = sizeof router};
    router.device = memory.device();
    router.hidden = kCallWidth;
    router.experts = kRouted;
    router.top_k = kChosen;
    router.weight = memory.normal(kRouted * kCallWidth * 2, index + 1);
    WorkspaceCutter cutter(memory.scratch());
    auto* ids = cutter.take<int32_t>(tokens * kChosen);
    auto* weights = cutter.take<float>(tokens * kChosen);
    billfish_call call{
        .struct_size = sizeof call, .tokens = tokens, .input = memory.normal(1), .stream = stream};
    give_workspace(call, cutter);
    const Steered steered(backend);
    return billfish_route(&router, &call, nullptr, ids, weights);
  };
  return {"router", fmt::format("{} x {} x {}", tokens, kRouted, kCallWidth), tokens >= 4096, run};
}

TypicalCall prenorm_call(const CallMemory& memory, int64_t m, int64_t splits) {
  constexpr int64_t kFeatures = 24;
  constexpr int64_t kDepth = 4 * kCallWidth;
  const auto run = [=, &memory](const char* backend, int index, void* stream) {
    const Steered steered(backend);
    WorkspaceCutter cutter(memory.scratch());
    const billfish_prenorm_call call{.struct_size = sizeof call,
                                     .device = memory.device(),
                                     .stream = stream,
                                     .m = m,
                                     .n = kFeatures,
                                     .k = kDepth,
                                     .splits = splits,
                                     .input = memory.normal(m * kDepth * 2, index),
                                     .weights = as<float>(memory.finite(kFeatures * kDepth * 4, index)),
                                     .output = cutter.take<float>(splits * m * kFeatures),
                                     .squares = cutter.take<float>(splits * m)};
    return billfish_prenorm_gemm(&call);
  };
  return {"prenorm", fmt::format("{} x {} x {} in {} split(s)", m, kFeatures, kDepth, splits), m >= 4096,
          run};
}

TypicalCall topk_call(const CallMemory& memory, int64_t rows, int64_t columns) {
  const auto run = [=, &memory](const char* backend, int index, void* stream) {
    const billfish_topk_call call{.struct_size = sizeof call,
                                  .device = memory.device(),
                                  .stream = stream,
                                  .backend = backend,
                                  .rows = rows,
                                  .columns = columns,
                                  .scores = memory.normal(rows * columns * 4, index),
                                  .scores_dtype = BILLFISH_F32,
                                  .k = 512,
                                  .indices = reinterpret_cast<int32_t*>(memory.scratch())};
    return billfish_topk(&call);
  };
  return {"topk", fmt::format("512 of {} x {}", rows, columns), rows >= 1024, run};
}

TypicalCall hyper_call(const CallMemory& memory, int64_t tokens) {
  const auto run = [=, &memory](const char* backend, int index, void* stream) {
    const auto* small = as<float>(memory.finite(1));
    WorkspaceCutter cutter(memory.scratch());
    billfish_hyper_call call{.struct_size = sizeof call,
                             .device = memory.device(),
                             .stream = stream,
                             .backend = backend,
                             .tokens = tokens,
                             .width = kCallWidth,
                             .streams = memory.normal(tokens * 4 * kCallWidth * 2),
                             .y = memory.finite(tokens * kCallWidth * 2),
                             .update_post = small,
                             .update_comb = small,
                             .updated = cutter.take<uint16_t>(tokens * 4 * kCallWidth),
                             .fn = as<float>(memory.finite(kCallWidth * 4 * 24 * 4, index)),
                             .scale = small,
                             .base = small,
                             .norm = small,
                             .norm_dtype = BILLFISH_F32,
                             .features = 24,
                             .eps = 1e-6F,
                             .norm_eps = 1e-6F,
                             .iterations = 20,
                             .x = cutter.take<uint16_t>(tokens * kCallWidth),
                             .post = cutter.take<float>(tokens * 4),
                             .comb = cutter.take<float>(tokens * 16)};
    give_workspace(call, cutter);
    return billfish_hyper_connect(&call);
  };
  return {"hyper", fmt::format("{} x 4 x {}", tokens, kCallWidth), tokens >= 1024, run};
}

TypicalCall attention_call(const CallMemory& memory, int64_t rows, int heads) {
  constexpr int64_t kKeys = 640;
  constexpr int64_t kHeadSize = 512;
  constexpr int kPage = 64;
  const auto run = [=, &memory](const char* backend, int index, void* stream) {
    const billfish_keys keys{.struct_size = sizeof keys,
                             .cache = memory.finite(1),
                             .dtype = BILLFISH_E4M3,
                             .page_entries = kPage,
                             .pages = CallMemory::kEntries / kPage,
                             .indices = memory.entries(rows * kKeys, index),
                             .width = kKeys};
    WorkspaceCutter cutter(memory.scratch());
    billfish_sparse_attention_call call{.struct_size = sizeof call,
                                        .device = memory.device(),
                                        .stream = stream,
                                        .backend = backend,
                                        .rows = rows,
                                        .heads = heads,
                                        .scale = 0.044F,
                                        .queries = memory.normal(rows * heads * kHeadSize * 2),
                                        .keys = &keys,
                                        .key_sources = 1,
                                        .output = cutter.take<uint16_t>(rows * heads * kHeadSize)};
    give_workspace(call, cutter);
    return billfish_sparse_attention(&call);
  };
  return {"sparse_attention", fmt::format("{} x {} heads x {} keys", rows, heads, kKeys), rows >= 512, run};
}

}  // namespace

CallMemory::CallMemory(const Device& gpu)
    : where_{gpu.kind, gpu.index},
      normal_(repeated(gpu, reference::random_normal(kPatternValues, BILLFISH_BF16, 1), kPoolBytes)),
      finite_(repeated(gpu, uniform<uint8_t>(0x30, 0x3E), kPoolBytes)),
      entries_(gpu, uniform<int32_t>(0, kEntries - 1)),
      scratch_(gpu, kPoolBytes) {}

const uint8_t* CallMemory::normal(int64_t bytes, int index) const { return piece(normal_, bytes, index); }

const uint8_t* CallMemory::finite(int64_t bytes, int index) const { return piece(finite_, bytes, index); }

const int32_t* CallMemory::entries(int64_t count, int index) const {
  return as<int32_t>(piece(entries_, count * 4, index));
}

std::vector<TypicalCall> typical_calls(const CallMemory& memory) {
  std::vector<TypicalCall> calls;
  for (const int64_t m : {1, 16, 128, 2048}) calls.push_back(gemm_call(memory, m));
  for (const int64_t tokens : {1, 16, 256, 8192}) calls.push_back(router_call(memory, tokens));
  for (const auto& [m, splits] : {std::pair{1, 64}, {128, 16}, {4096, 1}})
    calls.push_back(prenorm_call(memory, m, splits));
  for (const auto& [rows, columns] : {std::pair{1, 65536}, {16, 16384}, {256, 8192}, {2048, 16384}})
    calls.push_back(topk_call(memory, rows, columns));
  for (const int64_t tokens : {1, 16, 64, 512, 4096}) calls.push_back(hyper_call(memory, tokens));
  for (const int heads : {8, 64}) {
    for (const int64_t rows : {1, 16, 64, 768}) calls.push_back(attention_call(memory, rows, heads));
  }
  return calls;
}

}  // namespace billfish::cli
