/* Billfish's C ABI: MoE layers and linear layers on their published low-precision weights.
 *
 * Every growable struct starts with `struct_size`: zero the struct, then set that field to its sizeof.
 * Zero is the default of every field that has one. Strides are in bytes, and 0 means "dense".
 * A function that fails returns a status, leaves its outputs untouched and sets billfish_last_error().
 */
#ifndef BILLFISH_BILLFISH_H
#define BILLFISH_BILLFISH_H

/* NOLINTBEGIN(modernize-*): this header is C. */
#include <stddef.h>
#include <stdint.h>

#define BILLFISH_API __attribute__((visibility("default")))

#ifdef __cplusplus
#define BILLFISH_ENUM(name) enum name : int32_t
extern "C" {
#else
#define BILLFISH_ENUM(name) \
  typedef int32_t name;     \
  enum
#endif

/* clang-format off */
BILLFISH_ENUM(billfish_status) {
  BILLFISH_OK = 0,
  BILLFISH_INVALID_ARGUMENT = 1, /* the call is wrong */
  BILLFISH_UNSUPPORTED = 2,      /* the call is right, but nothing here can run it */
  BILLFISH_BAD_DATA = 3,         /* a file or a tensor is damaged, missing or inconsistent */
  BILLFISH_IO_ERROR = 4,         /* the operating system refused a file operation */
  BILLFISH_OUT_OF_MEMORY = 5,    /* on the host or on the device */
  BILLFISH_DEVICE_ERROR = 6,     /* CUDA reported an error */
  BILLFISH_INTERNAL_ERROR = 7
};

BILLFISH_ENUM(billfish_dtype) {
  BILLFISH_DTYPE_UNSET = 0, /* refused, unless the field has a default or its tensor is absent */
  BILLFISH_F16 = 1,
  BILLFISH_F32 = 2,
  BILLFISH_E8M0 = 3,
  BILLFISH_I32 = 4,
  BILLFISH_I64 = 5,
  BILLFISH_E4M3 = 6,
  BILLFISH_BF16 = 7
};

BILLFISH_ENUM(billfish_format) {
  BILLFISH_MXFP4 = 0,     /* e2m1, low nibble first, with one e8m0 scale for each 32 values of a row */
  BILLFISH_FP8_BLOCK = 1, /* e4m3, with one scale for each block; the scale multiplies */
  BILLFISH_NVFP4 = 2,     /* e2m1 as above, with one e4m3 scale for each 16 values and one for the matrix */
  BILLFISH_PLAIN_BF16 = 3, /* no scales */
  BILLFISH_INT4 = 4,      /* a nibble less 8, low nibble first, with a float scale for each block_k of a row */
  BILLFISH_FP8_ROW = 5,   /* e4m3, with one float scale for each row */
  BILLFISH_MXFP8 = 6      /* e4m3, with one e8m0 scale for each 32 values of a row */
};

BILLFISH_ENUM(billfish_activations) {
  BILLFISH_ACTIVATIONS_EXACT = 0, /* 16-bit inputs as they are, sums in fp32 */
  BILLFISH_ACTIVATIONS_FP8 = 1,
  BILLFISH_ACTIVATIONS_INT8 = 2
};

/* With g = min(gate, limit) and u = clamp(up, -limit, limit): */
BILLFISH_ENUM(billfish_gating) {
  BILLFISH_SWIGLU = 0,         /* g * sigmoid(g) * u */
  BILLFISH_SWIGLU_GPT_OSS = 1, /* g * sigmoid(slope * g) * (u + 1) */
  BILLFISH_SWIGLU_STEP = 2,    /* min(gate * sigmoid(gate), limit) * u */
  BILLFISH_GEGLU = 3,          /* gelu(g) * u */
  BILLFISH_GEGLU_TANH = 4,     /* the same, with GELU's tanh approximation */
  BILLFISH_SITU = 5,           /* limit * tanh(gate / limit) * sigmoid(gate) * up_limit * tanh(up / up_limit) */
  BILLFISH_RELU2 = 6           /* max(up, 0) squared. The experts have no gate. */
};

BILLFISH_ENUM(billfish_score) {
  BILLFISH_SOFTMAX = 0,
  BILLFISH_SIGMOID = 1,
  BILLFISH_SQRT_SOFTPLUS = 2
};

BILLFISH_ENUM(billfish_device_kind) {
  BILLFISH_AUTO = 0, /* the first GPU on which a backend takes the layer, otherwise the CPU */
  BILLFISH_CPU = 1,
  BILLFISH_CUDA = 2
};

BILLFISH_ENUM(billfish_memory) {
  BILLFISH_HOST_MEMORY = 0,
  BILLFISH_DEVICE_MEMORY = 1 /* the memory of the layer's device */
};

BILLFISH_ENUM(billfish_verdict) {
  BILLFISH_CHOSEN = 0,
  BILLFISH_OUTRANKED = 1,   /* it takes the layer, but comes after the chosen one, so it was not probed */
  BILLFISH_EXCLUDED = 2,    /* by the options or the environment, or because it runs only when named */
  BILLFISH_DECLINED = 3,    /* its device is missing, it cannot run the layer, or it would change weights */
  BILLFISH_FAILED_PROBE = 4 /* its known-answer run failed, which is a fault of Billfish or of the machine */
};
/* clang-format on */

#undef BILLFISH_ENUM

typedef struct billfish_device {
  billfish_device_kind kind;
  int32_t index; /* CUDA only */
} billfish_device;

/* INT4's block_rows if its scales are F32. In groups that are no multiple of 64, a GPU then keeps room for
 * them, and without it refuses any that BF16 does not hold. */
#define BILLFISH_F32_SCALES (-1)

typedef struct billfish_encoding {
  billfish_format format;
  int32_t block_rows; /* block FP8: the rows that share a scale. INT4: 0 or BILLFISH_F32_SCALES */
  int32_t block_k;    /* block FP8 and INT4 only: the columns that do. It may exceed a matrix's k */
} billfish_encoding;

/* "major.minor.patch" */
BILLFISH_API const char* billfish_version(void);
/* Why this thread's last failed call failed. Valid until its next failure. */
BILLFISH_API const char* billfish_last_error(void);
/* From SM90 on, a kernel may start while the one before it runs (programmatic dependent launch). 0 turns that
 * off for the process's later launches, and non-zero on again. Returns the previous setting, 1 at first. */
BILLFISH_API int32_t billfish_set_pdl(int32_t enabled);

/* ---- Layers ---- */

/* A shape, bound to a device and a backend. Several threads may run one layer at once, each with its own
 * workspace; preparing must not overlap another call on the layer. */
typedef struct billfish_layer billfish_layer;

/* Lets preparation round weights again: block FP8 for a backend that needs power-of-two scales, and widened
 * weights that bf16 cannot hold. */
#define BILLFISH_ALLOW_REQUANTIZING 1

typedef struct billfish_options {
  size_t struct_size;
  billfish_device device;
  billfish_dtype dtype; /* of inputs and outputs: BF16, the default, or F16 */
  billfish_activations activations;
  const char* backend; /* it runs or is refused; NULL for $BILLFISH_BACKEND, or else the fastest that fits */
  /* Called on the calling thread while a layer loads from a checkpoint. May be NULL. */
  void (*progress)(void* context, int64_t done, int64_t total);
  void* progress_context;
  int32_t batch_invariant; /* non-zero makes a token's output bits independent of the other tokens */
  int32_t reserved;        /* must be 0 */
  int64_t lossy_changes;   /* BILLFISH_ALLOW_ flags; with 0, every weight keeps its published value */
  /* Non-zero promises that every block-FP8 scale is a power of two, which admits the backends that need it.
   * Loading from a checkpoint finds that out by itself. */
  int32_t power_of_two_scales;
  int32_t widen_weights; /* non-zero stores the weights as plain bf16, in 2 to 4 times the memory */
  /* Non-zero makes no copy of the weights, and needs the CPU. The published values and scales must then stay
   * where they are, unchanged, while they are used. A loaded layer keeps its files mapped. */
  int64_t weights_in_place;
} billfish_options;

/* output = sum over the chosen experts of weight * down(gating(gate(x), up(x))), plus the shared expert. */
typedef struct billfish_experts_shape {
  size_t struct_size;
  int64_t hidden;
  int64_t width;        /* outputs of gate and of up */
  int64_t shared_width; /* 0 without a shared expert */
  int32_t experts;
  int32_t top_k;
  billfish_encoding encoding;
  billfish_encoding shared_encoding;
  billfish_gating gating;
  float limit;          /* 0 turns the clamps off */
  int32_t gate_up_bias; /* non-zero if the routed experts' gate and up have biases */
  int32_t down_bias;
  float slope;        /* SWIGLU_GPT_OSS only; 0 means 1.702 */
  float up_limit;     /* SITU only */
  float shared_limit; /* the shared expert's: 0 means `limit`, and INFINITY turns its clamps off */
  /* Non-zero multiplies a routed expert's input by the routing weight, and not its output. */
  int32_t weights_on_input;
  /* Non-zero multiplies the shared expert's output by sigmoid(x . w), where w is BILLFISH_SHARED_GATE. */
  int32_t shared_gate;
  /* Non-zero gives the down projections these encodings, and not those of their gate and up. */
  int32_t has_down_encodings;
  billfish_encoding down_encoding;
  billfish_encoding shared_down_encoding;
  /* If not 0, the routed experts read and write this many columns. BILLFISH_LATENT_IN takes x there, and
   * BILLFISH_LATENT_OUT takes their weighted sum back. The shared expert reads x. */
  int64_t latent;
  billfish_encoding latent_in_encoding;
  billfish_encoding latent_out_encoding;
} billfish_experts_shape;

/* output = x * transpose(weight) + bias */
typedef struct billfish_linear_shape {
  size_t struct_size;
  int64_t features;
  int64_t k;
  billfish_encoding encoding;
  int32_t bias; /* non-zero if there is one */
} billfish_linear_shape;

/* What selection made of one backend. A report is a list of these, fastest first, with every backend of the
 * build in it. The library owns it. */
typedef struct billfish_candidate {
  size_t struct_size;
  const struct billfish_candidate* next; /* NULL after the last */
  const char* backend;
  const char* reason; /* why it was not chosen; empty if it was */
  billfish_device device;
  billfish_verdict verdict;
  /* Of the chosen one: the options' type, or EXACT if it has no such path for the format (of the routed
   * experts). */
  billfish_activations activations;
  double probe_milliseconds; /* what its probes took when they ran, now or earlier; 0 if it had none */
  /* Non-zero if it takes this layer's block FP8 only with UE8M0 scales, which are powers of two. */
  int32_t needs_power_of_two_scales;
} billfish_candidate;

typedef struct billfish_layer_info {
  size_t struct_size;
  const char* backend; /* the strings live as long as the layer */
  const char* device_name;
  billfish_device device;
  int64_t inputs;  /* columns of the input */
  int64_t outputs; /* columns of the output */
  /* Prepared weights: `experts` self-contained runs of `expert_bytes`, then the other parts. */
  size_t storage_bytes;
  size_t expert_bytes;
  int32_t experts; /* 0 for a linear layer */
  int32_t top_k;
  /* Prepared matrices that run on exact activations although the options ask for a narrower type, because
   * the backend cannot multiply their weights exactly in that type. */
  int64_t exact_matrices;
  /* Matrices that this layer requantised when it last prepared them, and the largest of their errors. */
  int64_t requantized_matrices;
  double requantization_error;
  int64_t matrices; /* of all its parts: 3 for an expert, or 2 without a gate, and 1 for any other */
  const billfish_candidate* report; /* lives as long as the layer */
} billfish_layer_info;

/* These need no weights, so they also answer whether a shape can run. `options` may be NULL. The first layer
 * of its kind in a process probes its backend, which allocates and synchronises. */
BILLFISH_API billfish_status billfish_experts_create(const billfish_experts_shape* shape,
                                                     const billfish_options* options, billfish_layer** layer);
BILLFISH_API billfish_status billfish_linear_create(const billfish_linear_shape* shape,
                                                    const billfish_options* options, billfish_layer** layer);
BILLFISH_API void billfish_layer_destroy(billfish_layer* layer);
BILLFISH_API billfish_status billfish_layer_describe(const billfish_layer* layer, billfish_layer_info* info);
/* Scratch for a run. It does not depend on the routing and never shrinks as `tokens` grows. */
BILLFISH_API billfish_status billfish_layer_workspace_bytes(const billfish_layer* layer, int64_t tokens,
                                                            size_t* bytes);

/* These choose as the create calls do, but give only the report, and succeed even if no backend is chosen.
 * `architecture` is 0 for this machine. With 120, say, GPU 0 is an imagined SM120 and nothing is probed. */
BILLFISH_API billfish_status billfish_experts_plan(const billfish_experts_shape* shape,
                                                   const billfish_options* options, int32_t architecture,
                                                   billfish_candidate** report);
BILLFISH_API billfish_status billfish_linear_plan(const billfish_linear_shape* shape,
                                                  const billfish_options* options, int32_t architecture,
                                                  billfish_candidate** report);
BILLFISH_API void billfish_plan_destroy(billfish_candidate* report);

/* The operations that have no layer, such as "gemm" and "router", numbered from 0. NULL after the last. */
BILLFISH_API const char* billfish_operation_name(int32_t index);
/* Tries every kernel and tile that such an operation has for a CPU or CUDA device against known answers, once
 * in a process. Its calls then pass over any kernel that failed; they never probe for themselves. It
 * allocates and synchronises, so call it outside a graph capture. `architecture` is as for the plans.
 * `report` may be NULL, or gets a list for billfish_plan_destroy. In it, an outranked backend takes the calls
 * that those before it cannot. */
BILLFISH_API billfish_status billfish_probe(const char* operation, billfish_device device,
                                            int32_t architecture, billfish_candidate** report);

/* ---- Weights ---- */

/* A weight as published: [features, k], row-major, at any alignment. */
typedef struct billfish_matrix {
  size_t struct_size;
  const char* name; /* for error messages; either may be NULL */
  const char* scales_name;
  int64_t features;
  int64_t k;
  const void* values;
  int64_t values_stride;
  const void* scales;
  int64_t scales_stride;
  const void* bias; /* NULL unless the shape has one */
  int64_t bias_stride;
  billfish_dtype scales_dtype; /* MXFP4, MXFP8: E8M0. NVFP4: E4M3. Else F32, BF16, F16; block FP8 also E8M0 */
  billfish_dtype bias_dtype;   /* BF16, F16 or F32 */
  const void* global_scale;    /* NVFP4 only: one F32, in the same memory as the values */
  const char* global_scale_name;
  int32_t
      global_scale_divides; /* 0 if it multiplies (ModelOpt), non-zero if it divides (compressed-tensors) */
  int32_t reserved;         /* must be 0 */
} billfish_matrix;

typedef struct billfish_transfer {
  size_t struct_size;
  /* The start of the whole layer's prepared weights, whichever experts are given: 256-byte aligned, on the
   * layer's device. The caller may move them later. With NULL, the layer allocates and owns them. */
  void* storage;
  size_t storage_bytes;
  void* stream;                  /* a cudaStream_t, synchronised before the call returns */
  billfish_memory source_memory; /* where the published bytes are, or where an export puts them */
  int32_t reserved;              /* must be 0 */
} billfish_transfer;

/* The parts of a layer that are not routed experts. */
#define BILLFISH_SHARED_EXPERT (-1)
/* Each of these is one matrix, which is given as `down`. */
#define BILLFISH_SHARED_GATE (-2) /* plain bf16, [1, hidden] */
#define BILLFISH_LATENT_IN (-3)   /* [latent, hidden] */
#define BILLFISH_LATENT_OUT (-4)  /* [hidden, latent] */

/* Repacks `count` experts from number `first` on, in place of any earlier ones; the arrays have `count`
 * entries. No weight changes its value unless that is needed and options.lossy_changes allows it.
 * With one of the parts above as `first`, `count` is 1. A matrix that the part lacks is NULL, or has no
 * values. `transfer` may be NULL. */
BILLFISH_API billfish_status billfish_experts_prepare(billfish_layer* layer, int32_t first, int32_t count,
                                                      const billfish_matrix* gate, const billfish_matrix* up,
                                                      const billfish_matrix* down,
                                                      const billfish_transfer* transfer);
BILLFISH_API billfish_status billfish_linear_prepare(billfish_layer* layer, const billfish_matrix* weight,
                                                     const billfish_transfer* transfer);

/* What preparation recorded about a matrix. It is stored with the prepared weights, and moves with them. */
typedef struct billfish_record {
  size_t struct_size;
  billfish_dtype scales_dtype; /* these three are as in billfish_matrix, and describe what an export gives */
  billfish_dtype bias_dtype;
  int32_t global_scale_divides;
  int32_t requantized; /* non-zero if the values and scales are no longer the published ones */
  double error;        /* the Frobenius norm of that change, divided by the published matrix's */
} billfish_record;

/* Writes `count` = info.matrices records: the gate, up and down of each expert in turn, and then the other
 * parts from BILLFISH_SHARED_EXPERT down. It fails, naming the expert, unless the whole of the transfer's
 * storage is prepared for a layer like this.
 */
BILLFISH_API billfish_status billfish_layer_records(const billfish_layer* layer,
                                                    const billfish_transfer* transfer, int64_t count,
                                                    billfish_record* records);

/* Where an export puts a matrix: a billfish_matrix that is written. The dtypes must be the recorded ones. */
typedef struct billfish_destination {
  size_t struct_size;
  int64_t features;
  int64_t k;
  void* values;
  int64_t values_stride;
  void* scales;
  int64_t scales_stride;
  void* bias;
  int64_t bias_stride;
  billfish_dtype scales_dtype;
  billfish_dtype bias_dtype;
  void* global_scale;
} billfish_destination;

/* The inverses of the two prepare calls: they read the transfer's storage and give back every byte.
 * Widened weights come back as plain bf16. */
BILLFISH_API billfish_status billfish_experts_export(const billfish_layer* layer, int32_t first,
                                                     int32_t count, const billfish_destination* gate,
                                                     const billfish_destination* up,
                                                     const billfish_destination* down,
                                                     const billfish_transfer* transfer);
BILLFISH_API billfish_status billfish_linear_export(const billfish_layer* layer,
                                                    const billfish_destination* weight,
                                                    const billfish_transfer* transfer);

/* ---- Running. These calls never allocate device memory or synchronise, so CUDA graphs can capture them. */

/* All pointers are to the memory of the layer's device. One that the device cannot reach is refused. */
typedef struct billfish_call {
  size_t struct_size;
  int64_t tokens;
  const void* input; /* on a GPU, each row starts at a multiple of 16 bytes */
  int64_t input_stride;
  void* output; /* for experts it may be the input, row for row; nothing else may overlap it */
  int64_t output_stride;
  const void* storage; /* the prepared weights, or NULL for the layer's own */
  void* workspace;     /* 256-byte aligned and overlapping nothing; its contents do not matter */
  size_t workspace_bytes;
  void* stream;
  /* Experts only. If not NULL, the input is e4m3, with one scale for each 128 columns of a row. */
  const float* input_scales;
  int64_t input_scales_stride;       /* from row to row */
  int64_t input_scales_group_stride; /* within a row */
} billfish_call;

/* A slot whose expert is not in [0, experts) adds nothing. Repeated ids each count. */
typedef struct billfish_routing {
  size_t struct_size;
  const void* ids;              /* [tokens, top_k], dense */
  const void* weights;          /* [tokens, top_k], dense, applied as given */
  billfish_dtype ids_dtype;     /* I32 or I64 */
  billfish_dtype weights_dtype; /* F32, BF16 or F16 */
  const int32_t* expert_map;    /* if not NULL, expert = expert_map[id] for ids in [0, expert_map_size) */
  int32_t expert_map_size;
  int32_t expert_offset; /* without a map, expert = id - expert_offset */
  /* About how many slots have an expert, or 0 for all. It only helps to choose kernels. */
  int32_t expected_slots;
  /* Non-zero takes rows without an expert as padding, whose output is left as it is. It needs top_k = 1, no
   * shared expert and no latent width. */
  int32_t skip_padding;
} billfish_routing;

BILLFISH_API billfish_status billfish_experts_run(const billfish_layer* layer, const billfish_call* call,
                                                  const billfish_routing* routing);
BILLFISH_API billfish_status billfish_linear_run(const billfish_layer* layer, const billfish_call* call);

/* ---- Routing ---- */

/* s = score(x * transpose(weight) + logit_bias). The top_k of s + selection_bias are chosen, best first and
 * ties to the lower id, and weighted by s. Pointers are to the memory of `device`. */
typedef struct billfish_router {
  size_t struct_size;
  billfish_device device; /* CPU or CUDA */
  billfish_dtype dtype;   /* of the input: BF16, the default, or F16 */
  billfish_score score;
  int64_t hidden;
  int32_t experts;
  int32_t top_k;
  /* With groups > 1, only the best `groups_kept` runs of consecutive experts compete. A group counts as the
   * sum of its two best with a selection bias, and as its best without one. */
  int32_t groups;
  int32_t groups_kept;
  int32_t normalize;           /* non-zero divides the chosen weights by their sum + 1e-20 */
  float scale;                 /* then multiplies them; 0 means 1 */
  const void* weight;          /* [experts, hidden], dense; 16-byte aligned on a GPU */
  const float* logit_bias;     /* [experts] or NULL */
  const float* selection_bias; /* [experts] or NULL */
  /* [vocabulary, top_k] or NULL. A token's row replaces the choice. The CPU refuses a token id outside the
   * table, and a row with an entry that is no expert. A GPU gives such a slot expert 0 and a NaN weight. */
  const int32_t* hash_table;
  int64_t vocabulary;
  billfish_dtype weight_dtype; /* BF16, the default, or F32 */
  int32_t reserved;            /* must be 0 */
} billfish_router;

BILLFISH_API billfish_status billfish_route_workspace_bytes(const billfish_router* router, int64_t tokens,
                                                            size_t* bytes);
/* Writes `ids` and `weights`, both [tokens, top_k]. Only a hash table needs `token_ids`.
 * The call's output and storage are not used. */
BILLFISH_API billfish_status billfish_route(const billfish_router* router, const billfish_call* call,
                                            const int64_t* token_ids, int32_t* ids, float* weights);

/* A whole layer: billfish_route, and then billfish_experts_run on its choice. `router` may be NULL for the
 * layer's own. `expert_offset` is as in billfish_routing, for a layer that has only some of the experts. */
BILLFISH_API billfish_status billfish_moe_workspace_bytes(const billfish_layer* layer,
                                                          const billfish_router* router, int64_t tokens,
                                                          size_t* bytes);
BILLFISH_API billfish_status billfish_moe_run(const billfish_layer* layer, const billfish_router* router,
                                              const billfish_call* call, const int64_t* token_ids,
                                              int32_t expert_offset);

/* ---- Checkpoints ---- */

typedef struct billfish_checkpoint billfish_checkpoint;

/* `path` is a model's folder, or its config, its index or a safetensors file in it. */
BILLFISH_API billfish_status billfish_checkpoint_open(const char* path, billfish_checkpoint** checkpoint);
/* The same, but MoE layers are read as those of `family`, a model_type that Billfish knows. An unknown model
 * needs this for its MoE layers. NULL or "" is the model's own family. */
BILLFISH_API billfish_status billfish_checkpoint_open_as(const char* path, const char* family,
                                                         billfish_checkpoint** checkpoint);
BILLFISH_API void billfish_checkpoint_close(billfish_checkpoint* checkpoint);
/* Fails if a tensor is missing, or has a gap that an unfinished download left. Loading a layer checks its
 * own. */
BILLFISH_API billfish_status billfish_tensor_check(const billfish_checkpoint* checkpoint, const char* name);

/* The pointers in these two structs, and tensors' names, are valid while the checkpoint is open. */
typedef struct billfish_checkpoint_info {
  size_t struct_size;
  const char* family;
  int32_t layers;
  int32_t moe_layer_count;
  const int32_t* moe_layers; /* in order; the others are dense */
} billfish_checkpoint_info;

typedef struct billfish_tensor {
  size_t struct_size;
  const char* dtype; /* as safetensors spells it, such as "BF16" */
  int64_t dimensions;
  const int64_t* shape;
  const void* data; /* in the mapped file: row-major, at any alignment */
  int64_t bytes;
} billfish_tensor;

/* Fails, with the reason, for a model whose MoE layers Billfish cannot read. */
BILLFISH_API billfish_status billfish_checkpoint_describe(const billfish_checkpoint* checkpoint,
                                                          billfish_checkpoint_info* info);
/* Any model's tensors, sorted by name and numbered from 0. NULL after the last. */
BILLFISH_API const char* billfish_tensor_name(const billfish_checkpoint* checkpoint, int64_t index);
/* Checks the tensor as billfish_tensor_check does. */
BILLFISH_API billfish_status billfish_tensor_find(const billfish_checkpoint* checkpoint, const char* name,
                                                  billfish_tensor* tensor);

/* Loaded layers are prepared, own their weights and outlive the checkpoint. */
BILLFISH_API billfish_status billfish_moe_load(const billfish_checkpoint* checkpoint, int32_t index,
                                               const billfish_options* options, billfish_layer** layer);
/* `name` is the weight's name without ".weight". */
BILLFISH_API billfish_status billfish_linear_load(const billfish_checkpoint* checkpoint, const char* name,
                                                  const billfish_options* options, billfish_layer** layer);
/* The router of a layer from billfish_moe_load. Its pointers live as long as the layer. It is UNSUPPORTED for
 * a family of which only the routed experts are loaded. */
BILLFISH_API billfish_status billfish_layer_router(const billfish_layer* layer, billfish_router* router);

/* One rank's part of a MoE layer. A count of 0 means 1. All the ranks' outputs add up to the layer's. */
typedef struct billfish_share {
  size_t struct_size;
  int32_t tensor_rank; /* has a run of each expert's width; only rank 0 adds the down bias */
  int32_t tensor_ranks;
  int32_t expert_rank; /* has a run of the experts. The shared one's width is cut among all the ranks */
  int32_t expert_ranks;
} billfish_share;

/* A layer as it lies in a checkpoint's files, in host memory, ready for the create and prepare calls. The
 * library owns it, and it is valid while the checkpoint is open. What the layer lacks is NULL. */
typedef struct billfish_source {
  size_t struct_size;
  const billfish_experts_shape* experts_shape;
  const billfish_router* router; /* for the CPU, and of the whole layer */
  const billfish_matrix* gate;   /* arrays of the experts, then the shared one; step by their struct_size */
  const billfish_matrix* up;
  const billfish_matrix* down;
  const billfish_linear_shape* linear_shape;
  const billfish_matrix* weight;
  int32_t first_expert;        /* for routing.expert_offset */
  int32_t power_of_two_scales; /* for the options */
  const billfish_matrix* shared_gate;
  const billfish_matrix* latent_in;
  const billfish_matrix* latent_out;
  const char* router_absence; /* why a MoE layer's `router` is NULL, if it is */
} billfish_source;

/* `share` may be NULL. */
BILLFISH_API billfish_status billfish_moe_source(const billfish_checkpoint* checkpoint, int32_t index,
                                                 const billfish_share* share, billfish_source** source);
BILLFISH_API billfish_status billfish_linear_source(const billfish_checkpoint* checkpoint, const char* name,
                                                    billfish_source** source);
BILLFISH_API void billfish_source_destroy(billfish_source* source);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
