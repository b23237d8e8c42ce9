#ifndef NYBBLE_INTEGRATIONS_GGML_PLUGIN_GRAPH_RUNNER_H_
#define NYBBLE_INTEGRATIONS_GGML_PLUGIN_GRAPH_RUNNER_H_

#include <cstddef>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "integrations/ggml/plugin/ggml_api.h"
#include "integrations/ggml/products.h"
#include "nybble/compute_backend.h"
#include "nybble/stream.h"

namespace nybble::ggml {

// Computes graphs of the operations that the device takes. One thread uses it at a time.
class GraphRunner {
 public:
  GraphRunner(ComputeBackend& backend, Stream stream)
      : backend_(backend), stream_(std::move(stream)) {}

  // Asks ggml to lay out the graph's memory so that gated products can run as one.
  static void Plan(const ggml_cgraph& graph, const ggml_backend_graph_optimize_params& allocator);

  void set_threads(int threads) { threads_ = threads; }
  absl::Status Run(const ggml_cgraph& graph);

 private:
  // Runs the node at `index`, perhaps with some that follow, and returns how many.
  absl::StatusOr<int> RunNodes(const ggml_cgraph& graph, int index);
  absl::StatusOr<Weights> WeightsOf(const ggml_tensor& tensor);
  absl::StatusOr<Product> ProductOf(const ggml_tensor& node);

  ComputeBackend& backend_;
  Stream stream_;
  Multiplier multiplier_{stream_};
  int threads_ = GGML_DEFAULT_N_THREADS;
  std::vector<std::byte> unpacked_x_;
};

}  // namespace nybble::ggml

#endif  // NYBBLE_INTEGRATIONS_GGML_PLUGIN_GRAPH_RUNNER_H_
