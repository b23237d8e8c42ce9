#include "integrations/ggml/plugin/graph_runner.h"

#include <omp.h>

#include <functional>

#include "base/status.h"
#include "integrations/ggml/plugin/buffers.h"
#include "integrations/ggml/plugin/support.h"
#include "nybble/borrowed_threads.h"

namespace nybble::ggml {
namespace {

bool HasWork(const ggml_tensor& node) {
  return !ggml_op_is_empty(node.op) && !ggml_is_empty(&node) &&
         (node.flags & GGML_TENSOR_FLAG_COMPUTE) != 0;
}

// The GLU that follows the two products at `index`, if nothing else needs their results.
ggml_tensor* GateAfter(const ggml_cgraph& graph, int index) {
  if (index + 2 >= graph.n_nodes) return nullptr;
  ggml_tensor* glu = graph.nodes[index + 2];
  const bool is_gate = GateBetweenProducts(*glu) && HasWork(*glu) &&
                       std::is_permutation(glu->src, glu->src + 2, graph.nodes + index) &&
                       ggml_node_has_n_uses(&graph, index, 1) &&
                       ggml_node_has_n_uses(&graph, index + 1, 1);
  return is_gate ? glu : nullptr;
}

bool Overlap(const Tensor& a, const Tensor& b) {
  return std::less()(a.data, b.data + b.Extent()) && std::less()(b.data, a.data + a.Extent());
}

// A graph may forbid rounding x to 8 bits.
Precision PrecisionOf(const ggml_tensor& node) {
  const ggml_prec least = ggml_prec_get_src(&node, 1);
  return least != GGML_PREC_UNDEFINED && least < GGML_PREC_Q8 ? Precision::kHigh
                                                              : Precision::kDefault;
}

}  // namespace

void GraphRunner::Plan(const ggml_cgraph& graph,
                       const ggml_backend_graph_optimize_params& allocator) {
  for (int index = 0; index < graph.n_nodes; ++index) {
    // Otherwise the GLU's result may be given the memory of x.
    if (ggml_tensor* glu = GateAfter(graph, index)) {
      allocator.add_alloc_dep(allocator.user_data, glu->src[0]->src[1], glu);
    }
  }
}

absl::Status GraphRunner::Run(const ggml_cgraph& graph) {
  // These are the threads that ggml's CPU backend computes on, before and after.
  const auto team = [&](absl::FunctionRef<void(int)> member) {
#pragma omp parallel num_threads(threads_)
    member(omp_get_thread_num());
  };
  return backend_.FindExtension<BorrowedThreads>()->Run(threads_, team, [&] {
    for (int index = 0; index < graph.n_nodes;) {
      NYBBLE_ASSIGN_OR_RETURN(const int count,
                              WithContext(graph.nodes[index]->name, RunNodes(graph, index)));
      index += count;
    }
    return stream_.Synchronize();
  });
}

absl::StatusOr<int> GraphRunner::RunNodes(const ggml_cgraph& graph, int index) {
  const ggml_tensor& node = *graph.nodes[index];
  if (!HasWork(node)) return 1;
  if (const std::optional<Activation> activation = GateBetweenProducts(node)) {
    NYBBLE_RETURN_IF_ERROR(stream_.Run(GatedActivation{.gate = *AsMatrix(*Describe(*node.src[0])),
                                                       .up = AsMatrix(*Describe(*node.src[1])),
                                                       .y = *AsMatrix(*Describe(node)),
                                                       .activation = *activation}));
    return 1;
  }
  if (!IsProduct(node)) return Unimplemented("the device does not take %s", ggml_op_desc(&node));

  const ggml_tensor* glu = GateAfter(graph, index);
  if (glu == nullptr || Overlap(*Describe(*glu), *Describe(*node.src[1])) ||
      PrecisionOf(*glu->src[0]) != PrecisionOf(*glu->src[1])) {
    NYBBLE_ASSIGN_OR_RETURN(const Product product, ProductOf(node));
    NYBBLE_RETURN_IF_ERROR(multiplier_.Run(product));
    return 1;
  }
  NYBBLE_ASSIGN_OR_RETURN(const Weights gate, WeightsOf(*glu->src[0]->src[0]));
  NYBBLE_ASSIGN_OR_RETURN(Product product, ProductOf(*glu->src[1]));
  product.gate = gate;
  product.activation = *GateBetweenProducts(*glu);
  product.y = *Describe(*glu);
  NYBBLE_RETURN_IF_ERROR(multiplier_.Run(product));
  return 3;
}

absl::StatusOr<Weights> GraphRunner::WeightsOf(const ggml_tensor& tensor) {
  const std::optional<Tensor> weights = Describe(tensor);
  if (!weights) return Unimplemented("the device does not read %s", ggml_type_name(tensor.type));
  StoredTensor* stored = StorageOf(tensor);
  // Other memory may change unseen, so nothing is kept of it.
  return stored != nullptr ? stored->WeightsOf(*weights) : PackCopy(backend_, *weights);
}

absl::StatusOr<Product> GraphRunner::ProductOf(const ggml_tensor& node) {
  const std::optional<Tensor> x = Describe(*node.src[1]);
  if (!x || !CanBeInput(*x)) return Unimplemented("the device does not take such an input");
  NYBBLE_ASSIGN_OR_RETURN(const Weights weights, WeightsOf(*node.src[0]));
  Product product = {.weights = weights,
                     .x = *x,
                     .y = *Describe(node),
                     .stack_width = node.src[0]->ne[2],
                     .precision = PrecisionOf(node)};
  if (StoredTensor* stored = StorageOf(*node.src[1]); stored != nullptr && stored->IsPacked()) {
    unpacked_x_.resize(x->Extent());
    NYBBLE_RETURN_IF_ERROR(stored->Read(x->data, unpacked_x_));
    product.x.data = unpacked_x_.data();
  }
  if (node.op == GGML_OP_MUL_MAT_ID) {
    const ggml_tensor& ids = *node.src[2];
    product.ids = {.data = ids.data,
                   .dtype = DType::kI32,
                   .rows = ids.ne[1],
                   .columns = ids.ne[0],
                   .row_stride = static_cast<std::int64_t>(ids.nb[1] / sizeof(std::int32_t)),
                   .column_stride = static_cast<std::int64_t>(ids.nb[0] / sizeof(std::int32_t))};
  }
  return product;
}

}  // namespace nybble::ggml
