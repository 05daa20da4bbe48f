#include "core/gpus.hpp"

#include "core/error.hpp"

namespace billfish {
namespace {

// Dense mma.sync operations in one clock of one multiprocessor. The driver does not report them.
struct TensorCores {
  int bf16;  // with float32 sums
  int int8;
};

TensorCores tensor_cores(const GpuSheet& sheet) {
  if (sheet.architecture < 80) return {1024, 2048};
  switch (sheet.architecture) {
    case 86:
    case 89:
    case 120:
    case 121:  // GeForce cards halve the rate when the sums are float32
      return {sheet.name.find("GeForce") == std::string::npos ? 1024 : 512, 2048};
    case 90:  // measured on an H100. Only wgmma reaches the data sheet's 4096
      return {2560, 5120};
    default:
      return {2048, 4096};
  }
}

}  // namespace

Device describe_gpu(const GpuSheet& sheet) {
  const TensorCores cores = tensor_cores(sheet);
  const double clocks = sheet.processors * sheet.megahertz;  // in a microsecond, on all multiprocessors
  return {.kind = BILLFISH_CUDA,
          .name = sheet.name,
          .architecture = sheet.architecture,
          .processors = sheet.processors,
          .shared_bytes_per_block = sheet.shared_bytes_per_block,
          .cache_bytes = sheet.cache_bytes,
          .bytes_per_microsecond = sheet.gigabytes_per_second * 1e3,
          .mma_operations_per_microsecond = cores.bf16 * clocks,
          .int8_operations_per_microsecond = cores.int8 * clocks};
}

std::vector<Device> typical_gpus() {
  const auto gpu = [](const char* name, int architecture, int processors, size_t shared_kib, size_t cache_mib,
                      double megahertz, double gigabytes_per_second) {
    return describe_gpu(
        {name, architecture, processors, shared_kib << 10, cache_mib << 20, megahertz, gigabytes_per_second});
  };
  // Shared memory belongs to the architecture. The rest is that of one card, and steers only tiles.
  return {gpu("V100", 70, 80, 96, 6, 1530, 900),
          gpu("T4", 75, 40, 64, 4, 1590, 320),
          gpu("A100", 80, 108, 163, 40, 1410, 2039),
          gpu("GeForce RTX 3090", 86, 82, 99, 6, 1695, 936),
          gpu("AGX Orin", 87, 16, 163, 4, 1300, 205),
          gpu("GeForce RTX 4090", 89, 128, 99, 72, 2520, 1008),
          gpu("H100", 90, 132, 227, 50, 1980, 3352),
          gpu("B200", 100, 148, 227, 126, 1965, 7700),
          gpu("B300", 103, 148, 227, 126, 1965, 7700),
          gpu("AGX Thor", 110, 20, 227, 32, 1570, 273),
          gpu("GeForce RTX 5090", 120, 170, 99, 96, 2407, 1792),
          gpu("DGX Spark", 121, 48, 99, 24, 2400, 273)};
}

Device typical_gpu(int architecture) {
  std::string known;
  for (const Device& gpu : typical_gpus()) {
    if (gpu.architecture == architecture) return gpu;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", gpu.architecture);
  }
  fail(BILLFISH_INVALID_ARGUMENT, "architecture is {}, but plans can be made only for {}", architecture,
       known);
}

}  // namespace billfish
