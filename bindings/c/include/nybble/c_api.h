// Nybble for C99, and for every language that can call C. See docs/c.md.
//
// - A call that can fail returns a status: null for success, and otherwise the caller's to destroy.
//   A failed call changes nothing, its outputs included.
// - Handles may be destroyed in any order, and destroying null does nothing. Any number of threads
//   may use one at once, except a stream, which serves one at a time.
// - A struct begins with `struct_size`, which the caller sets to its sizeof, so that later releases
//   can add fields. Zero is every other field's default, and a null pointer to options means all
//   the defaults. Every field is 8 bytes wide, so there is no padding.
// - Text that the library returns lives as long as the handle that it came from.

#ifndef NYBBLE_C_API_H_
#define NYBBLE_C_API_H_

#include <stddef.h>
#include <stdint.h>

#include "nybble/export.h"

#ifdef __cplusplus
extern "C" {
#endif

// NOLINTBEGIN(modernize-use-using, readability-identifier-naming): this is C.

// Such as "0.1.0".
NYBBLE_API const char* nybble_version(void);

// Statuses ----------------------------------------------------------------------------------------

typedef struct NybbleStatus NybbleStatus;

// The numbers are Abseil's and gRPC's. Later releases may use others of theirs.
typedef int64_t NybbleCode;
enum {
  NYBBLE_OK = 0,
  NYBBLE_CANCELLED = 1,
  NYBBLE_INVALID_ARGUMENT = 3,
  NYBBLE_NOT_FOUND = 5,
  NYBBLE_RESOURCE_EXHAUSTED = 8,
  NYBBLE_FAILED_PRECONDITION = 9,
  NYBBLE_UNIMPLEMENTED = 12,
  NYBBLE_INTERNAL = 13,
  NYBBLE_UNAVAILABLE = 14,
  NYBBLE_DATA_LOSS = 15,
};

// NYBBLE_OK and "" for null.
NYBBLE_API NybbleCode nybble_status_code(const NybbleStatus* status);
NYBBLE_API const char* nybble_status_message(const NybbleStatus* status);
NYBBLE_API void nybble_status_destroy(NybbleStatus* status);

// Backends ----------------------------------------------------------------------------------------

typedef struct NybbleBackend NybbleBackend;
typedef struct NybbleDeviceList NybbleDeviceList;

typedef struct NybbleBackendOptions {
  size_t struct_size;
  int64_t threads;  // For a backend that computes on the host. Zero means every core.
} NybbleBackendOptions;

typedef struct NybbleDeviceInfo {
  size_t struct_size;
  const char* backend;  // "cuda"
  int64_t index;
  const char* name;  // "NVIDIA H100 80GB HBM3"
  int64_t memory_bytes;
  const char* unavailable;  // Null, or in a list the reason why this backend has no device.
} NybbleDeviceInfo;

// A list has an entry for each device, and one for each backend that has none.
NYBBLE_API NybbleStatus* nybble_device_list_create(NybbleDeviceList** list);
NYBBLE_API size_t nybble_device_list_size(const NybbleDeviceList* list);
NYBBLE_API NybbleStatus* nybble_device_list_get(const NybbleDeviceList* list, size_t index,
                                                NybbleDeviceInfo* info);
NYBBLE_API void nybble_device_list_destroy(NybbleDeviceList* list);

// `name` is "auto", "cuda", "hip", "cpu" or "mock", perhaps with a device as in "cuda:1".
NYBBLE_API NybbleStatus* nybble_backend_create(const char* name,
                                               const NybbleBackendOptions* options,
                                               NybbleBackend** backend);
NYBBLE_API NybbleStatus* nybble_backend_describe(const NybbleBackend* backend,
                                                 NybbleDeviceInfo* info);
// Waits for every stream, and reports a deferred failure.
NYBBLE_API NybbleStatus* nybble_backend_synchronize(NybbleBackend* backend);
NYBBLE_API void nybble_backend_destroy(NybbleBackend* backend);

// Types and formats -------------------------------------------------------------------------------

typedef int64_t NybbleDType;
enum { NYBBLE_F32 = 0, NYBBLE_F16 = 1, NYBBLE_BF16 = 2, NYBBLE_I32 = 3, NYBBLE_U8 = 4 };

// Values from 0 to 999 are GGUF's tensor type ids.
typedef int64_t NybbleFormat;
enum {
  NYBBLE_FORMAT_UNKNOWN = -1,
  NYBBLE_FORMAT_F32 = 0,
  NYBBLE_FORMAT_F16 = 1,
  NYBBLE_FORMAT_Q4_0 = 2,
  NYBBLE_FORMAT_Q4_1 = 3,
  NYBBLE_FORMAT_Q5_0 = 6,
  NYBBLE_FORMAT_Q5_1 = 7,
  NYBBLE_FORMAT_Q8_0 = 8,
  NYBBLE_FORMAT_Q2_K = 10,
  NYBBLE_FORMAT_Q3_K = 11,
  NYBBLE_FORMAT_Q4_K = 12,
  NYBBLE_FORMAT_Q5_K = 13,
  NYBBLE_FORMAT_Q6_K = 14,
  NYBBLE_FORMAT_IQ2_XXS = 16,
  NYBBLE_FORMAT_IQ2_XS = 17,
  NYBBLE_FORMAT_IQ3_XXS = 18,
  NYBBLE_FORMAT_IQ1_S = 19,
  NYBBLE_FORMAT_IQ4_NL = 20,
  NYBBLE_FORMAT_IQ3_S = 21,
  NYBBLE_FORMAT_IQ2_S = 22,
  NYBBLE_FORMAT_IQ4_XS = 23,
  NYBBLE_FORMAT_IQ1_M = 29,
  NYBBLE_FORMAT_BF16 = 30,
  NYBBLE_FORMAT_TQ1_0 = 34,
  NYBBLE_FORMAT_TQ2_0 = 35,
  NYBBLE_FORMAT_MXFP4 = 39,
  NYBBLE_FORMAT_NVFP4 = 40,
  NYBBLE_FORMAT_Q1_0 = 41,
  NYBBLE_FORMAT_Q2_0 = 42,
  NYBBLE_FORMAT_F8_E4M3 = 43,
  // What GPTQ, AWQ and their kin are read as. <nybble/format.h> gives the layout of a row.
  NYBBLE_FORMAT_INT4 = 1004,
  NYBBLE_FORMAT_INT8 = 1008,
};

typedef int64_t NybbleZeros;
enum { NYBBLE_ZEROS_NONE = 0, NYBBLE_ZEROS_INTEGER = 1, NYBBLE_ZEROS_REAL = 2 };

// A matrix, or a stack of experts, in which each output has one row.
typedef struct NybbleWeightsInfo {
  size_t struct_size;
  NybbleFormat format;
  int64_t outputs;  // N
  int64_t inputs;   // K
  int64_t experts;  // Zero means one.
  // For INT4 and INT8, and for F8_E4M3 and NVFP4 if they have scales after their blocks.
  int64_t group_size;
  NybbleDType scale_type;
  NybbleZeros zeros;
  int64_t reordered_columns;  // Zero, or for act-order GPTQ the number of stored columns.
} NybbleWeightsInfo;

// Models ------------------------------------------------------------------------------------------

typedef struct NybbleModel NybbleModel;

typedef struct NybbleTensorInfo {
  size_t struct_size;
  const char* name;
  const char* type;     // As it is stored: "Q4_K", "I64", "GPTQ4".
  NybbleFormat format;  // What it is read as, or NYBBLE_FORMAT_UNKNOWN.
  size_t rank;
  const int64_t* shape;  // Slowest first. It lives as long as the model.
  int64_t bytes;
} NybbleTensorInfo;

// `path` is a GGUF file, any shard of a split one, a safetensors file or a Hugging Face folder.
NYBBLE_API NybbleStatus* nybble_model_open(const char* path, NybbleModel** model);
NYBBLE_API size_t nybble_model_tensor_count(const NybbleModel* model);
NYBBLE_API NybbleStatus* nybble_model_tensor(const NybbleModel* model, size_t index,
                                             NybbleTensorInfo* info);
// Metadata: NYBBLE_NOT_FOUND for a missing key, and NYBBLE_INVALID_ARGUMENT for another kind of
// value. Text is followed by a NUL but may also hold some, and `length` may be null.
NYBBLE_API NybbleStatus* nybble_model_integer(const NybbleModel* model, const char* key,
                                              int64_t* value);
NYBBLE_API NybbleStatus* nybble_model_real(const NybbleModel* model, const char* key,
                                           double* value);
NYBBLE_API NybbleStatus* nybble_model_text(const NybbleModel* model, const char* key,
                                           const char** text, size_t* length);
NYBBLE_API void nybble_model_destroy(NybbleModel* model);

// Weights on the host -----------------------------------------------------------------------------

typedef struct NybbleSource NybbleSource;

// A tensor of the model. Its rows are read when they are needed.
NYBBLE_API NybbleStatus* nybble_source_from_model(const NybbleModel* model, const char* tensor,
                                                  NybbleSource** source);
// Borrows `bytes`, which hold all the rows and must outlive the source. `input_order` is null
// without `reordered_columns`, and otherwise gives each stored column's input, or -1 for padding.
NYBBLE_API NybbleStatus* nybble_source_borrow(const NybbleWeightsInfo* info, const void* bytes,
                                              size_t size, const int32_t* input_order,
                                              NybbleSource** source);
NYBBLE_API NybbleStatus* nybble_source_info(const NybbleSource* source, NybbleWeightsInfo* info);
// Decodes whole rows exactly: `count` is a multiple of the inputs.
NYBBLE_API NybbleStatus* nybble_source_decode(const NybbleSource* source, int64_t first_row,
                                              float* values, size_t count);
NYBBLE_API void nybble_source_destroy(NybbleSource* source);

// Weights on the device ---------------------------------------------------------------------------

// Queued work and graphs keep the weights that they use alive.
typedef struct NybbleWeights NybbleWeights;

// Packs into device memory of their own. It is complete on return.
NYBBLE_API NybbleStatus* nybble_weights_pack(NybbleBackend* backend, const NybbleSource* source,
                                             NybbleWeights** weights);
// Weights that `nybble_load_model` cached.
NYBBLE_API NybbleStatus* nybble_weights_find(const NybbleBackend* backend, const char* name,
                                             NybbleWeights** weights);
// One matrix of a stack, sharing its memory.
NYBBLE_API NybbleStatus* nybble_weights_expert(const NybbleWeights* stack, int64_t index,
                                               NybbleWeights** weights);
NYBBLE_API NybbleStatus* nybble_weights_info(const NybbleWeights* weights, NybbleWeightsInfo* info);
NYBBLE_API void nybble_weights_destroy(NybbleWeights* weights);

// Packed weights and scratch in the caller's device memory start at a multiple of this.
enum { NYBBLE_ALIGNMENT = 256 };

// Ask for the size, pack, move the bytes at will, and borrow them where they end up. They are valid
// for one build and backend, and are no storage format.
NYBBLE_API NybbleStatus* nybble_packed_bytes(const NybbleBackend* backend,
                                             const NybbleWeightsInfo* info, size_t* size);
NYBBLE_API NybbleStatus* nybble_pack_into(NybbleBackend* backend, const NybbleSource* source,
                                          void* packed, size_t size);
NYBBLE_API NybbleStatus* nybble_weights_borrow(NybbleBackend* backend,
                                               const NybbleWeightsInfo* info, const void* packed,
                                               size_t size, NybbleWeights** weights);
// The same borrowed weights, with a promise that no work writes them while work that uses the new
// handle is queued. A GPU then starts to read them before the previous operation has ended.
NYBBLE_API NybbleStatus* nybble_weights_as_constant(const NybbleWeights* borrowed,
                                                    NybbleWeights** weights);

// Host calls: host memory in and out, complete on return ------------------------------------------

// Both functions are called on the thread that loads, and may be null.
typedef struct NybbleLoadOptions {
  size_t struct_size;
  const char* name_prefix;  // Keeps two models apart in one cache.
  int64_t threads;          // How many tensors are packed at once. Zero chooses.
  // Nonzero loads the tensor. By default, all but those that hold indices or masks are loaded.
  int (*filter)(void* context, const NybbleTensorInfo* tensor);
  // Called after each tensor. Zero ends the load with NYBBLE_CANCELLED.
  int (*progress)(void* context, int64_t bytes_done, int64_t bytes_total);
  void* context;
} NybbleLoadOptions;

// Packs a model's tensors and caches each under its name: all of them, or after a failure none.
NYBBLE_API NybbleStatus* nybble_load_model(NybbleBackend* backend, const NybbleModel* model,
                                           const NybbleLoadOptions* options);
// Cache a copy of floats, or of whole GGUF blocks, replacing whatever had that name.
NYBBLE_API NybbleStatus* nybble_load_weights(NybbleBackend* backend, const char* name,
                                             const float* values, size_t count);
NYBBLE_API NybbleStatus* nybble_load_quantized_weights(NybbleBackend* backend, const char* name,
                                                       const void* bytes, size_t size,
                                                       NybbleFormat format);
NYBBLE_API int nybble_has_weights(const NybbleBackend* backend, const char* name);
NYBBLE_API size_t nybble_cached_weight_count(const NybbleBackend* backend);
NYBBLE_API NybbleStatus* nybble_remove_weights(NybbleBackend* backend, const char* name);
NYBBLE_API void nybble_clear_weights(NybbleBackend* backend);

// Row-major c[m, n] = a[m, k] b[k, n], in true f32.
NYBBLE_API NybbleStatus* nybble_matmul(NybbleBackend* backend, const float* a, const float* b,
                                       int64_t m, int64_t k, int64_t n, float* c);
// The same, with cached f32 weights as the [k, n] matrix.
NYBBLE_API NybbleStatus* nybble_matmul_cached(NybbleBackend* backend, const char* name,
                                              const float* x, int64_t m, int64_t k, int64_t n,
                                              float* y);
// y[n] = W x[k], for cached weights of n rows of k Q4_K values.
NYBBLE_API NybbleStatus* nybble_q4k_gemv_cached(NybbleBackend* backend, const char* name,
                                                const float* x, int64_t n, int64_t k, float* y);

// Device memory -----------------------------------------------------------------------------------

// For callers with no allocator of their own. It must outlive the work that uses it.
typedef struct NybbleBuffer NybbleBuffer;

typedef int64_t NybbleMemoryKind;
enum { NYBBLE_MEMORY_DEVICE = 0, NYBBLE_MEMORY_PINNED = 1 };

NYBBLE_API NybbleStatus* nybble_buffer_create(NybbleBackend* backend, size_t size,
                                              NybbleMemoryKind kind, NybbleBuffer** buffer);
NYBBLE_API void* nybble_buffer_data(const NybbleBuffer* buffer);
NYBBLE_API void nybble_buffer_destroy(NybbleBuffer* buffer);

// A matrix in memory that the device can reach, borrowed until the work that uses it is done. A
// vector is one row. An optional tensor is absent if it is all zero. It will never gain a field.
typedef struct NybbleTensor {
  void* data;
  NybbleDType dtype;
  int64_t rows;
  int64_t columns;
  // In elements. If both are zero, the matrix is row-major with no gaps.
  int64_t row_stride;
  int64_t column_stride;
} NybbleTensor;

// Operations --------------------------------------------------------------------------------------
//
// Each means what its namesake in <nybble/operations.h> does, where its shapes are given. It begins
// with its size and its kind:
//
//   NybbleLinear product = {sizeof product, NYBBLE_OP_LINEAR, .weights = w, .x = x, .y = y};

typedef int64_t NybbleOperationKind;
enum {
  NYBBLE_OP_LINEAR = 1,
  NYBBLE_OP_GROUPED_LINEAR = 2,
  NYBBLE_OP_MULTI_LINEAR = 3,
  NYBBLE_OP_GEMM = 4,
  NYBBLE_OP_DEQUANTIZE = 5,
  NYBBLE_OP_ROUTE = 6,
  NYBBLE_OP_SORT_BY_EXPERT = 7,
  NYBBLE_OP_COMBINE = 8,
  NYBBLE_OP_RMS_NORM = 9,
  NYBBLE_OP_GATED_ACTIVATION = 10,
  NYBBLE_OP_ADD = 11,
  NYBBLE_OP_ROPE = 12,
  NYBBLE_OP_ATTENTION = 13,
  NYBBLE_OP_ARG_MAX = 14,
  NYBBLE_OP_COPY = 15,
  NYBBLE_OP_FILL = 16,
  NYBBLE_OP_UPLOAD = 17,
  NYBBLE_OP_DOWNLOAD = 18,
  NYBBLE_OP_HOST_FUNCTION = 19,
  NYBBLE_OP_PAGED_ATTENTION = 20,
  NYBBLE_OP_SAMPLE = 21,
  NYBBLE_OP_CAUSAL_CONVOLUTION = 22,
  NYBBLE_OP_GATED_DELTA_RULE = 23,
  NYBBLE_OP_SIGMOID_GATE = 24,
  NYBBLE_OP_CLAMPED_GATE = 25,
};

typedef int64_t NybbleBool;

typedef int64_t NybbleActivation;
enum {
  NYBBLE_ACTIVATION_NONE = 0,
  NYBBLE_ACTIVATION_RELU = 1,
  NYBBLE_ACTIVATION_SILU = 2,
  NYBBLE_ACTIVATION_GELU = 3,
  NYBBLE_ACTIVATION_GELU_TANH = 4,
};

typedef int64_t NybblePrecision;
enum { NYBBLE_PRECISION_DEFAULT = 0, NYBBLE_PRECISION_HIGH = 1 };

typedef int64_t NybbleGating;
enum { NYBBLE_GATING_NONE = 0, NYBBLE_GATING_MATRIX = 1, NYBBLE_GATING_HALVES = 2 };

typedef int64_t NybbleRopePairs;
enum { NYBBLE_ROPE_INTERLEAVED = 0, NYBBLE_ROPE_HALVES = 1 };

// y = activation((norm(x) * input_scale) W^T + bias). All after y is optional.
typedef struct NybbleLinear {
  size_t struct_size;
  NybbleOperationKind kind;
  const NybbleWeights* weights;
  NybbleTensor x;
  NybbleTensor y;
  NybbleTensor norm_weight;
  double norm_epsilon;  // Here and in every norm, zero means 1e-5.
  NybbleTensor input_scale;
  NybbleTensor bias;
  NybbleGating gating;
  const NybbleWeights* gate;
  NybbleActivation activation;
  NybbleBool accumulate;
  NybblePrecision precision;
  NybbleBool batch_invariant;
} NybbleLinear;

// The same over a stack of experts. All after offsets is optional.
typedef struct NybbleGroupedLinear {
  size_t struct_size;
  NybbleOperationKind kind;
  const NybbleWeights* weights;
  NybbleTensor x;
  NybbleTensor y;
  NybbleTensor offsets;
  NybbleTensor source_rows;
  NybbleTensor destination_rows;
  NybbleTensor expert_places;
  NybbleTensor norm_weight;
  double norm_epsilon;
  NybbleTensor input_scale;
  NybbleTensor bias;
  NybbleGating gating;
  const NybbleWeights* gate;
  NybbleActivation activation;
  NybbleBool accumulate;
  NybblePrecision precision;
  NybbleBool batch_invariant;
} NybbleGroupedLinear;

typedef struct NybbleProjection {
  size_t struct_size;  // The first one's is the step through the array.
  const NybbleWeights* weights;
  NybbleTensor y;
  NybbleTensor bias;  // Optional.
} NybbleProjection;

// Several matrices that share one x. All after the projections is optional.
typedef struct NybbleMultiLinear {
  size_t struct_size;
  NybbleOperationKind kind;
  NybbleTensor x;
  const NybbleProjection* projections;
  size_t projection_count;
  NybbleTensor norm_weight;
  double norm_epsilon;
  NybbleTensor input_scale;
  NybblePrecision precision;
  NybbleBool batch_invariant;
} NybbleMultiLinear;

// c = a b
typedef struct NybbleGemm {
  size_t struct_size;
  NybbleOperationKind kind;
  NybbleTensor a;
  NybbleTensor b;
  NybbleTensor c;
  NybbleBool accumulate;
} NybbleGemm;

typedef struct NybbleDequantize {
  size_t struct_size;
  NybbleOperationKind kind;
  const NybbleWeights* weights;
  NybbleTensor y;
  NybbleTensor rows;  // Optional.
} NybbleDequantize;

typedef struct NybbleRoute {
  size_t struct_size;
  NybbleOperationKind kind;
  NybbleTensor logits;
  int64_t top;
  NybbleBool softmax_over_all;  // By default it is over the chosen experts.
  NybbleTensor weights;
  NybbleTensor offsets;
  NybbleTensor source_rows;
  NybbleTensor destination_rows;
  NybbleTensor experts;  // Optional.
} NybbleRoute;

typedef struct NybbleSortByExpert {
  size_t struct_size;
  NybbleOperationKind kind;
  NybbleTensor experts;
  NybbleTensor offsets;
  NybbleTensor source_rows;
  NybbleTensor destination_rows;
} NybbleSortByExpert;

typedef struct NybbleCombine {
  size_t struct_size;
  NybbleOperationKind kind;
  NybbleTensor x;
  NybbleTensor weights;
  NybbleTensor y;
  NybbleBool accumulate;
} NybbleCombine;

typedef struct NybbleRmsNorm {
  size_t struct_size;
  NybbleOperationKind kind;
  NybbleTensor x;
  NybbleTensor weight;
  NybbleTensor y;
  double epsilon;
  NybbleTensor residual;  // Optional.
} NybbleRmsNorm;

// y = activation(gate) * up
typedef struct NybbleGatedActivation {
  size_t struct_size;
  NybbleOperationKind kind;
  NybbleTensor gate;
  NybbleTensor up;  // Without it, `gate` holds the gate and then up.
  NybbleTensor y;
  NybbleActivation activation;  // Zero is none, though the default in C++ is SiLU.
} NybbleGatedActivation;

typedef struct NybbleAdd {
  size_t struct_size;
  NybbleOperationKind kind;
  NybbleTensor a;
  NybbleTensor b;
  NybbleTensor y;
} NybbleAdd;

// All after head_size is optional.
typedef struct NybbleRope {
  size_t struct_size;
  NybbleOperationKind kind;
  NybbleTensor x;
  NybbleTensor y;
  NybbleTensor positions;
  int64_t head_size;
  int64_t rotated_size;
  NybbleRopePairs pairs;
  double base;  // Zero means 10000.
  NybbleTensor divisors;
  double magnitude;  // Zero means 1.
  NybbleTensor norm_weight;
  double norm_epsilon;
} NybbleRope;

typedef struct NybbleAttention {
  size_t struct_size;
  NybbleOperationKind kind;
  NybbleTensor q;
  NybbleTensor k;
  NybbleTensor v;
  NybbleTensor y;
  NybbleTensor start;
  NybbleTensor key_cache;
  NybbleTensor value_cache;
  int64_t head_size;
  double scale;  // Zero means 1 / sqrt(head_size).
} NybbleAttention;

// It takes q and y, or k and v, or all four. The scales and all after head_size are optional.
typedef struct NybblePagedAttention {
  size_t struct_size;
  NybbleOperationKind kind;
  NybbleTensor q;
  NybbleTensor k;
  NybbleTensor v;
  NybbleTensor y;
  NybbleTensor offsets;
  NybbleTensor lengths;
  NybbleTensor pages;
  NybbleTensor key_cache;
  NybbleTensor value_cache;
  NybbleTensor key_scales;
  NybbleTensor value_scales;
  int64_t page_size;  // Zero means 16.
  int64_t head_size;
  int64_t longest;
  double scale;  // Zero means 1 / sqrt(head_size).
  int64_t window;
  NybbleBool sees_later_tokens;  // By default it is causal.
  double soft_cap;
  NybbleTensor sinks;
  NybbleBool batch_invariant;
} NybblePagedAttention;

// In these two, a source of -1 starts its sequence from zeros.
typedef struct NybbleCausalConvolution {
  size_t struct_size;
  NybbleOperationKind kind;
  NybbleTensor x;
  NybbleTensor weights;
  NybbleTensor y;
  NybbleTensor offsets;
  NybbleTensor sources;
  NybbleTensor destinations;
  NybbleTensor states;
  NybbleActivation activation;
} NybbleCausalConvolution;

typedef struct NybbleGatedDeltaRule {
  size_t struct_size;
  NybbleOperationKind kind;
  NybbleTensor q;
  NybbleTensor k;
  NybbleTensor v;
  NybbleTensor a;
  NybbleTensor b;
  NybbleTensor rates;
  NybbleTensor a_bias;
  NybbleTensor y;
  NybbleTensor offsets;
  NybbleTensor sources;
  NybbleTensor destinations;
  NybbleTensor states;
  int64_t head_size;
  double epsilon;  // Zero means 1e-6.
  NybbleBool cycles_keys;
} NybbleGatedDeltaRule;

// y = sigmoid(gate) * x.
typedef struct NybbleSigmoidGate {
  size_t struct_size;
  NybbleOperationKind kind;
  NybbleTensor gate;
  NybbleTensor x;
  NybbleTensor y;
  NybbleBool accumulate;
} NybbleSigmoidGate;

// y = g * sigmoid(slope * g) * (u + 1), where g and u are gate and up within the limit.
typedef struct NybbleClampedGate {
  size_t struct_size;
  NybbleOperationKind kind;
  NybbleTensor gate;
  NybbleTensor up;
  NybbleTensor y;
  double limit;  // Zero means 7.
  double slope;  // Zero means 1.702.
} NybbleClampedGate;

// These two are rows of tensors, so they have no size and no defaults. A field that is not used
// takes the value in its comment.
typedef struct NybbleSampleSettings {
  float temperature;  // 0
  int32_t top_k;      // 0
  float top_p;        // 1
  float min_p;        // 0
  uint32_t seed_low;
  uint32_t seed_high;
  uint32_t step;
  int32_t forced;      // -1
  int32_t first_edit;  // 0
  int32_t edit_count;  // 0
  int32_t mask;        // -1
  int32_t likeliest;   // -1
} NybbleSampleSettings;
typedef struct NybbleLogitEdit {
  int32_t column;
  float penalty;  // 1
  float bias;     // 0
} NybbleLogitEdit;

// All but logits, settings and ids is optional.
typedef struct NybbleSample {
  size_t struct_size;
  NybbleOperationKind kind;
  NybbleTensor logits;
  NybbleTensor settings;
  NybbleTensor edits;
  NybbleTensor masks;
  NybbleTensor ids;
  NybbleTensor scores;
  NybbleTensor likeliest;
} NybbleSample;

typedef struct NybbleArgMax {
  size_t struct_size;
  NybbleOperationKind kind;
  NybbleTensor x;
  NybbleTensor ids;
  int64_t require_finite;
} NybbleArgMax;

typedef struct NybbleCopy {
  size_t struct_size;
  NybbleOperationKind kind;
  NybbleTensor from;
  NybbleTensor to;
} NybbleCopy;

typedef struct NybbleFill {
  size_t struct_size;
  NybbleOperationKind kind;
  NybbleTensor to;
  double value;
} NybbleFill;

// For NYBBLE_OP_UPLOAD, from the host to the device, and NYBBLE_OP_DOWNLOAD.
typedef struct NybbleTransfer {
  size_t struct_size;
  NybbleOperationKind kind;
  const void* from;
  void* to;
  size_t size;
} NybbleTransfer;

// `function` must not call Nybble or the vendor's runtime. It is handed `views` as the host can
// reach them, which on a GPU must be pinned memory.
typedef struct NybbleHostFunction {
  size_t struct_size;
  NybbleOperationKind kind;
  void (*function)(void* context, const NybbleTensor* views);
  void* context;
  const NybbleTensor* views;
  size_t view_count;
} NybbleHostFunction;

// Streams -----------------------------------------------------------------------------------------

typedef struct NybbleStream NybbleStream;
typedef struct NybbleEvent NybbleEvent;
typedef struct NybbleGraph NybbleGraph;

NYBBLE_API NybbleStatus* nybble_stream_create(NybbleBackend* backend, NybbleStream** stream);
// Uses the caller's cudaStream_t or hipStream_t, which must outlive it. Null is the default stream.
NYBBLE_API NybbleStatus* nybble_stream_adopt(NybbleBackend* backend, void* native_handle,
                                             NybbleStream** stream);
// Null on a backend that has none.
NYBBLE_API void* nybble_stream_native_handle(const NybbleStream* stream);
// Blocks until the work is done, and reports a deferred failure.
NYBBLE_API NybbleStatus* nybble_stream_synchronize(NybbleStream* stream);
// Waits for the work first.
NYBBLE_API void nybble_stream_destroy(NybbleStream* stream);

// Validates and queues an operation, which points to one of the structs above and is not needed
// after the call. The stream's scratch grows if it has to.
NYBBLE_API NybbleStatus* nybble_stream_run(NybbleStream* stream, const void* operation);
// Grows the stream's scratch now, as a capture needs beforehand.
NYBBLE_API NybbleStatus* nybble_stream_reserve(NybbleStream* stream, const void* operation);
// Fails, with the reason, if the backend would refuse the operation.
NYBBLE_API NybbleStatus* nybble_scratch_bytes(const NybbleBackend* backend, const void* operation,
                                              size_t* size);
NYBBLE_API NybbleStatus* nybble_stream_run_with_scratch(NybbleStream* stream, const void* operation,
                                                        void* scratch, size_t size);

// An event is a point in a stream's work. Other streams of its backend, or the host, can wait for
// it.
NYBBLE_API NybbleStatus* nybble_stream_record(NybbleStream* stream, NybbleEvent** event);
NYBBLE_API NybbleStatus* nybble_stream_wait(NybbleStream* stream, const NybbleEvent* event);
NYBBLE_API NybbleStatus* nybble_event_synchronize(const NybbleEvent* event);
NYBBLE_API void nybble_event_destroy(NybbleEvent* event);

// Between the first two, operations are recorded and not run.
NYBBLE_API NybbleStatus* nybble_stream_begin_capture(NybbleStream* stream);
NYBBLE_API NybbleStatus* nybble_stream_end_capture(NybbleStream* stream, NybbleGraph** graph);
NYBBLE_API NybbleStatus* nybble_stream_replay(NybbleStream* stream, const NybbleGraph* graph);
NYBBLE_API void nybble_graph_destroy(NybbleGraph* graph);

// Whole layers ------------------------------------------------------------------------------------

// y = (activation(h G^T) * (h U^T)) D^T, where h is x or its norm. y may be x itself. With a
// router it is a mixture of experts, and the three matrices are stacks.
typedef struct NybbleFeedForward {
  size_t struct_size;
  const NybbleWeights* gate;  // If it is null, `up` is G and then U.
  const NybbleWeights* up;
  const NybbleWeights* down;
  NybbleTensor x;
  NybbleTensor y;
  NybbleActivation activation;  // Most models have NYBBLE_ACTIVATION_SILU.
  NybbleTensor norm_weight;
  double norm_epsilon;
  NybbleBool accumulate;
  NybblePrecision precision;
  NybbleBool batch_invariant;
  // These need a router, and are as in NybbleRoute and NybbleGroupedLinear.
  const NybbleWeights* router;
  int64_t top;
  NybbleBool softmax_over_all;
  NybbleTensor expert_places;
} NybbleFeedForward;

// A workspace holds the values between a layer's operations. It is device memory at a multiple of
// NYBBLE_ALIGNMENT, and must outlive the work. Layers on one stream can share it.
NYBBLE_API NybbleStatus* nybble_layer_workspace_bytes(const NybbleFeedForward* layer, size_t* size);
// Grows the stream's scratch now, as a capture needs beforehand.
NYBBLE_API NybbleStatus* nybble_stream_reserve_layer(NybbleStream* stream,
                                                     const NybbleFeedForward* layer,
                                                     void* workspace, size_t size);
NYBBLE_API NybbleStatus* nybble_stream_run_layer(NybbleStream* stream,
                                                 const NybbleFeedForward* layer, void* workspace,
                                                 size_t size);

// NOLINTEND(modernize-use-using, readability-identifier-naming)

#ifdef __cplusplus
}  // extern "C"
#endif

#endif  // NYBBLE_C_API_H_
