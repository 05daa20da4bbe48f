// The Python bindings of layers and checkpoints, and what Python asks about the library as a whole.
#include <nlohmann/json.hpp>

#include "api/checkpoint_handle.hpp"
#include "core/call_checks.hpp"
#include "core/tensor_binding.hpp"
#include "formats/shape.hpp"

namespace billfish::binding {
namespace {

using Json = nlohmann::json;

// Tensors' names come from files, and need not be UTF-8.
void answer(Arguments& arguments, const Json& json) {
  arguments.result = json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

int64_t address_of(const void* pointer) { return reinterpret_cast<intptr_t>(pointer); }

// The dtypes that a tensor of a format's values may have, the usual one first.
std::vector<std::string_view> values_dtypes(const FormatInfo& format) {
  if (format.element == kE2m1) return {kUint8, kInt8, kFloat4Pairs};
  // Words, as they are published. Bytes with float scales might as well be MXFP4 that a tool has widened.
  if (format.element.bits < 8) return {kInt32};
  if (format.element == kE4m3) return {kFloat8};
  return {format.element.bits == 8 ? kInt8 : kBfloat16};
}

// How many values one entry of the usual dtype holds.
int values_per_entry(const FormatInfo& format) {
  return std::max((values_dtypes(format)[0] == kInt32 ? 32 : 8) / format.element.bits, 1);
}

// "auto" is Python's own: int8 on a CPU, and exact on a GPU.
constexpr std::array<std::string_view, 4> kActivations{"exact", "fp8", "int8", "auto"};
constexpr std::array kVerdicts{"chosen", "outranked", "excluded", "declined", "failed_probe"};

void formats(Arguments& arguments) {
  Json table;
  for (const FormatInfo& format : kFormats) {
    std::vector<std::string_view> scales;
    for (const DType dtype : format.scale_dtypes()) scales.push_back(torch_name(dtype));
    table.push_back({{"name", format.name},
                     {"number", format.id},
                     {"bits", format.element.bits},
                     {"values_per_entry", values_per_entry(format)},
                     {"values_dtypes", values_dtypes(format)},
                     {"scales_dtypes", scales},
                     {"block", {format.block_rows, format.block_k}},
                     {"variable", {format.variable_rows, format.variable_k}},
                     {"k_multiple", format.k_multiple},
                     {"global_scale", format.global_scale},
                     {"can_quantize", format.can_quantize}});
  }
  answer(arguments, table);
}

void probe_operation(Arguments& arguments) {
  const char* operation = arguments.text("operation");
  check(billfish_probe(operation, arguments.device("device"), 0, nullptr));
}

// ---- Creating and describing ----

// A layer without experts is linear.
struct LayerSpec {
  billfish_experts_shape shape;
  billfish_options options;

  [[nodiscard]] billfish_linear_shape linear_shape() const {
    return {sizeof(billfish_linear_shape), shape.width, shape.hidden, shape.encoding, shape.gate_up_bias};
  }
};

// The fields of Python's Spec, and then what a call decides.
LayerSpec read_spec(Arguments& arguments) {
  billfish_experts_shape shape{.struct_size = sizeof shape};
  shape.hidden = arguments.int64("hidden");
  shape.width = arguments.int64("width");
  shape.encoding = arguments.encoding();
  shape.experts = arguments.int32("experts");
  shape.shared_width = arguments.int64("shared_width");
  shape.shared_encoding = arguments.encoding();
  shape.gating = arguments.choice<billfish_gating>("gating", kGatings);
  shape.limit = static_cast<float>(arguments.real("limit"));
  shape.gate_up_bias = arguments.int32("gate_up_bias");
  shape.down_bias = arguments.int32("down_bias");
  billfish_options options{.struct_size = sizeof options};
  options.activations = arguments.choice<billfish_activations>("activations", kActivations);
  options.backend = arguments.optional_text("backend");
  options.batch_invariant = arguments.int32("batch_invariant");
  options.lossy_changes = arguments.int32("allow_requantizing") != 0 ? BILLFISH_ALLOW_REQUANTIZING : 0;
  options.power_of_two_scales = arguments.int32("power_of_two_scales");
  options.widen_weights = arguments.int32("widen_weights");
  options.weights_in_place = arguments.int32("weights_in_place");
  shape.slope = static_cast<float>(arguments.real("slope"));
  shape.up_limit = static_cast<float>(arguments.real("up_limit"));
  shape.shared_limit = static_cast<float>(arguments.real("shared_limit"));
  shape.weights_on_input = arguments.int32("weights_on_input");
  shape.shared_gate = arguments.int32("shared_gate");
  shape.has_down_encodings = 1;
  shape.down_encoding = arguments.encoding();
  shape.shared_down_encoding = arguments.encoding();
  shape.latent = arguments.int64("latent");
  shape.latent_in_encoding = arguments.encoding();
  shape.latent_out_encoding = arguments.encoding();

  options.device = arguments.device("device");
  options.dtype = dtype_of("the input", arguments.text("dtype"));
  shape.top_k = arguments.int32("top_k");
  if (kActivations[options.activations] == "auto") {
    options.activations =
        options.device.kind == BILLFISH_CPU ? BILLFISH_ACTIVATIONS_INT8 : BILLFISH_ACTIVATIONS_EXACT;
  }
  return {shape, options};
}

Json report_of(const billfish_candidate* candidate) {
  Json report = Json::array();
  for (; candidate != nullptr; candidate = candidate->next) {
    const bool chosen = candidate->verdict == BILLFISH_CHOSEN;
    report.push_back({candidate->backend, kVerdicts.at(candidate->verdict), candidate->reason,
                      chosen ? Json(kActivations.at(candidate->activations)) : Json(),
                      candidate->needs_power_of_two_scales != 0});
  }
  return report;
}

billfish_layer_info info_of(const billfish_layer* layer) {
  billfish_layer_info info{.struct_size = sizeof info};
  check(billfish_layer_describe(layer, &info));
  return info;
}

void create_layer(Arguments& arguments) {
  const LayerSpec spec = read_spec(arguments);
  const billfish_linear_shape linear = spec.linear_shape();
  billfish_layer* layer = nullptr;
  check(spec.shape.experts == 0 ? billfish_linear_create(&linear, &spec.options, &layer)
                                : billfish_experts_create(&spec.shape, &spec.options, &layer));
  answer(arguments, address_of(layer));
}

void plan_layer(Arguments& arguments) {
  const LayerSpec spec = read_spec(arguments);
  const billfish_linear_shape linear = spec.linear_shape();
  const int32_t architecture = arguments.int32("architecture");
  billfish_candidate* report = nullptr;
  check(spec.shape.experts == 0 ? billfish_linear_plan(&linear, &spec.options, architecture, &report)
                                : billfish_experts_plan(&spec.shape, &spec.options, architecture, &report));
  const std::unique_ptr<billfish_candidate, decltype(&billfish_plan_destroy)> owner(report,
                                                                                    billfish_plan_destroy);
  answer(arguments, report_of(report));
}

void describe_layer(Arguments& arguments) {
  const billfish_layer_info info = info_of(arguments.handle<billfish_layer>("layer"));
  answer(arguments, {{"backend", info.backend},
                     {"storage_bytes", info.storage_bytes},
                     {"exact_matrices", info.exact_matrices},
                     {"requantization_error", info.requantization_error},
                     {"report", report_of(info.report)}});
}

// ---- Preparing and exporting ----

billfish_transfer read_transfer(Arguments& arguments) {
  const Tensor storage = arguments.tensor("storage");
  return {.struct_size = sizeof(billfish_transfer),
          .storage = storage.data,
          .storage_bytes = static_cast<size_t>(storage.numel() * storage.element_bytes),
          .stream = arguments.stream()};
}

// The fields of Python's Weight. The C entries cannot see a tensor's size. The first matrix sets `device`.
Matrix read_matrix(Arguments& arguments, std::string_view& device) {
  const char* name = arguments.text("name");
  const Tensor values = arguments.optional_tensor_anywhere({name, ".values"});
  const Tensor scales = arguments.optional_tensor_anywhere({name, ".scales"});
  const Tensor global_scale = arguments.optional_tensor_anywhere({name, ".global_scale"});
  const Tensor bias = arguments.optional_tensor_anywhere({name, ".bias"});
  const Encoding encoding = arguments.encoding();
  values.require_rank(2);
  const int64_t features = values.size(0);
  const int64_t k = values.size(1) * values.element_bytes * 8 / format_info(encoding).element.bits;
  require_range({name, ".block[0]"}, block_rows(encoding), 1, INT32_MAX);
  require_range({name, ".block[1]"}, block_k(encoding), 1, INT32_MAX);
  scales.require_shape({scale_rows(encoding, features), scale_columns(encoding, k)});
  bias.require_shape({features});
  if (global_scale && (global_scale.dtype != kFloat32 || global_scale.numel() != 1))
    fail(BILLFISH_INVALID_ARGUMENT, "{}.global_scale must be one float32", name);
  if (device.empty()) device = values.device;
  for (const Tensor* each : {&values, &scales, &global_scale, &bias}) each->require_device(device);
  values.require_dense_rows();
  scales.require_dense_rows();
  if (bias.size(0) > 1 && bias.stride(0) == 0) bias.refuse_strides("must not be broadcast");
  Matrix matrix{sizeof matrix,
                name,
                arguments.text("scales_name"),
                features,
                k,
                values.data,
                values.stride(0),
                scales.data,
                scales.stride(0),
                bias.data,
                bias.stride(0),
                scales.code(),
                bias.code(),
                global_scale.data,
                arguments.text("global_scale_name")};
  matrix.global_scale_divides = arguments.int32("global_scale_divides");
  return matrix;
}

// The inverse of as_matrix. The memory is a tensor's, so it may be written.
Destination as_destination(const Matrix& from) {
  const auto writable = [](const void* memory) { return const_cast<void*>(memory); };
  return {sizeof(Destination),   from.features,       from.k,
          writable(from.values), from.values_stride,  writable(from.scales),
          from.scales_stride,    writable(from.bias), from.bias_stride,
          from.scales_dtype,     from.bias_dtype,     writable(from.global_scale)};
}

// Reads the matrices of each part from `first` on, which are the last so many of gate, up and down.
template <auto kForLinear, auto kForExperts, typename Convert>
void transfer_weights(Arguments& arguments, Convert convert) {
  billfish_transfer transfer = read_transfer(arguments);
  auto* layer = arguments.handle<billfish_layer>("layer");
  const int32_t first = arguments.int32("the first expert");
  const int32_t roles = arguments.int32("the matrices of a part");
  require_range("the matrices of a part", roles, 1, 3);
  std::array<std::vector<decltype(convert(Matrix{}))>, 3> matrices;
  std::string_view device;
  do {
    for (int role = 3 - roles; role < 3; ++role)
      matrices[role].push_back(convert(read_matrix(arguments, device)));
  } while (arguments.has_more());
  transfer.source_memory = device == "cpu" ? BILLFISH_HOST_MEMORY : BILLFISH_DEVICE_MEMORY;
  const auto& [gate, up, down] = matrices;
  check(info_of(layer).experts == 0 ? kForLinear(layer, down.data(), &transfer)
                                    : kForExperts(layer, first, static_cast<int32_t>(down.size()),
                                                  gate.data(), up.data(), down.data(), &transfer));
}

void prepare_weights(Arguments& arguments) {
  transfer_weights<billfish_linear_prepare, billfish_experts_prepare>(arguments,
                                                                      [](Matrix each) { return each; });
}

void export_weights(Arguments& arguments) {
  transfer_weights<billfish_linear_export, billfish_experts_export>(arguments, as_destination);
}

void layer_records(Arguments& arguments) {
  const billfish_transfer transfer = read_transfer(arguments);
  const auto* layer = arguments.handle<billfish_layer>("layer");
  std::vector<billfish_record> records(info_of(layer).matrices, {.struct_size = sizeof(billfish_record)});
  check(billfish_layer_records(layer, &transfer, std::ssize(records), records.data()));
  Json list;
  for (const billfish_record& record : records) {  // a tensor that the matrix lacks has no dtype
    list.push_back({torch_name(or_bf16(record.scales_dtype)), torch_name(or_bf16(record.bias_dtype)),
                    record.global_scale_divides != 0});
  }
  answer(arguments, list);
}

// ---- Running ----

// Python passes the sizes, since billfish_layer_describe walks every expert.
struct RunningLayer {
  explicit RunningLayer(Arguments& arguments)
      : handle(arguments.handle<billfish_layer>("layer")),
        inputs(arguments.int64("inputs")),
        outputs(arguments.int64("outputs")),
        storage_bytes(arguments.int64("storage_bytes")) {}

  const billfish_layer* handle;
  int64_t inputs;
  int64_t outputs;
  int64_t storage_bytes;
};

// Asks for the workspace, and for the output unless it is given. So it comes after every other check and
// copy.
billfish_call layer_call(Arguments& arguments, const RunningLayer& layer, const Tensor& storage,
                         const Tensor& input, std::string_view dtype, void* output = nullptr) {
  if (!storage.is_contiguous() || storage.numel() * storage.element_bytes < layer.storage_bytes)
    fail(BILLFISH_INVALID_ARGUMENT, "storage must be {} contiguous bytes", layer.storage_bytes);
  storage.make_aligned_in_place();
  billfish_call call{
      .struct_size = sizeof call,
      .tokens = input.require_rows_of(layer.inputs),
      .input = input.data,
      .input_stride = input.make_rows(kGpuLoadBytes),
      .output = output != nullptr ? output : arguments.output(dtype, input.leading(), layer.outputs),
      .storage = storage.data,
      .stream = arguments.stream()};
  check(billfish_layer_workspace_bytes(layer.handle, call.tokens, &call.workspace_bytes));
  call.workspace = arguments.workspace(call.workspace_bytes);
  return call;
}

void run_linear(Arguments& arguments) {
  const Tensor storage = arguments.tensor("storage");
  const Tensor input = arguments.tensor("input");
  const RunningLayer layer(arguments);
  const billfish_call call = layer_call(arguments, layer, storage, input, input.dtype);
  check(billfish_linear_run(layer.handle, &call));
}

// Returns the strides of an e4m3 input's scales: from row to row, and within a row.
std::pair<int64_t, int64_t> input_scale_strides(const Tensor& input, const Tensor& scales) {
  if (!scales) {
    if (input.dtype == kFloat8) fail(BILLFISH_INVALID_ARGUMENT, "an e4m3 input needs input_scales");
    return {};
  }
  if (input.dtype != kFloat8 || scales.dtype != kFloat32) {
    fail(BILLFISH_INVALID_ARGUMENT, "the input is {} with {} scales, but must be float8_e4m3fn with float32",
         input.dtype, scales.dtype);
  }
  scales.require_tokens(input.leading(), {ceil_div(input.size(-1), kInputGroup)});
  scales.make_unbroadcast();
  if (!scales.row_stride()) scales.make_contiguous();
  return {scales.row_stride().value_or(0), scales.stride(-1)};
}

void run_experts(Arguments& arguments) {
  const Tensor storage = arguments.tensor("storage");
  const Tensor input = arguments.tensor("input");
  const Tensor ids = arguments.tensor("topk_ids");
  const Tensor weights = arguments.tensor("topk_weights");
  const Tensor map = arguments.optional_tensor("expert_map");
  const Tensor scales = arguments.optional_tensor("input_scales");
  const Tensor output = arguments.optional_tensor("output");
  const RunningLayer layer(arguments);
  const std::string_view dtype = arguments.text("dtype");

  const int64_t top_k = ids.size(-1);
  const int64_t slots = input.require_rows_of(layer.inputs) * top_k;
  ids.require_tokens(input.leading(), {top_k});
  weights.require_tokens(input.leading(), {top_k});
  weights.require_tokens(ids.leading(), {top_k});
  map.require_dtype({kInt32});
  // Its address would be null, which means no map.
  if (map && map.numel() == 0) fail(BILLFISH_INVALID_ARGUMENT, "expert_map is empty");
  require_range("the size of expert_map", map.numel(), 0, INT32_MAX);
  const billfish_routing routing{.struct_size = sizeof routing,
                                 .ids = ids.data,
                                 .weights = weights.data,
                                 .ids_dtype = ids.code(),
                                 .weights_dtype = weights.code(),
                                 .expert_map = map.as<int32_t>(),
                                 .expert_map_size = static_cast<int32_t>(map.numel()),
                                 .expert_offset = arguments.int32("expert_offset"),
                                 .expected_slots = static_cast<int32_t>(
                                     std::clamp<int64_t>(arguments.int64("expected_slots"), -1, slots)),
                                 .skip_padding = arguments.int32("skip_padding")};
  const auto [scales_stride, scales_group_stride] = input_scale_strides(input, scales);
  for (const Tensor* each : {&ids, &weights, &map}) each->make_contiguous();

  billfish_call call = layer_call(arguments, layer, storage, input, dtype, output.data);
  call.input_scales = scales.as<float>();
  call.input_scales_stride = scales_stride;
  call.input_scales_group_stride = scales_group_stride;
  check(billfish_experts_run(layer.handle, &call, &routing));
}

const std::array kLayerBindings{Binding("linear", run_linear),       Binding("experts", run_experts),
                                Binding("formats", formats),         Binding("probe", probe_operation),
                                Binding("create", create_layer),     Binding("plan", plan_layer),
                                Binding("describe", describe_layer), Binding("prepare", prepare_weights),
                                Binding("export", export_weights),   Binding("records", layer_records)};

// ---- Checkpoints: where a layer's tensors lie in the mapped files ----

// A matrix or a vector, as checkpoint.py takes it. `stride` is that of the first dimension, in bytes.
Json view_of(const void* data, std::string_view dtype, SizeList shape, int64_t stride = 0) {
  return data == nullptr ? Json() : Json{address_of(data), dtype, shape, stride};
}

// The fields of Python's Weight.
Json weight_of(const Matrix& matrix, const Encoding& encoding) {
  const FormatInfo& format = format_info(encoding);
  const auto text = [](const char* name) { return name == nullptr ? Json() : Json(name); };
  return {view_of(matrix.values, values_dtypes(format)[0],
                  {matrix.features, matrix.k / values_per_entry(format)}, matrix.values_stride),
          view_of(matrix.scales, torch_name(matrix.scales_dtype),
                  {scale_rows(encoding, matrix.features), scale_columns(encoding, matrix.k)},
                  matrix.scales_stride),
          view_of(matrix.global_scale, kFloat32, {1}),
          view_of(matrix.bias, torch_name(matrix.bias_dtype), {matrix.features}, matrix.bias_stride),
          {block_rows(encoding), block_k(encoding)},
          matrix.global_scale_divides != 0,
          text(matrix.name),
          text(matrix.scales_name),
          text(matrix.global_scale_name)};
}

void open_checkpoint(Arguments& arguments) {
  const char* path = arguments.text("path");
  billfish_checkpoint* checkpoint = nullptr;
  check(billfish_checkpoint_open_as(path, arguments.optional_text("family"), &checkpoint));
  answer(arguments, address_of(checkpoint));
}

void check_tensor(Arguments& arguments) {
  const auto* checkpoint = arguments.handle<billfish_checkpoint>("checkpoint");
  check(billfish_tensor_check(checkpoint, arguments.text("tensor")));
}

void moe_source(Arguments& arguments) {
  const auto* checkpoint = arguments.handle<billfish_checkpoint>("checkpoint");
  const int32_t layer = arguments.int32("layer", 0);
  const billfish_share share{sizeof share, arguments.int32("tensor_parallel's rank", 0),
                             arguments.int32("tensor_parallel's ranks", 0),
                             arguments.int32("expert_parallel's rank", 0),
                             arguments.int32("expert_parallel's ranks", 0)};
  billfish_source* source = nullptr;
  check(billfish_moe_source(checkpoint, layer, &share, &source));
  answer(arguments, address_of(source));
}

void linear_source(Arguments& arguments) {
  const auto* checkpoint = arguments.handle<billfish_checkpoint>("checkpoint");
  billfish_source* source = nullptr;
  check(billfish_linear_source(checkpoint, arguments.text("name"), &source));
  answer(arguments, address_of(source));
}

// Each part of a quantised stack is its tensor's name, one matrix's rows and columns, and four byte counts.
void describe_stack(Arguments& arguments) {
  const auto* checkpoint = arguments.handle<billfish_checkpoint>("checkpoint");
  const std::string name = arguments.text("name");
  const int32_t experts = arguments.int32("experts", 1);
  const int64_t features = arguments.int32("features", 1);
  const int64_t k = arguments.int32("k", 1);
  const bool inputs_first = arguments.int32("inputs_first") != 0;
  const bool joined = arguments.int32("joined") != 0;
  const bool bias = arguments.int32("bias") != 0;
  const auto stack = checkpoint->files.stack(name, experts, {features, k, joined, bias}, inputs_first);
  const Encoding& encoding = stack.encoding;
  Json json{{"block", {block_rows(encoding), block_k(encoding)}},
            {"scales_dtype", torch_name(stack.scales_dtype())},
            {"divides", stack.global_scale_divides},
            {"checked", Json::array()}};
  const auto add = [&](const char* part, const checkpoint::StoredArray& array, int64_t rows,
                       int64_t columns) {
    if (array.tensor == nullptr) return;
    json["parts"][part] = {
        array.tensor->name,  rows,           columns, array.expert_stride, array.row_stride,
        array.column_stride, array.up_offset};
  };
  add("values", stack.values, features, k);
  add("scales", stack.scales, scale_rows(encoding, features), scale_columns(encoding, k));
  add("global_scale", stack.global_scale, 1, 1);
  add("bias", stack.bias, features, 1);
  for (const auto* tensor : {stack.extras.zero_points, stack.extras.column_groups}) {
    if (tensor != nullptr) json["checked"].push_back(tensor->name);
  }
  answer(arguments, json);
}

// The keys of "experts" and "router" are keywords of those Python modules.
void describe_source(Arguments& arguments) {
  const billfish_source& source = *arguments.handle<billfish_source>("source");
  Json json{{"power_of_two_scales", source.power_of_two_scales != 0}};
  if (source.weight != nullptr) {
    json["weight"] = weight_of(*source.weight, source.linear_shape->encoding);
    return answer(arguments, json);
  }
  const billfish_experts_shape& shape = *source.experts_shape;
  const auto expert = [&](int i, const Projection& gate_up, const Projection& down) {
    return Json{source.gate != nullptr ? weight_of(source.gate[i], gate_up.encoding) : Json(),
                weight_of(source.up[i], gate_up.encoding), weight_of(source.down[i], down.encoding)};
  };
  for (int i = 0; i < shape.experts; ++i)
    json["routed"].push_back(expert(i, gate_up_of(shape), down_of(shape)));
  json["shared"] = shape.shared_width > 0
                       ? expert(shape.experts, shared_gate_up_of(shape), shared_down_of(shape))
                       : Json();
  json["shared_gate"] =
      shape.shared_gate != 0 ? weight_of(*source.shared_gate, shared_gate_of(shape).encoding) : Json();
  json["latent"] = shape.latent > 0 ? Json{weight_of(*source.latent_in, shape.latent_in_encoding),
                                           weight_of(*source.latent_out, shape.latent_out_encoding)}
                                    : Json();
  const Json shared_limit = std::isinf(shape.shared_limit) ? 0 : shape.shared_limit;
  json["experts"] = {{"gating", kGatings.at(shape.gating)},
                     {"limit", shape.limit},
                     {"slope", shape.slope},
                     {"up_limit", shape.up_limit},
                     {"shared_limit", shape.shared_limit == 0 ? Json() : shared_limit},
                     {"weights_on_input", shape.weights_on_input != 0},
                     {"first_expert", source.first_expert}};
  if (source.router == nullptr) {
    json["router_absence"] = source.router_absence;
    return answer(arguments, json);
  }
  const billfish_router& router = *source.router;
  json["router"] = {{"top_k", router.top_k},
                    {"score", kScores.at(router.score)},
                    {"groups", router.groups},
                    {"groups_kept", router.groups_kept},
                    {"normalize", router.normalize != 0},
                    {"scale", router.scale == 0 ? 1.0F : router.scale}};
  json["router_tensors"] = {
      {"weight", view_of(router.weight, router.weight_dtype == BILLFISH_F32 ? kFloat32 : kBfloat16,
                         {router.experts, router.hidden})},
      {"logit_bias", view_of(router.logit_bias, kFloat32, {router.experts})},
      {"selection_bias", view_of(router.selection_bias, kFloat32, {router.experts})},
      {"hash_table", view_of(router.hash_table, kInt32, {router.vocabulary, router.top_k})}};
  answer(arguments, json);
}

const std::array kCheckpointBindings{
    Binding("open", open_checkpoint),          Binding("check_tensor", check_tensor),
    Binding("moe_source", moe_source),         Binding("linear_source", linear_source),
    Binding("describe_stack", describe_stack), Binding("describe_source", describe_source)};

}  // namespace
}  // namespace billfish::binding
