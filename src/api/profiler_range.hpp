#pragma once

#ifdef BILLFISH_NVTX
#include <nvtx3/nvToolsExt.h>
#endif

namespace billfish::api {

// Names a scope in Nsight's timeline. Without a profiler attached it costs a branch.
class ProfilerRange {
 public:
#ifdef BILLFISH_NVTX
  explicit ProfilerRange(const char* name) { nvtxRangePushA(name); }
  ~ProfilerRange() { nvtxRangePop(); }
#else
  explicit ProfilerRange(const char* /*name*/) {}
#endif
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
};

}  // namespace billfish::api
