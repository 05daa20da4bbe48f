// The handles and functions of billfish.h. Each function reads its structs, calls a layer or a checkpoint,
// and turns exceptions into a status.
#include <billfish/tiles.h>

#include <algorithm>
#include <variant>

#include "api/checkpoint_handle.hpp"
#include "api/checks.hpp"
#include "api/layer.hpp"
#include "api/whole_layer.hpp"
#include "checkpoint/tensor_store.hpp"
#include "core/boundary.hpp"
#include "core/call_checks.hpp"
#include "core/struct_size.hpp"
#include "cuda/runtime/runtime.hpp"
#include "ops/list.hpp"
#include "select/select.hpp"

using namespace billfish;

struct billfish_layer {
  std::variant<api::Experts, api::Linear> body;
  select::Report report;
  // The rest is for a layer from a checkpoint.
  std::optional<Router> router;
  std::string router_absence;
  std::vector<Buffer> router_tensors;
  std::shared_ptr<const void> files;  // that hold weights in place
};

namespace {

template <typename Shape>
std::vector<Projection> checked_projections(const Shape& shape, const billfish_options& options) {
  api::check_options(options);
  api::check_shape(shape);
  return select::projections_of(shape);
}

template <typename Body, typename Shape>
billfish_layer make_layer(const Shape& shape, const billfish_options& options) {
  const auto chosen = select::choose(select::this_machine(), options, checked_projections(shape, options));
  return {Body(shape, chosen.target, *chosen.backend), select::report_of(chosen.report)};
}

// `Handle` is billfish_layer, const or not.
template <typename Body, typename Handle>
auto& body_of(Handle* layer) {
  require_pointer("layer", layer);
  auto* body = std::get_if<Body>(&layer->body);
  if (body == nullptr) {
    fail(BILLFISH_INVALID_ARGUMENT, "layer is {}",
         std::is_same_v<Body, api::Experts> ? "a linear layer, but this call takes experts"
                                            : "a layer of experts, but this call takes a linear layer");
  }
  return *body;
}

template <typename Body, typename Shape>
billfish_status create(const Shape* shape, const billfish_options* options, billfish_layer** layer) {
  return guarded([&] {
    require_pointer("layer", layer);
    const Shape given = read_struct("shape", shape);
    *layer = new billfish_layer{make_layer<Body>(given, read_optional_struct("options", options))};
  });
}

template <typename Shape>
billfish_status plan(const Shape* shape, const billfish_options* options, int32_t architecture,
                     billfish_candidate** report) {
  return guarded([&] {
    require_pointer("report", report);
    const Shape given = read_struct("shape", shape);
    const billfish_options settings = read_optional_struct("options", options);
    const std::vector<Projection> projections = checked_projections(given, settings);
    const select::Machine machine =
        architecture == 0 ? select::this_machine() : select::imagined_machine(architecture);
    *report = select::report_of(select::plan(machine, settings, projections).report).release();
  });
}

template <typename Expert, typename Entry>
std::vector<Expert> read_experts(const api::Experts& layer, int32_t first, int32_t count, const Entry* gate,
                                 const Entry* up, const Entry* down) {
  const int roles = layer.checked_roles(first, count);  // before `count` is trusted as the arrays' length
  const auto read = [](const char* name, const Entry* array, size_t i, bool is_needed) {
    return array == nullptr && !is_needed ? Entry{} : read_entry(name, array, i);
  };
  std::vector<Expert> experts(count);
  for (size_t i = 0; i < experts.size(); ++i) {
    experts[i] = {read("gate", gate, i, roles > 2), read("up", up, i, roles > 1),
                  read("down", down, i, true)};
  }
  return experts;
}

api::WholeLayer whole_layer(const billfish_layer* layer, const billfish_router* router, int64_t tokens,
                            void* workspace) {
  const api::Experts& experts = body_of<api::Experts>(layer);
  if (router == nullptr && !layer->router) {
    fail(BILLFISH_INVALID_ARGUMENT, "router is null, but the layer has none of its own{}{}",
         layer->router_absence.empty() ? "" : ": ", layer->router_absence);
  }
  return {experts, router == nullptr ? *layer->router : read_struct("router", router), tokens, workspace};
}

// ---- Loading. A loaded layer outlives its checkpoint ----

// Small enough that progress moves, and that a batch is still in the page cache when it is repacked.
constexpr size_t kBatchBytes = size_t{128} << 20;

// It counts experts, or a linear layer's one weight.
void report_progress(const billfish_options& options, int64_t done, int64_t total) {
  if (options.progress != nullptr) options.progress(options.progress_context, done, total);
}

void load_router(const checkpoint::RouterWeights& source, const Target& target, billfish_layer& layer) {
  layer.router_absence = source.absence;
  if (!source.absence.empty()) return;
  const auto upload = [&]<typename T>(const std::vector<T>& values) {
    return layer.router_tensors.emplace_back(target.device, values).template data<T>();
  };
  Router router = source.on({target.device.kind, target.device.index}, upload);
  router.dtype = target.dtype;
  layer.router = api::checked_router(router);
}

billfish_layer load(const checkpoint::MoeLayer& source, billfish_options options) {
  options.power_of_two_scales = checkpoint::has_power_of_two_scales(source) ? 1 : 0;
  billfish_layer layer = make_layer<api::Experts>(source.shape, options);
  if (options.weights_in_place != 0) layer.files = source.files;
  auto& body = std::get<api::Experts>(layer.body);
  load_router(source.router, body.target(), layer);

  const std::span experts(source.experts);
  const int64_t routed = std::ssize(experts);
  const int64_t total = routed + (source.shared ? 1 : 0);
  const int64_t batch = std::max<int64_t>(1, kBatchBytes / body.info().expert_bytes);
  report_progress(options, 0, total);
  for (int64_t first = 0; first < routed; first += batch) {
    const int64_t count = std::min(batch, routed - first);
    body.prepare(static_cast<int>(first), experts.subspan(first, count), {});
    report_progress(options, first + count, total);
  }
  for (const LayerPart& part : parts_of(source.shape)) {
    if (part.number < 0) body.prepare(part.number, std::array{source.part(part.number)}, {});
  }
  if (source.shared) report_progress(options, total, total);
  return layer;
}

billfish_layer load(const checkpoint::LinearLayer& source, billfish_options options) {
  options.power_of_two_scales =
      checkpoint::has_power_of_two_scales(source.shape.encoding, source.weight) ? 1 : 0;
  billfish_layer layer = make_layer<api::Linear>(source.shape, options);
  if (options.weights_in_place != 0) layer.files = source.files;
  report_progress(options, 0, 1);
  std::get<api::Linear>(layer.body).prepare(source.weight, {});
  report_progress(options, 1, 1);
  return layer;
}

// The public struct, and all that it points to but the mapped files.
class Source : public billfish_source {
 public:
  explicit Source(checkpoint::MoeLayer layer)
      : billfish_source{sizeof(billfish_source)}, moe_(std::move(layer)) {
    experts_shape = &moe_.shape;
    router = moe_.router.absence.empty() ? &router_ : nullptr;
    router_absence = router == nullptr ? moe_.router.absence.c_str() : nullptr;
    gate = has_gate(moe_.shape.gating) ? gates_.data() : nullptr;
    up = ups_.data();
    down = downs_.data();
    first_expert = moe_.first_expert;
    shared_gate = moe_.shared_gate ? &*moe_.shared_gate : nullptr;
    latent_in = moe_.latent ? &moe_.latent->up : nullptr;
    latent_out = moe_.latent ? &moe_.latent->down : nullptr;
    power_of_two_scales = checkpoint::has_power_of_two_scales(moe_) ? 1 : 0;
  }
  explicit Source(const checkpoint::LinearLayer& layer)
      : billfish_source{sizeof(billfish_source)}, linear_(layer) {
    linear_shape = &linear_.shape;
    weight = &linear_.weight;
    power_of_two_scales = checkpoint::has_power_of_two_scales(layer.shape.encoding, layer.weight) ? 1 : 0;
  }
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;

 private:
  checkpoint::MoeLayer moe_;
  checkpoint::LinearLayer linear_;
  Router router_ = moe_.router.view();
  std::vector<Matrix> gates_ = moe_.each(&ExpertMatrices::gate, /*then_shared=*/true);
  std::vector<Matrix> ups_ = moe_.each(&ExpertMatrices::up, /*then_shared=*/true);
  std::vector<Matrix> downs_ = moe_.each(&ExpertMatrices::down, /*then_shared=*/true);
};

// Fills in the counts of ranks that are 0.
billfish_share checked_share(billfish_share share) {
  require_range("share.tensor_ranks", share.tensor_ranks, 0, INT32_MAX);
  require_range("share.expert_ranks", share.expert_ranks, 0, INT32_MAX);
  share.tensor_ranks = std::max(share.tensor_ranks, 1);
  share.expert_ranks = std::max(share.expert_ranks, 1);
  require_range("share.tensor_rank", share.tensor_rank, 0, share.tensor_ranks - 1);
  require_range("share.expert_rank", share.expert_rank, 0, share.expert_ranks - 1);
  return share;
}

}  // namespace

const char* billfish_version() { return BILLFISH_VERSION_TEXT; }

const char* billfish_last_error() { return last_error(); }

int32_t billfish_set_pdl(int32_t enabled) { return cuda::pdl_enabled.exchange(enabled != 0) ? 1 : 0; }

billfish_status billfish_experts_create(const billfish_experts_shape* shape, const billfish_options* options,
                                        billfish_layer** layer) {
  return create<api::Experts>(shape, options, layer);
}

billfish_status billfish_linear_create(const billfish_linear_shape* shape, const billfish_options* options,
                                       billfish_layer** layer) {
  return create<api::Linear>(shape, options, layer);
}

void billfish_layer_destroy(billfish_layer* layer) { delete layer; }

billfish_status billfish_layer_describe(const billfish_layer* layer, billfish_layer_info* info) {
  return guarded([&] {
    require_pointer("layer", layer);
    billfish_layer_info found = std::visit([](const auto& body) { return body.info(); }, layer->body);
    found.report = layer->report.get();
    write_struct("info", info, found);
  });
}

billfish_status billfish_layer_workspace_bytes(const billfish_layer* layer, int64_t tokens, size_t* bytes) {
  return guarded([&] {
    require_pointer("layer", layer);
    require_pointer("bytes", bytes);
    *bytes = std::visit([&](const auto& body) { return body.workspace_bytes(tokens); }, layer->body);
  });
}

billfish_status billfish_experts_plan(const billfish_experts_shape* shape, const billfish_options* options,
                                      int32_t architecture, billfish_candidate** report) {
  return plan(shape, options, architecture, report);
}

billfish_status billfish_linear_plan(const billfish_linear_shape* shape, const billfish_options* options,
                                     int32_t architecture, billfish_candidate** report) {
  return plan(shape, options, architecture, report);
}

void billfish_plan_destroy(billfish_candidate* report) { select::FreeReport()(report); }

billfish_status billfish_experts_prepare(billfish_layer* layer, int32_t first, int32_t count,
                                         const billfish_matrix* gate, const billfish_matrix* up,
                                         const billfish_matrix* down, const billfish_transfer* transfer) {
  return profiled(__func__, [&] {
    api::Experts& experts = body_of<api::Experts>(layer);
    const auto matrices = read_experts<ExpertMatrices>(experts, first, count, gate, up, down);
    experts.prepare(first, matrices, read_optional_struct("transfer", transfer));
  });
}

billfish_status billfish_linear_prepare(billfish_layer* layer, const billfish_matrix* weight,
                                        const billfish_transfer* transfer) {
  return profiled(__func__, [&] {
    body_of<api::Linear>(layer).prepare(read_struct("weight", weight),
                                        read_optional_struct("transfer", transfer));
  });
}

billfish_status billfish_layer_records(const billfish_layer* layer, const billfish_transfer* transfer,
                                       int64_t count, billfish_record* records) {
  return guarded([&] {
    require_pointer("layer", layer);
    const api::Transfer from = read_optional_struct("transfer", transfer);
    const auto found = std::visit([&](const auto& body) { return body.records(from); }, layer->body);
    require_range("count", count, std::ssize(found), std::ssize(found));
    write_entries("records", records, found);
  });
}

billfish_status billfish_experts_export(const billfish_layer* layer, int32_t first, int32_t count,
                                        const billfish_destination* gate, const billfish_destination* up,
                                        const billfish_destination* down, const billfish_transfer* transfer) {
  return profiled(__func__, [&] {
    const api::Experts& experts = body_of<api::Experts>(layer);
    const auto matrices = read_experts<ExpertDestinations>(experts, first, count, gate, up, down);
    experts.export_to(first, matrices, read_optional_struct("transfer", transfer));
  });
}

billfish_status billfish_linear_export(const billfish_layer* layer, const billfish_destination* weight,
                                       const billfish_transfer* transfer) {
  return profiled(__func__, [&] {
    body_of<api::Linear>(layer).export_to(read_struct("weight", weight),
                                          read_optional_struct("transfer", transfer));
  });
}

billfish_status billfish_experts_run(const billfish_layer* layer, const billfish_call* call,
                                     const billfish_routing* routing) {
  return profiled(__func__, [&] {
    body_of<api::Experts>(layer).run(read_struct("call", call), read_struct("routing", routing));
  });
}

billfish_status billfish_moe_workspace_bytes(const billfish_layer* layer, const billfish_router* router,
                                             int64_t tokens, size_t* bytes) {
  return guarded([&] {
    require_pointer("bytes", bytes);
    *bytes = whole_layer(layer, router, tokens, nullptr).workspace_bytes();
  });
}

billfish_status billfish_moe_run(const billfish_layer* layer, const billfish_router* router,
                                 const billfish_call* call, const int64_t* token_ids, int32_t expert_offset) {
  return profiled(__func__, [&] {
    const Call given = read_struct("call", call);
    whole_layer(layer, router, given.tokens, given.workspace).run(given, token_ids, expert_offset);
  });
}

billfish_status billfish_linear_run(const billfish_layer* layer, const billfish_call* call) {
  return profiled(__func__, [&] { body_of<api::Linear>(layer).run(read_struct("call", call)); });
}

billfish_status billfish_layer_dequantize(const billfish_layer* layer,
                                          const billfish_layer_dequantize_call* call) {
  return profiled(__func__, [&] {
    require_pointer("layer", layer);
    std::visit([&](const auto& body) { body.dequantize(read_struct("call", call)); }, layer->body);
  });
}

billfish_status billfish_checkpoint_open(const char* path, billfish_checkpoint** checkpoint) {
  return billfish_checkpoint_open_as(path, nullptr, checkpoint);
}

billfish_status billfish_checkpoint_open_as(const char* path, const char* family,
                                            billfish_checkpoint** checkpoint) {
  return guarded([&] {
    require_pointer("path", path);
    require_pointer("checkpoint", checkpoint);
    *checkpoint = new billfish_checkpoint{
        checkpoint::Checkpoint(path, family != nullptr ? family : "", /*any_model=*/true)};
  });
}

void billfish_checkpoint_close(billfish_checkpoint* checkpoint) { delete checkpoint; }

billfish_status billfish_moe_load(const billfish_checkpoint* checkpoint, int32_t index,
                                  const billfish_options* options, billfish_layer** layer) {
  return guarded([&] {
    require_pointer("checkpoint", checkpoint);
    require_pointer("layer", layer);
    const billfish_options settings = read_optional_struct("options", options);
    *layer = new billfish_layer{load(checkpoint->files.moe_layer(index), settings)};
  });
}

billfish_status billfish_linear_load(const billfish_checkpoint* checkpoint, const char* name,
                                     const billfish_options* options, billfish_layer** layer) {
  return guarded([&] {
    require_pointer("checkpoint", checkpoint);
    require_pointer("name", name);
    require_pointer("layer", layer);
    const billfish_options settings = read_optional_struct("options", options);
    *layer = new billfish_layer{load(checkpoint->files.linear(name), settings)};
  });
}

billfish_status billfish_layer_router(const billfish_layer* layer, billfish_router* router) {
  return guarded([&] {
    require_pointer("layer", layer);
    if (!layer->router_absence.empty()) fail(BILLFISH_UNSUPPORTED, "{}", layer->router_absence);
    if (!layer->router) {
      fail(BILLFISH_INVALID_ARGUMENT, "layer has no router, since it is not from billfish_moe_load");
    }
    write_struct("router", router, *layer->router);
  });
}

billfish_status billfish_moe_source(const billfish_checkpoint* checkpoint, int32_t index,
                                    const billfish_share* share, billfish_source** source) {
  return guarded([&] {
    require_pointer("checkpoint", checkpoint);
    require_pointer("source", source);
    const billfish_share checked = checked_share(read_optional_struct("share", share));
    *source = new Source(checkpoint->files.moe_layer(index, checked));
  });
}

billfish_status billfish_linear_source(const billfish_checkpoint* checkpoint, const char* name,
                                       billfish_source** source) {
  return guarded([&] {
    require_pointer("checkpoint", checkpoint);
    require_pointer("name", name);
    require_pointer("source", source);
    *source = new Source(checkpoint->files.linear(name));
  });
}

billfish_status billfish_tensor_check(const billfish_checkpoint* checkpoint, const char* name) {
  return guarded([&] {
    require_pointer("checkpoint", checkpoint);
    require_pointer("name", name);
    checkpoint->files.tensors().require_whole(name);
  });
}

billfish_status billfish_checkpoint_describe(const billfish_checkpoint* checkpoint,
                                             billfish_checkpoint_info* info) {
  return guarded([&] {
    require_pointer("checkpoint", checkpoint);
    const std::vector<int>& moe_layers = checkpoint->files.moe_layers();
    const checkpoint::ModelConfig& config = checkpoint->files.config();
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the table's names are literals
    const char* family = config.family->model_type.data();
    write_struct("info", info,
                 billfish_checkpoint_info{sizeof(billfish_checkpoint_info), family, config.layers,
                                          static_cast<int32_t>(moe_layers.size()), moe_layers.data()});
  });
}

const char* billfish_tensor_name(const billfish_checkpoint* checkpoint, int64_t index) {
  if (checkpoint == nullptr) return nullptr;
  const checkpoint::TensorStore::Listing all = checkpoint->files.tensors().names_under("");
  return index >= 0 && index < std::ssize(all) ? all[index].name.data() : nullptr;
}

billfish_status billfish_tensor_find(const billfish_checkpoint* checkpoint, const char* name,
                                     billfish_tensor* tensor) {
  return guarded([&] {
    require_pointer("checkpoint", checkpoint);
    require_pointer("name", name);
    checkpoint->files.tensors().require_whole(name);
    const checkpoint::Tensor& found = checkpoint->files.tensors().at(name);
    write_struct("tensor", tensor,
                 billfish_tensor{sizeof(billfish_tensor), found.dtype.c_str(), std::ssize(found.shape),
                                 found.shape.data(), found.data, found.bytes});
  });
}

void billfish_source_destroy(billfish_source* source) { delete static_cast<Source*>(source); }

const char* billfish_operation_name(int32_t index) {
  const char* name = nullptr;
  int32_t place = 0;
  billfish::ops::for_each_op([&](auto op) { name = place++ == index ? op.kName : name; });
  return name;
}

const char* billfish_tile_name(const char* operation, int32_t index) {
  std::vector<const char*> names;
  const auto list = [&] {
    require_pointer("operation", operation);
    if (std::string_view(operation) == "layers") {
      for (const Backend* tile : cuda::forced_backends()) names.push_back(tile->name());
    }
    ops::for_each_op([&]<typename Op>(Op) {
      if (std::string_view(operation) != Op::kName) return;
      for (const auto& kernel : Op::kernels()) {
        for (const auto& tile : kernel.tiles) {
          if (std::ranges::count(names, std::string_view(tile.name)) == 0) names.push_back(tile.name);
        }
      }
    });
  };
  return guarded(list) == BILLFISH_OK && index >= 0 && index < std::ssize(names) ? names[index] : nullptr;
}

billfish_status billfish_probe(const char* operation, billfish_device device, int32_t architecture,
                               billfish_candidate** report) {
  using namespace billfish;
  return guarded([&] {
    require_pointer("operation", operation);
    check_named_device("device", device);
    const bool is_imagined = architecture != 0 && device.kind == BILLFISH_CUDA;
    const Device where = is_imagined ? select::imagined_machine(architecture).describe_gpu(device.index)
                                     : select::device_of(device);
    std::optional<std::vector<select::Finding>> findings;
    std::string known;
    ops::for_each_op([&]<typename Op>(Op) {
      known.append(known.empty() ? "" : ", ").append(Op::kName);
      if (std::string_view(operation) == Op::kName)
        findings = select::probe_operation<Op>(where, is_imagined);
    });
    if (!findings)
      fail(BILLFISH_INVALID_ARGUMENT, "operation is '{}', but must be one of {}", operation, known);
    if (report != nullptr) *report = select::report_of(*findings).release();
  });
}
