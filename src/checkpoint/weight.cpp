#include "checkpoint/weight.hpp"

#include <algorithm>
#include <bit>

#include "checkpoint/format_names.hpp"

namespace billfish::checkpoint {
namespace {

constexpr auto kCalibrationEndings = std::to_array<std::string_view>(
    {"input_scale", "input_global_scale", "input_zero_point", "input_scale_ub", "activation_scale",
     "output_scale", ".k_scale", ".v_scale", ".k_bias", ".v_bias", "amax"});

// What each part is called after the weight's name and a dot, in the order of StoredWeight::Part. A stack is
// a parameter and no module, so its parts may follow an underscore, and its values may have only its name.
constexpr auto kPartWords = std::to_array<std::array<std::string_view, 6>>({
    {"weight", "weight_packed", "qweight", "packed", "blocks", "weight.blocks"},
    {"scale", "weight_scale_inv", "weight_scale", "scale_inv", "scales", "weight.scales"},
    {"weight_scale_2", "weight_global_scale", "scale_2", "global_scale"},
    {"bias"},
    {"qzeros"},
    {"g_idx", "weight_g_idx"},
    {"weight_shape", "shape"},
});

constexpr auto kIntegerDtypes = std::to_array<std::string_view>({"I16", "U16", "I32", "U32", "I64", "U64"});
constexpr int kInt4sInAWord = 8;

using ScaleDtype = std::pair<std::string_view, DType>;
constexpr auto kScaleDtypes = std::to_array<ScaleDtype>({{"F8_E8M0", BILLFISH_E8M0},
                                                         {"U8", BILLFISH_E8M0},
                                                         {"F8_E4M3", BILLFISH_E4M3},
                                                         {"F32", BILLFISH_F32},
                                                         {"BF16", BILLFISH_BF16},
                                                         {"F16", BILLFISH_F16}});

bool is_one_of(std::string_view text, std::span<const std::string_view> choices) {
  return !text.empty() && std::ranges::find(choices, text) != choices.end();
}

[[noreturn]] void refuse_format(const std::string& evidence, std::string_view meaning) {
  fail(BILLFISH_UNSUPPORTED, "{}, which means {}; Billfish reads {}", evidence, meaning, kFormatList);
}

// UNSET for a dtype that no format's scales have.
DType scales_dtype_of(const Tensor& scales) {
  const auto* found = std::ranges::find(kScaleDtypes, scales.dtype, &ScaleDtype::first);
  return found == kScaleDtypes.end() ? BILLFISH_DTYPE_UNSET : found->second;
}

bool is_int4(billfish_format format) { return format_info(format).element == kInt4; }
bool is_fp8(billfish_format format) { return format_info(format).element == kE4m3; }

bool is_wide_float(DType dtype) { return dtype != BILLFISH_DTYPE_UNSET && dtype_bytes(dtype) > 1; }

Dimensions grid_of(const Encoding& encoding, const WeightShape& shape) {
  return {scale_rows(encoding, shape.features), scale_columns(encoding, shape.k)};
}

Dimensions turned(Dimensions shape, bool inputs_first) {
  if (inputs_first && shape.size() == 2) std::swap(shape[0], shape[1]);
  return shape;
}

// `shape` is of one matrix's scales.
bool is_single(const Dimensions& shape, bool joined) {
  return shape.empty() || shape == Dimensions{1} || shape == Dimensions{1, 1} ||
         (joined && shape == Dimensions{2});
}

}  // namespace

bool is_calibration(std::string_view tensor) {
  return std::ranges::any_of(kCalibrationEndings, [tensor](auto ending) { return tensor.ends_with(ending); });
}

// ---- Finding the tensors ----

TensorStore::Listing StoredWeight::listing(const TensorStore& tensors, const std::string& name,
                                           bool stacked) {
  return tensors.names_under(stacked ? name : name + '.');
}

StoredWeight::StoredWeight(const TensorStore& tensors, const ModelConfig& config, std::string name,
                           int experts)
    : tensors_(tensors), config_(config), name_(std::move(name)), experts_(experts) {
  sort_parts();
  if (parts_[kValues] == nullptr) {
    const bool plural = parts_[kScales] != nullptr && parts_[kScales]->name.ends_with("scales");
    parts_[kValues] = &missing(experts_ > 0 ? (plural ? "_blocks" : "") : (plural ? ".qweight" : ".weight"));
  }
  const Tensor& values = *parts_[kValues];
  const auto* names = std::ranges::find_if(
      kFormatNames, [&](const FormatNames& each) { return is_one_of(values.dtype, each.value_dtypes); });
  // Other tools keep integers in a ".weight", in orders of their own.
  if (names == kFormatNames.end() ||
      (is_int4(names->format) && !is_gptq() && !values.name.ends_with("packed"))) {
    const std::string dtype_text = fmt::format("{} has dtype {}", values.label(), values.dtype);
    if (is_one_of(values.dtype, kIntegerDtypes))
      refuse_format(dtype_text, "an integer format that Billfish lacks");
    fail(BILLFISH_UNSUPPORTED, "{}, but must be {}", dtype_text, kValueDtypeList);
  }
  format_ = is_fp8(names->format) ? BILLFISH_FP8_BLOCK : names->format;
  require_usable_parts();
}

// Zero points, smoothing factors, rotations and low-rank corrections all change the product.
void StoredWeight::sort_parts() {
  for (const TensorStore::Entry& listed : listing(tensors_, name_, experts_ > 0)) {
    const std::string_view ending = listed.name.substr(name_.size());
    const std::string_view word = ending.starts_with('.') || ending.starts_with('_') ? ending.substr(1) : "";
    const auto* words = std::ranges::find_if(
        kPartWords, [&](const auto& each) { return ending.empty() || is_one_of(word, each); });
    if (words == kPartWords.end() || words == &kPartWords[kBias]) {
      if (is_calibration(ending) || only_selects(config_.layout, listed.name)) continue;
    }
    if (words == kPartWords.end()) {
      if (word.ends_with("zero_point"))
        refuse_format(fmt::format("{} has {}", tensors_.source(), listed.name), "zero points");
      fail(BILLFISH_UNSUPPORTED, "{}: {} comes with {}, whose arithmetic Billfish does not know",
           tensors_.source(), name_, listed.name);
    }
    const Tensor*& part = parts_[words - kPartWords.begin()];
    if (part != nullptr) {
      fail(BILLFISH_BAD_DATA, "{}: there is both {} and {}, and no way to choose between them",
           tensors_.source(), part->name, listed.name);
    }
    part = &tensors_.at(listed);
  }
}

// A tensor that must be there is asked for under its likeliest name, which the error then gives.
const Tensor& StoredWeight::missing(std::string_view ending) const {
  return tensors_.at(name_ + std::string(ending));
}

void StoredWeight::require_usable_parts() {
  const Tensor& values = *parts_[kValues];
  const auto refuse_any = [&](std::initializer_list<Part> parts) {
    for (const Part part : parts) {
      if (parts_[part] == nullptr) continue;
      fail(BILLFISH_BAD_DATA, "{} has dtype {}, which has no use for {}", values.label(), values.dtype,
           parts_[part]->name);
    }
  };
  const bool e2m1 = is_e2m1({format_});
  if (!e2m1) refuse_any({kGlobalScale});
  if (!is_int4(format_)) refuse_any({kColumnGroups});
  if (!is_int4(format_) || !is_gptq()) refuse_any({kZeroPoints});
  if (!has_scales({format_})) return refuse_any({kScales});

  if (parts_[kScales] == nullptr) {
    std::string_view ending = ".weight_scale";
    if (values.name.ends_with(".weight") && parts_[kGlobalScale] == nullptr && values.dtype != "U8")
      ending = config_.layout.scales;
    if (experts_ > 0 && !values.name.ends_with(".weight"))
      ending = values.name.ends_with("blocks") ? "_scales" : "_scale_inv";
    parts_[kScales] = &missing(is_gptq() ? ".scales" : ending);
  }
  if (e2m1) choose_four_bit_format();
  // Any tool may have widened the scales. Bytes are e8m0, unless they can only be NVFP4's e4m3.
  if (is_int4(format_)) {
    static_cast<void>(parts_[kScales]->float_dtype());
  } else {
    parts_[kScales]->require_dtype(
        {has_global_scale({format_}) ? "F8_E4M3" : "F8_E8M0", "U8", "F32", "BF16", "F16"});
  }
}

void StoredWeight::choose_four_bit_format() {
  const Tensor& values = *parts_[kValues];
  const Tensor& scales = *parts_[kScales];
  const DType dtype = scales_dtype_of(scales);
  const auto has_groups_of = [&](int64_t group) {
    return is_wide_float(dtype) && scales.bytes / dtype_bytes(dtype) == values.bytes / (group / 2);
  };
  // DeepSeek's ".scale" never comes with a global scale. Under other names, one is missing.
  if (parts_[kGlobalScale] == nullptr && !scales.name.ends_with(".scale") &&
      (dtype == BILLFISH_E4M3 || has_groups_of(kNvBlock))) {
    const std::string ending = values.name.ends_with("packed") ? "weight_global_scale" : "weight_scale_2";
    parts_[kGlobalScale] = &missing((experts_ > 0 ? '_' : '.') + ending);
  }
  format_ = parts_[kGlobalScale] != nullptr ? BILLFISH_NVFP4 : BILLFISH_MXFP4;
  if (!has_global_scale({format_}) && is_wide_float(dtype) && !has_groups_of(kMxBlock)) {
    refuse_format(fmt::format("{} has dtype {}, and {} has dtype {} and shape {}", values.label(),
                              values.dtype, scales.name, scales.dtype, shape_text(scales.shape)),
                  "an integer format that Billfish lacks");
  }
}

// ---- Their shapes ----

bool StoredWeight::is_gptq() const { return parts_[kValues]->name.ends_with("qweight"); }

int StoredWeight::values_per_element() const {
  if (is_int4(format_)) return kInt4sInAWord;
  return is_e2m1({format_}) && parts_[kValues]->dtype != "F4" ? 2 : 1;
}

Dimensions StoredWeight::stacked(Dimensions shape) const {
  if (experts_ > 0) shape.insert(shape.begin(), experts_);
  return shape;
}

Dimensions StoredWeight::values_shape(const WeightShape& shape, bool inputs_first) const {
  // gpt-oss splits each row into its blocks.
  if (parts_[kValues]->name.ends_with("blocks"))
    return stacked({shape.features, shape.k / kMxBlock, kMxBlock / values_per_element()});
  return stacked(turned({shape.features, shape.k / values_per_element()}, inputs_first));
}

bool StoredWeight::fits(const WeightShape& shape, bool inputs_first) const {
  const Tensor& values = *parts_[kValues];
  const bool may_turn = experts_ > 0 && values.dtype != "F4" && !values.name.ends_with("blocks");
  if (is_gptq() ? !inputs_first : inputs_first && !may_turn) return false;
  return values.shape == values_shape(shape, inputs_first);
}

// Of one matrix's scales, with the features first. A stack may have one scale for all its matrices.
Dimensions StoredWeight::grid_shape(const Tensor& tensor, bool inputs_first) const {
  Dimensions shape = tensor.shape;
  if (experts_ > 0 && !shape.empty() && shape[0] == experts_) {
    shape.erase(shape.begin());
  } else if (experts_ > 0 && !is_single(shape, /*joined=*/false)) {
    fail(BILLFISH_BAD_DATA, "{} has shape {}, but the config has {} experts", tensor.label(),
         shape_text(shape), experts_);
  }
  if (shape.size() == 4 && shape[1] == 1 && shape[3] == 1) shape = {shape[0], shape[2]};  // ModelOpt's
  return turned(shape, inputs_first);
}

StoredArray StoredWeight::array_of(const Tensor& tensor, DType dtype, int64_t rows, int64_t columns,
                                   bool inputs_first) const {
  const int64_t bytes = std::max(dtype_bits(tensor.dtype).value_or(0) / 8, 1);
  return {.tensor = &tensor,
          .dtype = dtype,
          .row_stride = inputs_first ? bytes : columns * bytes,
          .column_stride = inputs_first ? rows * bytes : bytes,
          .expert_stride = rows * columns * bytes};
}

StoredArray StoredWeight::single_scale(const Tensor& tensor, DType dtype, bool joined) const {
  const Dimensions shape = grid_shape(tensor, false);
  if (!is_single(shape, joined)) tensor.require_shape(stacked({1}));
  const int64_t bytes = dtype_bytes(dtype);
  return {.tensor = &tensor,
          .dtype = dtype,
          .expert_stride = experts_ > 0 && tensor.bytes > bytes ? tensor.bytes / experts_ : 0,
          .up_offset = shape == Dimensions{2} ? bytes : 0};
}

// The block size comes from the config. Dividing the matrix's sides by the grid's would be wrong wherever the
// last block is ragged.
Encoding StoredWeight::fp8_encoding(const WeightShape& shape, bool inputs_first) const {
  const Tensor& scales = *parts_[kScales];
  const Dimensions grid = grid_shape(scales, inputs_first);
  const Encoding* found = nullptr;
  for (const Encoding& block : config_.fp8_blocks) {
    // Nothing says which way an oblong block lies in a transposed matrix.
    if (grid != grid_of(block, shape) || (inputs_first && block.block_rows != block.block_k)) continue;
    if (found == nullptr) found = &block;
    if ((grid[0] > 1 && block.block_rows != found->block_rows) ||
        (grid[1] > 1 && block.block_k != found->block_k)) {
      fail(BILLFISH_UNSUPPORTED,
           "{} has shape {}, which fits both the config's {} x {} and its {} x {} blocks", scales.label(),
           shape_text(scales.shape), found->block_rows, found->block_k, block.block_rows, block.block_k);
    }
  }
  if (found != nullptr) return *found;
  if (is_single(grid, shape.joined)) return kWholeMatrix;
  const bool one_in_a_row = grid == Dimensions{shape.features} || grid == Dimensions{shape.features, 1};
  const bool mx = grid == grid_of({BILLFISH_MXFP8}, shape);
  if (mx && !(one_in_a_row && is_wide_float(scales_dtype_of(scales)))) return {BILLFISH_MXFP8};
  if (one_in_a_row) return {BILLFISH_FP8_ROW};
  if (grid.size() == 2 && grid[0] == shape.features) {
    refuse_format(fmt::format("{} has shape {}", scales.label(), shape_text(scales.shape)),
                  "FP8 with a row's scales for groups of other than 32");
  }
  const Encoding& usual = config_.fp8_blocks.front();
  fail(BILLFISH_BAD_DATA, "{} has shape {}, but {} x {} weights in the config's {} x {} blocks need shape {}",
       scales.label(), shape_text(scales.shape), shape.features, shape.k, usual.block_rows, usual.block_k,
       shape_text(stacked(turned(grid_of(usual, shape), inputs_first))));
}

// Without the config's word, only a power of two that divides the row rules out a ragged last group.
Encoding StoredWeight::int4_encoding(int64_t k, bool inputs_first) const {
  const Tensor& scales = *parts_[kScales];
  const Dimensions grid = grid_shape(scales, inputs_first);
  const int64_t groups = grid.size() == 2 ? std::max<int64_t>(grid[1], 1) : 1;
  const auto is_it = [&](int group) { return ceil_div(k, group) == groups; };
  const auto stated = std::ranges::find_if(config_.int4_groups, is_it);
  if (stated != config_.int4_groups.end() &&
      (groups == 1 || std::ranges::count_if(config_.int4_groups, is_it) == 1))
    return {BILLFISH_INT4, 0, *stated};
  if (groups == 1) return {BILLFISH_INT4, 0, kWholeRow};
  const int64_t group = k / groups;
  if (k % groups != 0 || group < kDepthMultiple || !std::has_single_bit(static_cast<uint64_t>(group))) {
    fail(BILLFISH_UNSUPPORTED,
         "{} has {} groups for {} columns, but the config must give one group_size that fits, a multiple of "
         "{}",
         scales.label(), groups, k, kDepthMultiple);
  }
  return {BILLFISH_INT4, 0, static_cast<int32_t>(group)};
}

StoredArray StoredWeight::scales_of(const Encoding& encoding, const WeightShape& shape,
                                    bool inputs_first) const {
  const Tensor& scales = *parts_[kScales];
  const DType dtype =
      has_global_scale({format_}) && scales.dtype == "U8" ? BILLFISH_E4M3 : scales_dtype_of(scales);
  const Dimensions grid = grid_of(encoding, shape);
  const Dimensions found = grid_shape(scales, inputs_first);
  if (format_info(encoding).variable_rows && is_single(found, shape.joined))
    return single_scale(scales, dtype, shape.joined);
  if (!is_fp8(format_)) scales.require_shape(stacked(turned(grid, inputs_first)));
  return array_of(scales, dtype, grid[0], grid[1], inputs_first);
}

Int4Extras StoredWeight::int4_extras(const Encoding& encoding, const WeightShape& shape) const {
  Int4Extras extras{.column_groups = parts_[kColumnGroups], .zero = config_.gptq_zero};
  if (extras.column_groups != nullptr) extras.column_groups->require_shape(stacked({shape.k}));
  if (experts_ == 0) extras.shape = parts_[kShape];
  if (extras.shape != nullptr) extras.shape->require_shape({2});
  if (!is_gptq()) return extras;
  const Tensor& zeros = parts_[kZeroPoints] != nullptr ? *parts_[kZeroPoints] : missing(".qzeros");
  zeros.require_dtype({"I32"});
  if (zeros.shape != stacked({scale_columns(encoding, shape.k), shape.features / kInt4sInAWord})) {
    refuse_format(
        fmt::format("{} has shape {} for {} outputs", zeros.label(), shape_text(zeros.shape), shape.features),
        "integers that are not 4 bits wide");
  }
  extras.zero_points = &zeros;
  if (!shape.bias) extras.zero_bias = parts_[kBias];
  return extras;
}

StoredMatrix StoredWeight::as_shaped(const WeightShape& shape, bool inputs_first) const {
  const Tensor& values = *parts_[kValues];
  const auto [features, k, joined, has_bias] = shape;
  if (is_gptq() && !values.shape.empty() && !parts_[kScales]->shape.empty() &&
      parts_[kScales]->shape.back() / kInt4sInAWord == values.shape.back()) {
    refuse_format(fmt::format("{} is packed along its outputs", values.label()), "AWQ, with its zero points");
  }
  if (is_gptq() || !fits(shape, inputs_first)) inputs_first = is_gptq() || fits(shape, true);
  if (!fits(shape, inputs_first)) {
    // Only the shape tells integers of another width.
    fail(is_int4(format_) ? BILLFISH_UNSUPPORTED : BILLFISH_BAD_DATA,
         "{} has shape {}, but the config's {} x {} weights {}in dtype {} need shape {}", values.label(),
         shape_text(values.shape), features, k, is_int4(format_) ? "as 4-bit integers " : "", values.dtype,
         shape_text(values_shape(shape, inputs_first)));
  }
  Encoding encoding{format_};
  if (k % k_multiple(encoding) != 0) {
    fail(BILLFISH_BAD_DATA, "{} has {} values in a row, but {} needs a multiple of {}", values.label(), k,
         format_name(encoding), k_multiple(encoding));
  }
  if (is_fp8(format_)) encoding = fp8_encoding(shape, inputs_first);
  if (is_int4(format_)) {
    encoding = int4_encoding(k, inputs_first);
    if (parts_[kScales]->dtype == "F32") encoding.block_rows = BILLFISH_F32_SCALES;
  }

  StoredMatrix matrix{encoding, features, k};
  const bool plain = !has_scales(encoding);
  matrix.values = array_of(values, plain ? values.float_dtype() : BILLFISH_DTYPE_UNSET, features,
                           k / (is_e2m1(encoding) ? 2 : values_per_element()), inputs_first);
  if (!plain) matrix.scales = scales_of(encoding, shape, inputs_first);
  if (const Tensor* global = parts_[kGlobalScale]) {
    matrix.global_scale = single_scale(*global, global->float_dtype(), joined);
    matrix.global_scale_divides =
        global->name.ends_with("global_scale");  // compressed-tensors'; ModelOpt's multiplies
  }
  if (is_int4(format_)) matrix.extras = int4_extras(encoding, shape);
  if (has_bias) {
    const Tensor& bias =
        parts_[kBias] != nullptr ? *parts_[kBias] : missing(experts_ > 0 ? "_bias" : ".bias");
    bias.require_shape(stacked({features}));
    matrix.bias = array_of(bias, bias.float_dtype(), features, 1, false);
  } else if (parts_[kBias] != nullptr && matrix.extras.zero_bias == nullptr) {
    fail(BILLFISH_UNSUPPORTED, "{}: the model has {}, but this family has no bias there", tensors_.source(),
         parts_[kBias]->name);
  }
  return matrix;
}

StoredMatrix StoredWeight::as_found() const {
  const Tensor& values = *parts_[kValues];
  const Dimensions shape = turned(values.shape, is_gptq());
  if (shape.size() != 2 || shape[0] < 1 || shape[0] > kMaxDimension || shape[1] < 1 ||
      shape[1] > kMaxDimension / values_per_element()) {
    fail(BILLFISH_BAD_DATA, "{} has shape {}, but must be a matrix of 1 to {} values a side", values.label(),
         shape_text(values.shape), kMaxDimension);
  }
  return as_shaped({shape[0], shape[1] * values_per_element(), /*joined=*/false, parts_[kBias] != nullptr});
}

}  // namespace billfish::checkpoint
