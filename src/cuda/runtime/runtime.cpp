#include "cuda/runtime/runtime.hpp"

#include <cstdlib>
#include <map>
#include <mutex>

#include "core/error.hpp"
#include "core/gpus.hpp"
#include "cuda/runtime/driver.hpp"

namespace billfish::cuda {
namespace {

struct ContextFunctions {
  PFN_cuCtxGetCurrent_v4000 get = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  PFN_cuCtxSetCurrent_v4000 set = driver_function<PFN_cuCtxSetCurrent_v4000>("cuCtxSetCurrent");
};

const ContextFunctions& context_functions() {
  static const ContextFunctions functions;
  return functions;
}

Device read_device(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "reading the GPU's properties");
  const auto kilohertz = [&](cudaDeviceAttr clock) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, clock, index), "reading the GPU's clocks");
    return static_cast<double>(std::max(value, 1));
  };
  // Memory moves data on both edges of its clock.
  const double bandwidth = 2 * kilohertz(cudaDevAttrMemoryClockRate) * properties.memoryBusWidth / 8 / 1e6;
  Device device = describe_gpu({.name = properties.name,
                                .architecture = properties.major * 10 + properties.minor,
                                .processors = properties.multiProcessorCount,
                                .shared_bytes_per_block = properties.sharedMemPerBlockOptin,
                                .cache_bytes = static_cast<size_t>(properties.l2CacheSize),
                                .megahertz = kilohertz(cudaDevAttrClockRate) / 1e3,
                                .gigabytes_per_second = bandwidth});
  device.index = index;
  device.has_clusters = properties.clusterLaunch != 0;
#ifdef BILLFISH_AS_SM80
  if (device.architecture != 90) {
    fail(BILLFISH_UNSUPPORTED, "cannot use cuda:{}: a build with BILLFISH_AS_SM80 runs only on SM90", index);
  }
  const char* limit = std::getenv("BILLFISH_TEST_SHARED_KB");
  const std::string_view kib = limit == nullptr ? "163" : limit;
  if (kib != "163" && kib != "99")
    fail(BILLFISH_INVALID_ARGUMENT, "BILLFISH_TEST_SHARED_KB is \"{}\", but must be 163 or 99", kib);
  // Its multiprocessors, cache and rates stay, so that timings judge the planners.
  device.name += " as SM80";
  device.architecture = 80;
  device.shared_bytes_per_block = (kib == "99" ? 99 : 163) * size_t{1024};
  device.has_clusters = false;
#endif
  return device;
}

}  // namespace

void check(cudaError_t result, const char* doing) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // so that a later call is not blamed for this one
  fail(result == cudaErrorMemoryAllocation ? BILLFISH_OUT_OF_MEMORY : BILLFISH_DEVICE_ERROR,
       "CUDA failed while {}: {}", doing, cudaGetErrorString(result));
}

Versions versions() {
  Versions found{.runtime = CUDART_VERSION};
  if (cudaDriverGetVersion(&found.driver) != cudaSuccess) cudaGetLastError();
  return found;
}

std::optional<std::string> unavailable() {
  int count = 0;
  const cudaError_t result = cudaGetDeviceCount(&count);
  if (result == cudaSuccess && count > 0) return std::nullopt;
  cudaGetLastError();
  const int driver = versions().driver;
  if (driver == 0) return "no NVIDIA driver is installed";
  if (result == cudaErrorInsufficientDriver) {
    return fmt::format("the NVIDIA driver supports CUDA {}.{}, and this build needs CUDA {}", driver / 1000,
                       driver % 1000 / 10, CUDART_VERSION / 1000);
  }
  return fmt::format("CUDA finds no GPU ({})", cudaGetErrorString(result));
}

const Device& describe_device(int index) {
  static std::mutex mutex;
  static std::map<int, Device> known;
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(index); found != known.end()) return found->second;

  if (const auto reason = unavailable()) fail(BILLFISH_UNSUPPORTED, "cannot use cuda:{}: {}", index, *reason);
  int count = 0;
  check(cudaGetDeviceCount(&count), "counting GPUs");
  if (index < 0 || index >= count) {
    fail(BILLFISH_UNSUPPORTED, "cannot use cuda:{}: this machine has {} GPU(s)", index, count);
  }
  return known[index] = read_device(index);
}

// It restores the context and not the device's number. A thread without a context reports device 0, and
// cudaSetDevice(0) would create a context there, which takes hundreds of megabytes.
DeviceScope::DeviceScope(const Device& device) {
  if (device.kind != BILLFISH_CUDA) return;
  int current = 0;
  check(cudaGetDevice(&current), "asking for the current GPU");
  CUcontext context = nullptr;
  if (context_functions().get(&context) != CUDA_SUCCESS)
    check(cudaErrorInitializationError, "asking for the current context");
  if (context != nullptr && current == device.index) return;
  check(cudaSetDevice(device.index), "switching GPU");
  previous_context_ = context;
}

DeviceScope::~DeviceScope() {
  if (previous_context_) context_functions().set(static_cast<CUcontext>(*previous_context_));
}

void* allocate(size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes), fmt::format("allocating {} bytes", bytes).c_str());
  return memory;
}

void release(void* memory) noexcept { cudaFree(memory); }

bool can_reach(const void* memory, void* stream) {
  cudaPointerAttributes attributes{};
  if (cudaPointerGetAttributes(&attributes, memory) != cudaSuccess) {
    cudaGetLastError();
    return true;  // no answer is no ground for refusing a call
  }
  if (attributes.type == cudaMemoryTypeHost || attributes.type == cudaMemoryTypeManaged) return true;
  int device = 0;
  check(cudaGetDevice(&device), "asking for the current GPU");
  // Another GPU's memory has an address here only if peer access is on.
  if (attributes.type == cudaMemoryTypeDevice)
    return attributes.device == device || attributes.devicePointer != nullptr;

  int reads_pageable = 0;  // as with HMM, or on Grace
  check(cudaDeviceGetAttribute(&reads_pageable, cudaDevAttrPageableMemoryAccess, device),
        "asking whether the GPU reads host memory");
  // What a graph allocates is not mapped until the graph runs.
  return reads_pageable != 0 || is_capturing(stream);
}

void copy_async(void* to, const void* from, size_t bytes, void* stream) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(stream)), "copying");
}

void copy_rows_async(void* to, size_t to_stride, const void* from, size_t from_stride, size_t row_bytes,
                     size_t rows, void* stream) {
  constexpr size_t kLargestPitch = INT32_MAX;
  if (rows == 1 || (to_stride == row_bytes && from_stride == row_bytes))
    return copy_async(to, from, row_bytes * rows, stream);
  if (to_stride <= kLargestPitch && from_stride <= kLargestPitch) {
    return check(cudaMemcpy2DAsync(to, to_stride, from, from_stride, row_bytes, rows, cudaMemcpyDefault,
                                   static_cast<cudaStream_t>(stream)),
                 "copying rows");
  }
  for (size_t row = 0; row < rows; ++row) {
    copy_async(static_cast<uint8_t*>(to) + row * to_stride,
               static_cast<const uint8_t*>(from) + row * from_stride, row_bytes, stream);
  }
}

void fill_async(void* memory, uint8_t byte, size_t bytes, void* stream) {
  check(cudaMemsetAsync(memory, byte, bytes, static_cast<cudaStream_t>(stream)), "filling memory");
}

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status),
        "asking whether a stream is captured");
  return status != cudaStreamCaptureStatusNone;
}

void synchronize(void* stream) {
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "waiting for a stream");
}

}  // namespace billfish::cuda
