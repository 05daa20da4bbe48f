// The functions of direct.h. Each reads its structs, runs a job and turns exceptions into a status.
#include "cpu/direct/direct.hpp"

#include <string_view>

#include "api/direct_checks.hpp"
#include "api/last_error.hpp"
#include "api/profiler_range.hpp"
#include "api/struct_size.hpp"
#include "api/supported_gpu.hpp"
#include "cuda/direct/direct.hpp"

namespace billfish::api {
namespace {

template <typename Call>
Call read_call(const Call* call) {
  const Call given = read_struct("call", call);
  if (given.device.kind == BILLFISH_CPU && given.backend != nullptr &&
      std::string_view(given.backend) != "cpu")
    fail(BILLFISH_UNSUPPORTED, "call.backend is '{}', but on the CPU it must be cpu", given.backend);
  return given;
}

template <typename Job>
void run_where_it_lies(const std::optional<Job>& job) {
  if (!job) return;
  if (job->device.kind == BILLFISH_CPU) return cpu::run_direct(*job);
  const Device& gpu = supported_gpu(job->device.index);
  const cuda::DeviceScope scope(gpu);
  cuda::run_direct({gpu, job->stream}, *job);
}

}  // namespace
}  // namespace billfish::api

namespace api = billfish::api;

billfish_status billfish_gemm_workspace_bytes(const billfish_gemm_call* call, const billfish_operand* input,
                                              const billfish_operand* weights, size_t* bytes) {
  return api::guarded([&] {
    api::require_pointer("bytes", bytes);
    *bytes = api::gemm_workspace_bytes(api::read_struct("call", call), api::read_struct("input", input),
                                       api::read_struct("weights", weights));
  });
}

billfish_status billfish_gemm(const billfish_gemm_call* call, const billfish_operand* input,
                              const billfish_operand* weights) {
  return api::guarded([&] {
    const api::ProfilerRange range("billfish_gemm");
    api::run_where_it_lies(api::checked_job(api::read_call(call), api::read_struct("input", input),
                                            api::read_struct("weights", weights)));
  });
}

billfish_status billfish_prenorm_gemm(const billfish_prenorm_call* call) {
  return api::guarded([&] {
    const api::ProfilerRange range("billfish_prenorm_gemm");
    api::run_where_it_lies(api::checked_job(api::read_struct("call", call)));
  });
}

billfish_status billfish_indexer_logits(const billfish_indexer_call* call) {
  return api::guarded([&] {
    const api::ProfilerRange range("billfish_indexer_logits");
    api::run_where_it_lies(api::checked_job(api::read_call(call)));
  });
}
