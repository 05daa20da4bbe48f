#include "api/storage.hpp"

#include <algorithm>
#include <deque>
#include <numeric>

#include "cuda/runtime.hpp"

namespace billfish::api {
namespace {

void check_transfer(const Transfer& transfer, size_t needed) {
  require_range("transfer.source_memory", transfer.source_memory, BILLFISH_HOST_MEMORY,
                BILLFISH_DEVICE_MEMORY);
  require_range("transfer.reserved", transfer.reserved, 0, 0);
  if (transfer.storage == nullptr) return;
  require_aligned("transfer.storage", transfer.storage, kBufferAlignment);
  require_bytes("transfer.storage_bytes", transfer.storage_bytes, needed);
}

void check_scales(const Encoding& encoding, Matrix& matrix) {
  const char* name = matrix.scales_name;
  if (!has_scales(encoding)) {
    if (matrix.scales == nullptr) return;
    fail(BILLFISH_INVALID_ARGUMENT, "{}: scales are given, but plain bf16 has none", matrix.name);
  }
  require_pointer({name, ": scales"}, matrix.scales);
  if (is_e2m1(encoding)) {
    require_dtype({name, ": scales_dtype"}, matrix.scales_dtype,
                  {encoding.format == BILLFISH_MXFP4 ? BILLFISH_E8M0 : BILLFISH_E4M3});
  } else {
    require_dtype({name, ": scales_dtype"}, matrix.scales_dtype,
                  {BILLFISH_E8M0, BILLFISH_F32, BILLFISH_BF16, BILLFISH_F16});
  }
  matrix.scales_stride =
      checked_stride({name, ": scales_stride"}, matrix.scales_stride, scale_rows(encoding, matrix.features),
                     scale_columns(encoding, matrix.k) * dtype_bytes(matrix.scales_dtype));
}

void check_global_scale(const Encoding& encoding, const Matrix& matrix) {
  if (encoding.format == BILLFISH_NVFP4) {
    require_pointer({matrix.name, ": global_scale"}, matrix.global_scale);
  } else if (matrix.global_scale != nullptr) {
    fail(BILLFISH_INVALID_ARGUMENT, "{}: global_scale is given, but {} has none", matrix.name,
         format_name(encoding));
  }
}

void check_bias(bool expected, Matrix& matrix) {
  if (expected != (matrix.bias != nullptr)) {
    fail(BILLFISH_INVALID_ARGUMENT, "{}: bias is {}, but the layer's shape has {}", matrix.name,
         expected ? "null" : "given", expected ? "one" : "none");
  }
  if (!expected) return;
  require_dtype({matrix.name, ": bias_dtype"}, matrix.bias_dtype,
                {BILLFISH_BF16, BILLFISH_F16, BILLFISH_F32});
  matrix.bias_stride = checked_stride({matrix.name, ": bias_stride"}, matrix.bias_stride, matrix.features,
                                      dtype_bytes(matrix.bias_dtype));
}

// Returns the matrix with its names and strides filled in. A name made here is kept in `names`.
Matrix checked_matrix(const Projection& projection, Matrix matrix, const std::string& role,
                      std::deque<std::string>& names) {
  if (matrix.name == nullptr) matrix.name = role.c_str();
  if (matrix.scales_name == nullptr) {
    matrix.scales_name = names.emplace_back(fmt::format("scales of {}", matrix.name)).c_str();
  }
  if (matrix.global_scale_name == nullptr) matrix.global_scale_name = matrix.name;
  require_range({matrix.name, ": reserved"}, matrix.reserved, 0, 0);
  if (matrix.features != projection.features || matrix.k != projection.k) {
    fail(BILLFISH_INVALID_ARGUMENT, "{}: the shape is [{}, {}], but the layer needs [{}, {}]", matrix.name,
         matrix.features, matrix.k, projection.features, projection.k);
  }
  require_pointer({matrix.name, ": values"}, matrix.values);
  matrix.values_stride = checked_stride({matrix.name, ": values_stride"}, matrix.values_stride,
                                        matrix.features, value_row_bytes(projection.encoding, matrix.k));
  check_scales(projection.encoding, matrix);
  check_global_scale(projection.encoding, matrix);
  check_bias(projection.bias, matrix);
  return matrix;
}

std::vector<PrepareJob> checked_jobs(const Batch& batch, std::deque<std::string>& names) {
  std::vector<PrepareJob> jobs;
  jobs.reserve(batch.placements.size());
  for (const Placement& placement : batch.placements) {
    PrepareJob& job = jobs.emplace_back();
    job.first = checked_matrix(batch.projection, placement.first, placement.first_role, names);
    if (batch.projection.gated) {
      job.second = checked_matrix(batch.projection, placement.second, placement.second_role, names);
    }
  }
  return jobs;
}

// Repacking would overwrite such a source while reading it.
void require_outside(const Region& written, const Encoding& encoding, const Matrix& matrix) {
  written.require_apart(
      {Region(matrix.name, matrix.values, matrix.features, value_row_bytes(encoding, matrix.k),
              matrix.values_stride),
       Region(matrix.scales_name, matrix.scales, scale_rows(encoding, matrix.features),
              scale_columns(encoding, matrix.k) * dtype_bytes(matrix.scales_dtype), matrix.scales_stride),
       Region({matrix.name, "'s bias"}, matrix.bias, matrix.features, dtype_bytes(matrix.bias_dtype),
              matrix.bias_stride),
       Region({matrix.name, "'s global scale"}, matrix.global_scale, sizeof(float))});
}

// Adds to `exact` how many of each job's matrices stay on exact activations. The backend gives only their
// sum, so in the rare batch that has some of each kind, the jobs are prepared again one at a time.
void prepare_and_count(const Backend& backend, const Target& target, const Projection& projection,
                       std::span<const PrepareJob> jobs, billfish_memory memory, void* stream,
                       std::span<int> exact) {
  const int64_t sum = backend.prepare(target, projection, jobs, memory, stream);
  const int64_t count = std::ssize(jobs);
  const bool alike = count == 1 || sum == 0 || sum == count * (projection.gated ? 2 : 1);
  for (size_t job = 0; job < jobs.size(); ++job) {
    exact[job] += alike ? static_cast<int>(sum / count)
                        : backend.prepare(target, projection, jobs.subspan(job, 1), memory, stream);
  }
}

}  // namespace

void Storage::prepare(const Backend& backend, const Target& target, int first_part,
                      std::span<const Batch> batches, const Transfer& transfer) {
  check_transfer(transfer, bytes_);
  const size_t parts = batches.front().placements.size();
  if (parts == 0) return;
  std::deque<std::string> names;
  std::vector<std::vector<PrepareJob>> jobs;
  for (const Batch& batch : batches) jobs.push_back(checked_jobs(batch, names));

  uint8_t* base = destination(target.device, transfer);
  const size_t begin = batches.front().placements.front().offset;
  const size_t end =
      batches.back().placements.back().offset + backend.prepared_bytes(target, batches.back().projection);
  const Region written("transfer.storage", base + begin, end - begin);
  for (size_t b = 0; b < batches.size(); ++b) {
    const Projection& projection = batches[b].projection;
    for (size_t part = 0; part < parts; ++part) {
      PrepareJob& job = jobs[b][part];
      job.prepared = base + batches[b].placements[part].offset;
      require_outside(written, projection.encoding, job.first);
      if (projection.gated) require_outside(written, projection.encoding, job.second);
    }
  }

  const billfish_memory memory =
      target.device.kind == BILLFISH_CUDA ? transfer.source_memory : BILLFISH_HOST_MEMORY;
  const cuda::DeviceScope scope(target.device);
  for (size_t b = 0; b < batches.size(); ++b) {
    backend.check_weights(target, batches[b].projection, jobs[b], memory, transfer.stream);
  }
  // If the device fails half way, these parts hold neither the old weights nor the new.
  const bool own = transfer.storage == nullptr;
  if (own) mark(first_part, parts, false);
  const std::span exact = std::span(exact_matrices_).subspan(first_part, parts);
  std::fill(exact.begin(), exact.end(), 0);
  for (size_t b = 0; b < batches.size(); ++b) {
    prepare_and_count(backend, target, batches[b].projection, jobs[b], memory, transfer.stream, exact);
  }
  if (own) mark(first_part, parts, true);
}

int64_t Storage::exact_matrices() const {
  return std::accumulate(exact_matrices_.begin(), exact_matrices_.end(), int64_t{0});
}

int Storage::first_missing_part() const {
  return static_cast<int>(std::find(prepared_.begin(), prepared_.end(), false) - prepared_.begin());
}

uint8_t* Storage::destination(const Device& device, const Transfer& transfer) {
  if (transfer.storage != nullptr) return static_cast<uint8_t*>(transfer.storage);
  if (own_.size() == 0) own_ = Buffer(device, bytes_);
  return own_.data();
}

void Storage::mark(int first_part, size_t parts, bool prepared) {
  std::fill_n(prepared_.begin() + first_part, parts, prepared);
  missing_ = static_cast<int>(std::count(prepared_.begin(), prepared_.end(), false));
}

}  // namespace billfish::api
