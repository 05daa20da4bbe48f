#include "api/storage.hpp"

#include <algorithm>

#include "api/checks.hpp"
#include "cpu/system.hpp"
#include "cuda/runtime/buffer.hpp"
#include "cuda/runtime/runtime.hpp"

namespace billfish::api {
namespace {

// count * each + extra
size_t checked_bytes(size_t count, size_t each, size_t extra) {
  size_t bytes = 0;
  if (__builtin_mul_overflow(count, each, &bytes) || __builtin_add_overflow(bytes, extra, &bytes)) {
    fail(BILLFISH_INVALID_ARGUMENT, "prepared weights of {} x {} + {} bytes overflow size_t", count, each,
         extra);
  }
  return bytes;
}

// Any other dtype would change the bytes, and perhaps the values.
void require_recorded_dtypes(const Matrix& matrix, const Record& record) {
  if (matrix.scales != nullptr)
    require_dtype({matrix.name, ": scales_dtype"}, matrix.scales_dtype, {record.scales_dtype});
  if (matrix.bias != nullptr)
    require_dtype({matrix.name, ": bias_dtype"}, matrix.bias_dtype, {record.bias_dtype});
}

}  // namespace

void export_to_host(const Backend& backend, const Target& target, const Projection& projection,
                    std::span<const UnpackParams> batch, void* stream) {
  struct Staged {
    Buffer dense;
    uint8_t* host;
    int64_t host_stride;
    int64_t row_bytes;
  };
  for (UnpackParams params : batch) {
    std::vector<Staged> arrays;
    const auto stage = [&](void*& data, int64_t& stride, int64_t rows, int64_t row_bytes) {
      arrays.push_back(
          {Buffer(target.device, rows * row_bytes), static_cast<uint8_t*>(data), stride, row_bytes});
      data = arrays.back().dense.data();
      stride = row_bytes;
    };
    for_each_array(projection.encoding, params.first, stage);
    if (projection.gated) for_each_array(projection.encoding, params.second, stage);
    backend.export_weights(target, projection, {&params, 1}, stream);
    for (const Staged& array : arrays) {
      if (array.host_stride == array.row_bytes) {
        array.dense.read(0, array.host, array.dense.size());
        continue;
      }
      const std::vector<uint8_t> dense = array.dense.to_host<uint8_t>();
      copy_rows(Device(), array.host, array.host_stride, dense.data(), array.row_bytes, array.row_bytes,
                dense.size() / array.row_bytes, nullptr);
    }
  }
}

Storage::Storage(const Backend& backend, Target target, int experts, std::span<const LayerPart> published)
    : backend_(&backend),
      target_(std::move(target)),
      experts_(experts),
      parts_(std::max(experts, 1) + published.size() - 1),
      is_in_own_storage_(parts_.size()) {
  for (const LayerPart& part : published) {
    Layout& layout = layouts_.emplace_back(lay_out(part));
    layout.start = bytes_;
    bytes_ = checked_bytes(part.number == 0 ? std::max(experts, 1) : 1, layout.bytes, bytes_);
  }
}

std::optional<int> Storage::find_part(int number) const {
  if (number >= 0) return number;
  const auto found = std::ranges::find(layouts_, number, &Layout::number);
  if (found == layouts_.end()) return std::nullopt;
  return experts_ - 1 + static_cast<int>(found - layouts_.begin());
}

Storage::Layout Storage::lay_out(const LayerPart& part) const {
  Layout layout{
      .number = part.number, .name = part.name, .published = part.projections, .bytes = kHeaderBytes};
  for (const Projection& each : layout.published) {
    const Projection& projection = layout.projections.emplace_back(select::as_stored(target_, each));
    layout.offsets.push_back(layout.bytes);
    layout.bytes = checked_bytes(1, layout.bytes, backend_->prepared_bytes(target_, projection));
    layout.matrices += projection.gated ? 2 : 1;
  }
  layout.hash = layout_hash(*backend_, target_, layout.projections);
  return layout;
}

std::string Storage::part_name(int part) const {
  const char* name = layout_of(part).name;
  return part < experts_ ? fmt::format("{} {}", name, part) : name;
}

billfish_layer_info Storage::info() const {
  billfish_layer_info info{.struct_size = sizeof(billfish_layer_info),
                           .backend = backend_->name(),
                           .device_name = target_.device.name.c_str(),
                           .device = {target_.device.kind, target_.device.index},
                           .storage_bytes = bytes_};
  for (int part = 0; part < parts(); ++part) info.matrices += matrices_of(part);
  for (const PreparedPart& part : parts_) {
    info.exact_matrices += part.exact_matrices;
    for (const Record& record : part.records) {
      info.requantized_matrices += record.requantized;
      info.requantization_error = std::max(info.requantization_error, record.error);
    }
  }
  return info;
}

void Storage::check_transfer(const Transfer& transfer) const {
  require_range("transfer.source_memory", transfer.source_memory, BILLFISH_HOST_MEMORY,
                BILLFISH_DEVICE_MEMORY);
  require_range("transfer.reserved", transfer.reserved, 0, 0);
  if (transfer.storage == nullptr) return;
  require_aligned("transfer.storage", transfer.storage, kBufferAlignment);
  require_bytes("transfer.storage_bytes", transfer.storage_bytes, bytes_);
  const cuda::DeviceScope scope(target_.device);
  require_reachable(target_.device, transfer.stream, {{"transfer.storage", transfer.storage, bytes_}});
}

void Storage::check_matrices(int first_part, std::span<const Projection> projections,
                             std::span<Matrix> matrices, std::deque<std::string>& names) const {
  constexpr std::array kRoles{"gate", "up", "down"};
  const Layout& layout = layout_of(first_part);
  for (size_t index = 0; index < matrices.size(); ++index) {
    const int part = first_part + static_cast<int>(index / layout.matrices);
    const size_t place = index % layout.matrices;
    std::string role = experts_ == 0 ? "weight" : part_name(part);
    if (layout.matrices > 1)
      role = fmt::format("{} of {}", kRoles[kRoles.size() - layout.matrices + place], role);
    matrices[index] = checked_matrix(projections[layout.projection_at(place)], matrices[index], role, names);
  }
}

void Storage::check_places(int first_part, std::span<const Projection> projections,
                           std::span<const Matrix> matrices, const Transfer& transfer) const {
  const Layout& layout = layout_of(first_part);
  const Region parts("transfer.storage", readable(transfer) + start_of(first_part),
                     matrices.size() / layout.matrices * layout.bytes);
  const Device holder = transfer.source_memory == BILLFISH_DEVICE_MEMORY ? target_.device : Device();
  for (size_t index = 0; index < matrices.size(); ++index) {
    const Encoding& encoding = projections[layout.projection_at(index % layout.matrices)].encoding;
    check_memory(parts, encoding, matrices[index], holder, transfer.stream);
  }
}

template <typename Params, typename AnyMatrix, typename Byte>
std::vector<Params> Storage::batch_of(int first_part, size_t projection,
                                      const std::vector<AnyMatrix>& matrices, Byte* base) const {
  const Layout& layout = layout_of(first_part);
  std::vector<Params> batch;
  for (size_t first = projection == 0 ? 0 : layout.matrices - 1; first < matrices.size();
       first += layout.matrices) {
    batch.push_back({matrices[first], layout.published[projection].gated ? matrices[first + 1] : AnyMatrix{},
                     base + offset(first_part++, projection)});
  }
  return batch;
}

void Storage::prepare(int first_part, std::vector<Matrix> matrices, const Transfer& transfer) {
  check_transfer(transfer);
  if (matrices.empty()) return;
  const Layout& layout = layout_of(first_part);
  std::deque<std::string> names;
  check_matrices(first_part, layout.published, matrices, names);
  const bool own = transfer.storage == nullptr;
  if (own && own_.size() == 0) own_ = Buffer(target_.device, bytes_);
  uint8_t* base = own ? own_.data() : static_cast<uint8_t*>(transfer.storage);
  const cuda::DeviceScope scope(target_.device);
  check_places(first_part, layout.published, matrices, transfer);

  const size_t count = matrices.size() / layout.matrices;
  const bool on_gpu = target_.device.kind == BILLFISH_CUDA;
  std::vector<Preparation> preparations;
  preparations.reserve(layout.published.size());
  for (size_t number = 0; number < layout.published.size(); ++number) {
    preparations.emplace_back(*backend_, target_, layout.published[number],
                              batch_of<PackParams>(first_part, number, matrices, base),
                              on_gpu ? transfer.source_memory : BILLFISH_HOST_MEMORY, transfer.stream);
  }

  // If writing fails half way, these parts hold neither the old weights nor the new, and must not pass for
  // either.
  uint8_t* headers = base + start_of(first_part);
  // Before writing the headers, whose small pages would rule out huge ones around them.
  if (!on_gpu) prefer_huge_pages(headers, count * layout.bytes);
  if (own) mark(first_part, count, false);
  const auto write_headers = [&](const std::vector<Header>& each) {
    copy_rows(target_.device, headers, layout.bytes, each.data(), kHeaderBytes, kHeaderBytes, count,
              transfer.stream);
  };
  const std::vector<Header> blank(count);
  write_headers(blank);
  std::vector<PreparedPart> prepared(count);
  for (const Preparation& preparation : preparations) preparation.write(prepared);
  std::vector<Header> written(count, {{kHeaderMagic, layout.hash}});
  for (size_t index = 0; index < count; ++index) {
    std::ranges::copy(prepared[index].records, written[index].records.begin());
    parts_[first_part + index] = prepared[index];
  }
  write_headers(written);
  if (on_gpu) cuda::synchronize(transfer.stream);
  if (own) mark(first_part, count, true);
}

void Storage::export_to(int first_part, std::vector<Destination> destinations,
                        const Transfer& transfer) const {
  check_transfer(transfer);
  std::vector<Matrix> matrices(destinations.size());
  std::transform(destinations.begin(), destinations.end(), matrices.begin(), as_matrix);
  if (matrices.empty()) return;
  const Layout& layout = layout_of(first_part);
  std::deque<std::string> names;
  check_matrices(first_part, layout.projections, matrices, names);
  const cuda::DeviceScope scope(target_.device);
  Header header{};
  for (size_t index = 0; index < matrices.size(); ++index) {
    const size_t place = index % layout.matrices;
    if (place == 0) header = header_of(first_part + static_cast<int>(index / layout.matrices), transfer);
    require_recorded_dtypes(matrices[index], header.records[place]);
    destinations[index].values_stride = matrices[index].values_stride;
    destinations[index].scales_stride = matrices[index].scales_stride;
    destinations[index].bias_stride = matrices[index].bias_stride;
  }
  check_places(first_part, layout.projections, matrices, transfer);

  for (size_t number = 0; number < layout.projections.size(); ++number) {
    const Projection& projection = layout.projections[number];
    const auto batch = batch_of<UnpackParams>(first_part, number, destinations, readable(transfer));
    if (target_.device.kind == BILLFISH_CUDA && transfer.source_memory == BILLFISH_HOST_MEMORY) {
      export_to_host(*backend_, target_, projection, batch, transfer.stream);
    } else {
      backend_->export_weights(target_, projection, batch, transfer.stream);
    }
  }
}

std::vector<Record> Storage::records(const Transfer& transfer) const {
  check_transfer(transfer);
  const cuda::DeviceScope scope(target_.device);
  std::vector<Record> all;
  for (int part = 0; part < std::ssize(parts_); ++part) {
    const Header header = header_of(part, transfer);
    all.insert(all.end(), header.records.begin(), header.records.begin() + matrices_of(part));
  }
  return all;
}

const uint8_t* Storage::for_run(const void* given) const {
  if (given != nullptr) {
    require_aligned("call.storage", given, kBufferAlignment);
    return static_cast<const uint8_t*>(given);
  }
  if (first_missing_ < std::ssize(parts_)) require_in_own_storage("call.storage", first_missing_);
  return own_.data();
}

void Storage::check_in_run(const uint8_t* base, int part) const {
  check_header("call.storage", part, load_unaligned<HeaderPrefix>(base + start_of(part)));
}

void Storage::check_header(const char* name, int part, const HeaderPrefix& header) const {
  if (header.mark != kHeaderMagic)
    fail(BILLFISH_INVALID_ARGUMENT, "{} is not prepared in {}", part_name(part), name);
  if (header.layout != layout_of(part).hash) {
    fail(BILLFISH_INVALID_ARGUMENT,
         "{} in {} was prepared for another shape, format, kind of device, type of activations or version of "
         "Billfish",
         part_name(part), name);
  }
}

void Storage::require_in_own_storage(const char* name, int part) const {
  if (is_in_own_storage_[part]) return;
  fail(BILLFISH_INVALID_ARGUMENT, "{} is null, but {} is not prepared in the layer's own storage", name,
       part_name(part));
}

const uint8_t* Storage::readable(const Transfer& transfer) const {
  return transfer.storage == nullptr ? own_.data() : static_cast<const uint8_t*>(transfer.storage);
}

Header Storage::header_of(int part, const Transfer& transfer) const {
  if (transfer.storage == nullptr) require_in_own_storage("transfer.storage", part);
  const billfish_memory memory =
      target_.device.kind == BILLFISH_CUDA ? BILLFISH_DEVICE_MEMORY : BILLFISH_HOST_MEMORY;
  Header header{};
  read_bytes(&header, readable(transfer) + start_of(part), sizeof header, memory, transfer.stream);
  check_header("transfer.storage", part, header);
  return header;
}

void Storage::mark(int first_part, size_t parts, bool prepared) {
  const auto begin = is_in_own_storage_.begin();
  std::fill_n(begin + first_part, parts, prepared);
  first_missing_ = static_cast<int>(std::find(begin, is_in_own_storage_.end(), false) - begin);
}

}  // namespace billfish::api
