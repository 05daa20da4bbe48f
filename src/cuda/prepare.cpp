#include "cuda/prepare.hpp"

#include <algorithm>

#include "cuda/buffer.hpp"
#include "cuda/repack.hpp"
#include "cuda/runtime.hpp"
#include "layer/workspace.hpp"

namespace billfish::cuda {
namespace {

template <typename Job>
std::span<const Job> batch_from(std::span<const Job> jobs, size_t first) {
  return jobs.subspan(first, std::min(kJobsPerLaunch, jobs.size() - first));
}

void check_device_weights(const Queue& queue, const Projection& projection,
                          std::span<const PrepareJob> jobs) {
  const Buffer first_fault(queue.device, std::vector{kNoFault});
  for (size_t first = 0; first < jobs.size(); first += kJobsPerLaunch) {
    launch_find_faults(queue, projection, batch_from(jobs, first), first, first_fault.data<FaultKey>());
  }
  synchronize(queue.stream);
  const FaultKey key = first_fault.to_host<FaultKey>().front();
  if (key == kNoFault) return;
  const auto index_at = [key](int field) {
    return static_cast<int64_t>(key >> (kFaultKindBits + field * kFaultIndexBits) &
                                ((1 << kFaultIndexBits) - 1));
  };
  const PrepareJob& job = jobs[index_at(2) / 2];
  report_fault(projection.encoding, index_at(2) % 2 == 0 ? job.first : job.second, index_at(1),
               {static_cast<WeightFault::Kind>(key % (1 << kFaultKindBits)), index_at(0)});
}

// Non-zero for each job that has a row whose scales do not fit `packing`.
std::vector<int> find_unfit(const Queue& queue, const Projection& projection,
                            std::span<const PrepareJob> jobs, billfish_memory memory, Packing packing) {
  std::vector<int> unfit(jobs.size());
  const bool folds = packing == Packing::kE4m3 || packing == Packing::kInt8;
  if (!folds || projection.encoding.format != BILLFISH_MXFP4) return unfit;
  if (memory == BILLFISH_HOST_MEMORY) {
    for (size_t i = 0; i < jobs.size(); ++i) {
      for (int64_t row = 0; row < projection.features && unfit[i] == 0; ++row) {
        const bool fits = row_fits(packing, jobs[i].first, row) &&
                          (!projection.gated || row_fits(packing, jobs[i].second, row));
        unfit[i] = fits ? 0 : 1;
      }
    }
    return unfit;
  }
  const Buffer flags(queue.device, unfit);
  for (size_t first = 0; first < jobs.size(); first += kJobsPerLaunch) {
    launch_find_unfit(queue, projection, batch_from(jobs, first), packing, flags.data<int>() + first);
  }
  synchronize(queue.stream);
  return flags.to_host<int>();
}

// Copies some features of host matrices into a dense form on the GPU. Without memory it only counts bytes.
class Stager {
 public:
  Stager(void* memory, void* stream) : cutter_(memory), stream_(stream) {}

  Matrix stage(const Encoding& encoding, Matrix matrix, int64_t first, int64_t count) {
    const int64_t first_block = first / block_rows(encoding);
    stage_rows(matrix.values, matrix.values_stride, value_row_bytes(encoding, matrix.k), first, count);
    stage_rows(matrix.scales, matrix.scales_stride,
               scale_columns(encoding, matrix.k) * dtype_bytes(matrix.scales_dtype), first_block,
               scale_rows(encoding, first + count) - first_block);
    stage_rows(matrix.bias, matrix.bias_stride, dtype_bytes(matrix.bias_dtype), first, count);
    int64_t scalar_stride = sizeof(float);
    stage_rows(matrix.global_scale, scalar_stride, sizeof(float), 0, 1);
    return matrix;
  }

  [[nodiscard]] size_t bytes() const { return cutter_.bytes(); }

 private:
  void stage_rows(const void*& rows, int64_t& stride, int64_t row_bytes, int64_t first, int64_t count) {
    if (rows == nullptr) return;
    auto* staged = cutter_.take<uint8_t>(row_bytes * count);
    if (staged == nullptr) return;
    copy_rows_async(staged, static_cast<const uint8_t*>(rows) + first * stride, stride, row_bytes, count,
                    stream_);
    rows = staged;
    stride = row_bytes;
  }

  WorkspaceCutter cutter_;
  void* stream_;
};

PrepareJob stage_job(Stager& stager, const Projection& projection, PrepareJob job, StripRange strips) {
  const int64_t strip_features = projection.gated ? kStripRows / 2 : kStripRows;
  const int64_t first = strips.first * strip_features;
  const int64_t count = std::min(strips.count * strip_features, projection.features - first);
  job.first = stager.stage(projection.encoding, job.first, first, count);
  if (projection.gated) job.second = stager.stage(projection.encoding, job.second, first, count);
  return job;
}

void prepare_from_host(const Queue& queue, const Projection& projection, std::span<const PrepareJob> jobs,
                       Packing packing, size_t staging_bytes) {
  const SlabLayout layout = slab_layout(projection, packing);
  const auto piece =
      static_cast<int>(std::clamp<size_t>(staging_bytes / (layout.bytes / layout.strips), 1, layout.strips));
  const auto for_each_piece = [&](auto visit) {
    for (const PrepareJob& job : jobs) {
      for (int first = 0; first < layout.strips; first += piece) {
        visit(job, StripRange{first, std::min(piece, layout.strips - first)});
      }
    }
  };

  // Pieces differ in how many blocks of scales they touch, and jobs in their dtypes.
  size_t bytes = 0;
  for_each_piece([&](const PrepareJob& job, StripRange strips) {
    Stager counter(nullptr, nullptr);
    stage_job(counter, projection, job, strips);
    bytes = std::max(bytes, counter.bytes());
  });
  const Buffer staging(queue.device, bytes);
  for_each_piece([&](const PrepareJob& job, StripRange strips) {
    Stager stager(staging.data(), queue.stream);
    const PrepareJob staged = stage_job(stager, projection, job, strips);
    launch_repack(queue, projection, {&staged, 1}, strips, packing);
  });
  synchronize(queue.stream);
}

}  // namespace

void check_weights(const Queue& queue, const Projection& projection, std::span<const PrepareJob> jobs,
                   billfish_memory memory) {
  if (memory == BILLFISH_DEVICE_MEMORY) {
    check_device_weights(queue, projection, jobs);
    return;
  }
  for (const PrepareJob& job : jobs) check_host_weights(projection, job, find_slab_fault);
}

int prepare_slabs(const Queue& queue, const Projection& projection, std::span<const PrepareJob> jobs,
                  billfish_memory memory, Packing wanted, size_t staging_bytes) {
  const std::vector<int> unfit = find_unfit(queue, projection, jobs, memory, wanted);
  for (const bool fit : {false, true}) {
    const Packing packing = fit ? wanted : Packing::kExact;
    std::vector<PrepareJob> alike;
    for (size_t i = 0; i < jobs.size(); ++i) {
      if ((unfit[i] == 0) == fit) alike.push_back(jobs[i]);
    }
    if (alike.empty()) continue;
    if (memory == BILLFISH_HOST_MEMORY) {
      prepare_from_host(queue, projection, alike, packing, staging_bytes);
      continue;
    }
    for (size_t first = 0; first < alike.size(); first += kJobsPerLaunch) {
      launch_repack(queue, projection, batch_from<PrepareJob>(alike, first),
                    {0, slab_layout(projection).strips}, packing);
    }
    synchronize(queue.stream);
  }
  return wanted == Packing::kExact ? 0 : static_cast<int>(std::count(unfit.begin(), unfit.end(), 0));
}

void export_slabs(const Queue& queue, const Projection& projection, std::span<const ExportJob> jobs,
                  Packing packing) {
  for (size_t first = 0; first < jobs.size(); first += kJobsPerLaunch) {
    launch_export(queue, projection, batch_from(jobs, first), packing);
  }
  synchronize(queue.stream);
}

}  // namespace billfish::cuda
