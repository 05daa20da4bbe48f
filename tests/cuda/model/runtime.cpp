// Device memory is the heap, which AddressSanitizer guards, and every stream is synchronous.
#include "cuda/runtime/runtime.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <unordered_map>

#include "core/error.hpp"
#include "core/gpus.hpp"
#include "cuda/model/runtime.hpp"
#include "cuda/model/shared_memory.hpp"

namespace billfish {
namespace {

bool is_context_lost = false;
std::unordered_map<void*, size_t> allocations;
size_t held_bytes = 0;
size_t peak_bytes = 0;
bool dry = false;
int acted_architecture = 86;
const Device* acted_device = nullptr;

}  // namespace

namespace gpu_model {

void act_as(int architecture) { acted_architecture = architecture; }

void act_as(const Device* device) { acted_device = device; }

void set_context_lost(bool lost) { is_context_lost = lost; }

DryRun::DryRun() : initial_bytes_(held_bytes) {
  peak_bytes = held_bytes;
  dry = true;
  grids().clear();
}

DryRun::~DryRun() { dry = false; }

bool DryRun::is_active() { return dry; }

std::vector<cuda::Grid>& DryRun::grids() {
  static std::vector<cuda::Grid> launched;
  return launched;
}

size_t DryRun::extra_bytes() const { return peak_bytes - initial_bytes_; }

}  // namespace gpu_model

namespace cuda {

std::optional<std::string> unavailable() { return std::nullopt; }

Versions versions() { return {}; }

const Device& describe_device(int index) {
  if (index != 0) fail(BILLFISH_UNSUPPORTED, "cannot use cuda:{}: the host model is one GPU", index);
  if (acted_device != nullptr) return *acted_device;
  const auto gpu = [](int architecture, int processors, size_t shared_kib, size_t cache_mib) {
    return describe_gpu({"the host model", architecture, processors, shared_kib << 10, cache_mib << 20, 1700,
                         9.0 * processors});
  };
  // No supported GPU has less shared memory.
  static const Device ampere = gpu(86, 84, 99, 6);
  // So few multiprocessors that small problems take persistent blocks round their loops.
  static const Device hopper = gpu(90, 2, 227, 50);
  static const Device ada = gpu(89, 128, 99, 72);
  static const Device blackwell = gpu(120, 170, 99, 96);
  static const Device future = gpu(130, 170, 99, 96);
  for (const Device* device : {&ada, &hopper, &blackwell, &future}) {
    if (device->architecture == acted_architecture) return *device;
  }
  return ampere;
}

DeviceScope::DeviceScope(const Device& /*device*/) {}

DeviceScope::~DeviceScope() {}  // NOLINT(modernize-use-equals-default): the real one is not trivial

void* allocate(size_t bytes) {
  constexpr size_t kAlignment = 256;  // cudaMalloc's
  void* memory = nullptr;
  if (posix_memalign(&memory, kAlignment, bytes) != 0) {
    fail(BILLFISH_OUT_OF_MEMORY, "the host model cannot allocate {} bytes", bytes);
  }
  allocations[memory] = bytes;
  held_bytes += bytes;
  peak_bytes = std::max(peak_bytes, held_bytes);
  fill_async(memory, gpu_model::kPoison, bytes, nullptr);
  return memory;
}

void release(void* memory) noexcept {
  if (const auto allocation = allocations.extract(memory)) held_bytes -= allocation.mapped();
  std::free(memory);
}

bool can_reach(const void* /*memory*/, void* /*stream*/) { return true; }

void copy_async(void* to, const void* from, size_t bytes, void* /*stream*/) {
  if (!dry) std::memcpy(to, from, bytes);
}

void copy_rows_async(void* to, size_t to_stride, const void* from, size_t from_stride, size_t row_bytes,
                     size_t rows, void* stream) {
  for (size_t row = 0; row < rows; ++row) {
    copy_async(static_cast<uint8_t*>(to) + row * to_stride,
               static_cast<const uint8_t*>(from) + row * from_stride, row_bytes, stream);
  }
}

void fill_async(void* memory, uint8_t byte, size_t bytes, void* /*stream*/) {
  if (!dry) std::memset(memory, byte, bytes);
}

bool is_capturing(void* /*stream*/) { return false; }

void synchronize(void* /*stream*/) {
  if (is_context_lost) fail(BILLFISH_DEVICE_ERROR, "the host model's context is lost");
}

}  // namespace cuda
}  // namespace billfish
