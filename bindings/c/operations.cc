#include "bindings/c/operations.h"

#include <cstring>
#include <optional>
#include <vector>

#include "bindings/c/boundary.h"
#include "nybble/version.h"

namespace nybble::c_api {
namespace {

// What every operation begins with.
struct Header {
  std::size_t struct_size;
  NybbleOperationKind kind;
};

Weights WeightsOf(const NybbleWeights* weights) {
  return weights != nullptr ? weights->value : Weights();
}

// Each `Convert` is valid only if `status()` is OK afterwards.
class Converter : public Narrower {
 public:
  Linear Convert(const NybbleLinear& op) { return Product<Linear>(op); }

  GroupedLinear Convert(const NybbleGroupedLinear& op) {
    auto product = Product<GroupedLinear>(op);
    product.offsets = View(op.offsets);
    product.source_rows = Optional(op.source_rows);
    product.destination_rows = Optional(op.destination_rows);
    product.expert_places = Optional(op.expert_places);
    return product;
  }

  absl::StatusOr<MultiLinear> Convert(const NybbleMultiLinear& op) {
    MultiLinear products = {.x = View(op.x),
                            .norm = Norm(op),
                            .input_scale = Optional(op.input_scale),
                            .precision = To<Precision>(op.precision, "precision"),
                            .batch_invariant = op.batch_invariant != 0};
    NYBBLE_RETURN_IF_ERROR(SpanOf(op.projections, op.projection_count, "projections").status());
    for (std::size_t i = 0; i < op.projection_count; ++i) {
      const std::byte* place =
          reinterpret_cast<const std::byte*>(op.projections) + i * op.projections->struct_size;
      NYBBLE_ASSIGN_OR_RETURN(const NybbleProjection projection,
                              Read(reinterpret_cast<const NybbleProjection*>(place)));
      products.projections.push_back(
          {WeightsOf(projection.weights), View(projection.y), Optional(projection.bias)});
    }
    return products;
  }

  Gemm Convert(const NybbleGemm& op) {
    return {.a = View(op.a), .b = View(op.b), .c = View(op.c), .accumulate = op.accumulate != 0};
  }

  Dequantize Convert(const NybbleDequantize& op) {
    return {.weights = WeightsOf(op.weights), .y = View(op.y), .rows = Optional(op.rows)};
  }

  Route Convert(const NybbleRoute& op) {
    return {.logits = View(op.logits),
            .top = op.top != 0 ? To<int>(op.top, "top") : Route().top,
            .renormalize = op.softmax_over_all == 0,
            .weights = View(op.weights),
            .offsets = View(op.offsets),
            .source_rows = View(op.source_rows),
            .destination_rows = View(op.destination_rows),
            .experts = Optional(op.experts)};
  }

  SortByExpert Convert(const NybbleSortByExpert& op) {
    return {.experts = View(op.experts),
            .offsets = View(op.offsets),
            .source_rows = View(op.source_rows),
            .destination_rows = View(op.destination_rows)};
  }

  Combine Convert(const NybbleCombine& op) {
    return {.x = View(op.x),
            .weights = View(op.weights),
            .y = View(op.y),
            .accumulate = op.accumulate != 0};
  }

  RmsNorm Convert(const NybbleRmsNorm& op) {
    return {.x = View(op.x),
            .weight = View(op.weight),
            .y = View(op.y),
            .epsilon = Or(op.epsilon, RmsNorm().epsilon),
            .residual = Optional(op.residual)};
  }

  GatedActivation Convert(const NybbleGatedActivation& op) {
    return {.gate = View(op.gate),
            .up = Optional(op.up),
            .y = View(op.y),
            .activation = To<Activation>(op.activation, "activation")};
  }

  Add Convert(const NybbleAdd& op) { return {.a = View(op.a), .b = View(op.b), .y = View(op.y)}; }

  Rope Convert(const NybbleRope& op) {
    return {.x = View(op.x),
            .y = View(op.y),
            .positions = View(op.positions),
            .head_size = To<int>(op.head_size, "head_size"),
            .rotated_size = To<int>(op.rotated_size, "rotated_size"),
            .pairs = To<RopePairs>(op.pairs, "pairs"),
            .base = Or(op.base, Rope().base),
            .divisors = Optional(op.divisors),
            .magnitude = Or(op.magnitude, Rope().magnitude),
            .head_norm = Norm(op)};
  }

  Attention Convert(const NybbleAttention& op) {
    return {.q = View(op.q),
            .k = View(op.k),
            .v = View(op.v),
            .y = View(op.y),
            .start = View(op.start),
            .key_cache = View(op.key_cache),
            .value_cache = View(op.value_cache),
            .head_size = To<int>(op.head_size, "head_size"),
            .scale = op.scale != 0 ? std::optional(static_cast<float>(op.scale)) : std::nullopt};
  }

  PagedAttention Convert(const NybblePagedAttention& op) {
    return {.q = Optional(op.q),
            .k = Optional(op.k),
            .v = Optional(op.v),
            .y = Optional(op.y),
            .offsets = View(op.offsets),
            .lengths = View(op.lengths),
            .pages = View(op.pages),
            .key_cache = View(op.key_cache),
            .value_cache = View(op.value_cache),
            .key_scales = Optional(op.key_scales),
            .value_scales = Optional(op.value_scales),
            .page_size =
                op.page_size != 0 ? To<int>(op.page_size, "page_size") : PagedAttention().page_size,
            .head_size = To<int>(op.head_size, "head_size"),
            .longest = To<int>(op.longest, "longest"),
            .scale = op.scale != 0 ? std::optional(static_cast<float>(op.scale)) : std::nullopt,
            .window = To<int>(op.window, "window"),
            .causal = op.sees_later_tokens == 0,
            .soft_cap = static_cast<float>(op.soft_cap),
            .sinks = Optional(op.sinks),
            .batch_invariant = op.batch_invariant != 0};
  }

  CausalConvolution Convert(const NybbleCausalConvolution& op) {
    return {.x = View(op.x),
            .weights = View(op.weights),
            .y = View(op.y),
            .offsets = View(op.offsets),
            .sources = View(op.sources),
            .destinations = View(op.destinations),
            .states = View(op.states),
            .activation = To<Activation>(op.activation, "activation")};
  }

  GatedDeltaRule Convert(const NybbleGatedDeltaRule& op) {
    return {.q = View(op.q),
            .k = View(op.k),
            .v = View(op.v),
            .a = View(op.a),
            .b = View(op.b),
            .rates = View(op.rates),
            .a_bias = View(op.a_bias),
            .y = View(op.y),
            .offsets = View(op.offsets),
            .sources = View(op.sources),
            .destinations = View(op.destinations),
            .states = View(op.states),
            .head_size = To<int>(op.head_size, "head_size"),
            .epsilon = op.epsilon != 0 ? static_cast<float>(op.epsilon) : GatedDeltaRule().epsilon,
            .cycles_keys = op.cycles_keys != 0};
  }

  SigmoidGate Convert(const NybbleSigmoidGate& op) {
    return {
        .gate = View(op.gate), .x = View(op.x), .y = View(op.y), .accumulate = op.accumulate != 0};
  }

  ClampedGate Convert(const NybbleClampedGate& op) {
    ClampedGate gate = {.gate = View(op.gate), .up = View(op.up), .y = View(op.y)};
    if (op.limit != 0) gate.limit = static_cast<float>(op.limit);
    if (op.slope != 0) gate.slope = static_cast<float>(op.slope);
    return gate;
  }

  Sample Convert(const NybbleSample& op) {
    static_assert(sizeof(NybbleSampleSettings) == sizeof(SampleSettings));
    static_assert(sizeof(NybbleLogitEdit) == sizeof(LogitEdit));
    return {.logits = View(op.logits),
            .settings = View(op.settings),
            .edits = Optional(op.edits),
            .masks = Optional(op.masks),
            .ids = View(op.ids),
            .scores = Optional(op.scores),
            .likeliest = Optional(op.likeliest)};
  }

  ArgMax Convert(const NybbleArgMax& op) {
    return {.x = View(op.x), .ids = View(op.ids), .require_finite = op.require_finite != 0};
  }

  absl::StatusOr<Layer> Convert(const NybbleFeedForward& op) {
    GatedMlp mlp = {.gate = WeightsOf(op.gate),
                    .up = WeightsOf(op.up),
                    .down = WeightsOf(op.down),
                    .x = View(op.x),
                    .y = View(op.y),
                    .norm = Norm(op),
                    .activation = To<Activation>(op.activation, "activation"),
                    .accumulate = op.accumulate != 0,
                    .precision = To<Precision>(op.precision, "precision"),
                    .batch_invariant = op.batch_invariant != 0};
    if (op.router != nullptr) {
      return MixtureOfExperts{.router = WeightsOf(op.router),
                              .top = op.top != 0 ? To<int>(op.top, "top") : MixtureOfExperts().top,
                              .renormalize = op.softmax_over_all == 0,
                              .experts = mlp,
                              .expert_places = Optional(op.expert_places)};
    }
    if (op.top == 0 && op.softmax_over_all == 0 && !Optional(op.expert_places)) return mlp;
    return InvalidArgument("top, softmax_over_all and expert_places need a router");
  }

  Copy Convert(const NybbleCopy& op) { return {.from = View(op.from), .to = View(op.to)}; }
  Fill Convert(const NybbleFill& op) { return {.to = View(op.to), .value = op.value}; }

  absl::StatusOr<HostFunction> Convert(const NybbleHostFunction& op) {
    if (op.function == nullptr) return InvalidArgument("function is null");
    NYBBLE_ASSIGN_OR_RETURN(const auto views, SpanOf(op.views, op.view_count, "views"));
    HostFunction call;
    for (const NybbleTensor& view : views) call.views.push_back(View(view));
    // The list is made now, because the function may not throw.
    call.function = [function = op.function, context = op.context,
                     tensors = std::vector(views.begin(), views.end())](
                        std::span<const TensorView> on_host) mutable {
      for (std::size_t i = 0; i < tensors.size(); ++i) {
        tensors[i].data = on_host[i].data;
        tensors[i].row_stride = on_host[i].row_stride;
        tensors[i].column_stride = on_host[i].column_stride;
      }
      function(context, tensors.data());
    };
    return call;
  }

 private:
  TensorView View(const NybbleTensor& tensor) {
    TensorView view = {tensor.data, To<DType>(tensor.dtype, "dtype"), tensor.rows, tensor.columns};
    if (tensor.row_stride != 0 || tensor.column_stride != 0) {
      view.row_stride = tensor.row_stride;
      view.column_stride = tensor.column_stride;
    }
    return view;
  }

  std::optional<TensorView> Optional(const NybbleTensor& tensor) {
    const NybbleTensor absent = {};
    if (std::memcmp(&tensor, &absent, sizeof(tensor)) == 0) return std::nullopt;
    return View(tensor);
  }

  template <typename Struct>
  std::optional<Normalization> Norm(const Struct& op) {
    const std::optional<TensorView> weight = Optional(op.norm_weight);
    if (!weight) return std::nullopt;
    return Normalization{*weight, Or(op.norm_epsilon, Normalization().epsilon)};
  }

  template <typename Result, typename Struct>
  Result Product(const Struct& op) {
    return {.weights = WeightsOf(op.weights),
            .x = View(op.x),
            .y = View(op.y),
            .norm = Norm(op),
            .input_scale = Optional(op.input_scale),
            .bias = Optional(op.bias),
            .gating = To<Gating>(op.gating, "gating"),
            .gate = WeightsOf(op.gate),
            .activation = To<Activation>(op.activation, "activation"),
            .accumulate = op.accumulate != 0,
            .precision = To<Precision>(op.precision, "precision"),
            .batch_invariant = op.batch_invariant != 0};
  }
};

// The bytes that C's fields take for a member, or for all those in a table.
template <typename T>
constexpr std::size_t BytesInC() {
  if constexpr (HasTable<T>) {
    return std::apply(
        []<typename... Each>(Each...) { return (BytesInC<typename Each::Type>() + ...); },
        kTable<T>.members);
  } else if constexpr (requires(T member) { member.has_value(); }) {
    return BytesInC<typename T::value_type>();
  } else if constexpr (std::is_same_v<T, TensorView>) {
    return sizeof(NybbleTensor);
  } else {
    // A list has a count, and a function a context.
    return std::is_scalar_v<T> || std::is_same_v<T, Weights> ? 8 : 16;
  }
}

// Holds C's structs to the tables.
template <typename Struct, typename Op>
absl::Status UseIfComplete(const Op& op, absl::FunctionRef<absl::Status(const Operation&)> use) {
  static_assert(sizeof(Struct) == sizeof(Header) + BytesInC<Op>(), "C lacks one of its members");
  return use(op);
}
static_assert(sizeof(NybbleFeedForward) == sizeof(std::size_t) + BytesInC<MixtureOfExperts>());

using Use = absl::FunctionRef<absl::Status(const Operation&)>;

template <typename Struct>
absl::Status UseAs(const void* operation, Use use) {
  NYBBLE_ASSIGN_OR_RETURN(const Struct given, Read(static_cast<const Struct*>(operation)));
  Converter converter;
  const auto converted = converter.Convert(given);
  NYBBLE_RETURN_IF_ERROR(converter.status());
  if constexpr (requires { converted.ok(); }) {
    return converted.ok() ? UseIfComplete<Struct>(*converted, use) : converted.status();
  } else {
    return UseIfComplete<Struct>(converted, use);
  }
}

absl::Status UseAsTransfer(const void* operation, Use use) {
  NYBBLE_ASSIGN_OR_RETURN(const auto op, Read(static_cast<const NybbleTransfer*>(operation)));
  NYBBLE_ASSIGN_OR_RETURN(const auto from,
                          SpanOf(static_cast<const std::byte*>(op.from), op.size, "from"));
  NYBBLE_ASSIGN_OR_RETURN(const auto to, SpanOf(static_cast<std::byte*>(op.to), op.size, "to"));
  if (op.kind == NYBBLE_OP_UPLOAD) return use(Upload{.from = from, .to = to.data()});
  return use(Download{.from = from.data(), .to = to});
}

}  // namespace

absl::StatusOr<Layer> ReadLayer(const NybbleFeedForward* layer) {
  NYBBLE_ASSIGN_OR_RETURN(const NybbleFeedForward given, Read(layer));
  Converter converter;
  absl::StatusOr<Layer> converted = converter.Convert(given);
  NYBBLE_RETURN_IF_ERROR(converter.status());
  return converted;
}

absl::Status WithOperation(const void* operation, Use use) {
  Header header = {};
  std::memcpy(&header, operation, sizeof(header));
  switch (header.kind) {
    case NYBBLE_OP_LINEAR:
      return UseAs<NybbleLinear>(operation, use);
    case NYBBLE_OP_GROUPED_LINEAR:
      return UseAs<NybbleGroupedLinear>(operation, use);
    case NYBBLE_OP_MULTI_LINEAR:
      return UseAs<NybbleMultiLinear>(operation, use);
    case NYBBLE_OP_GEMM:
      return UseAs<NybbleGemm>(operation, use);
    case NYBBLE_OP_DEQUANTIZE:
      return UseAs<NybbleDequantize>(operation, use);
    case NYBBLE_OP_ROUTE:
      return UseAs<NybbleRoute>(operation, use);
    case NYBBLE_OP_SORT_BY_EXPERT:
      return UseAs<NybbleSortByExpert>(operation, use);
    case NYBBLE_OP_COMBINE:
      return UseAs<NybbleCombine>(operation, use);
    case NYBBLE_OP_RMS_NORM:
      return UseAs<NybbleRmsNorm>(operation, use);
    case NYBBLE_OP_GATED_ACTIVATION:
      return UseAs<NybbleGatedActivation>(operation, use);
    case NYBBLE_OP_ADD:
      return UseAs<NybbleAdd>(operation, use);
    case NYBBLE_OP_ROPE:
      return UseAs<NybbleRope>(operation, use);
    case NYBBLE_OP_ATTENTION:
      return UseAs<NybbleAttention>(operation, use);
    case NYBBLE_OP_PAGED_ATTENTION:
      return UseAs<NybblePagedAttention>(operation, use);
    case NYBBLE_OP_CAUSAL_CONVOLUTION:
      return UseAs<NybbleCausalConvolution>(operation, use);
    case NYBBLE_OP_GATED_DELTA_RULE:
      return UseAs<NybbleGatedDeltaRule>(operation, use);
    case NYBBLE_OP_SIGMOID_GATE:
      return UseAs<NybbleSigmoidGate>(operation, use);
    case NYBBLE_OP_CLAMPED_GATE:
      return UseAs<NybbleClampedGate>(operation, use);
    case NYBBLE_OP_SAMPLE:
      return UseAs<NybbleSample>(operation, use);
    case NYBBLE_OP_ARG_MAX:
      return UseAs<NybbleArgMax>(operation, use);
    case NYBBLE_OP_COPY:
      return UseAs<NybbleCopy>(operation, use);
    case NYBBLE_OP_FILL:
      return UseAs<NybbleFill>(operation, use);
    case NYBBLE_OP_HOST_FUNCTION:
      return UseAs<NybbleHostFunction>(operation, use);
    case NYBBLE_OP_UPLOAD:
    case NYBBLE_OP_DOWNLOAD:
      return UseAsTransfer(operation, use);
    default:
      if (header.kind <= 0) return InvalidArgument("kind is %d: set it", header.kind);
      return Unimplemented("Nybble %s has no operation of kind %d", NYBBLE_VERSION, header.kind);
  }
}

}  // namespace nybble::c_api
