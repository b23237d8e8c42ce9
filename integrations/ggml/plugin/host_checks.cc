#include "integrations/ggml/plugin/host_checks.h"

#include <ggml-cpp.h>
#include <omp.h>

#include <string_view>

#include "base/status.h"
#include "integrations/ggml/plugin/ggml_api.h"
#include "integrations/ggml/versions.h"

namespace nybble::ggml {

extern const char kGgmlCommit[];  // The build writes it.

namespace {

// Two trees without git can have one version. This catches the usual ways in which they differ.
bool HasSameDefinitions() {
  if (std::string_view(ggml_op_name(GGML_OP_MUL_MAT)) != "MUL_MAT" ||
      std::string_view(ggml_op_name(GGML_OP_MUL_MAT_ID)) != "MUL_MAT_ID") {
    return false;
  }
  // ggml reads structs of our making, with room after them in case its own are longer.
  constexpr std::size_t kMark = 12345;
  ggml_tensor tensors[2] = {};
  ggml_backend_buffer buffers[2] = {{.size = kMark}};
  ggml_backend_buffer_type types[2] = {{.device = reinterpret_cast<ggml_backend_dev_t>(kMark)}};
  ggml_backend_device devices[2] = {{.reg = reinterpret_cast<ggml_backend_reg_t>(kMark)}};
  ggml_backend backends[2] = {{.device = devices}};
  return ggml_get_name(tensors) == tensors[0].name &&
         ggml_backend_buffer_get_size(buffers) == kMark &&
         ggml_backend_buft_get_device(types) == types[0].device &&
         ggml_backend_dev_backend_reg(devices) == devices[0].reg &&
         ggml_backend_get_device(backends) == devices &&
         std::string_view(ggml_op_name(GGML_OP_GLU)) == "GLU";
}

// Runs an operation on ggml's CPU backend, and sees whether our OpenMP runtime started its threads.
bool SharesThreads() {
  const ggml_backend_ptr cpu(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr));
  if (cpu == nullptr) return false;
  constexpr int kNodes = 4;
  const ggml_context_ptr context(ggml_init(
      {.mem_size = kNodes * ggml_tensor_overhead() + ggml_graph_overhead_custom(kNodes, false)}));
  bool is_shared = false;
  const auto look = [](ggml_tensor*, int thread, int, void* result) {
    if (thread == 0) *static_cast<bool*>(result) = omp_get_level() > 0;
  };
  ggml_cgraph* graph = ggml_new_graph_custom(context.get(), kNodes, false);
  ggml_build_forward_expand(graph, ggml_custom_4d(context.get(), GGML_TYPE_F32, 1, 1, 1, 1, nullptr,
                                                  0, look, GGML_N_TASKS_MAX, &is_shared));
  return ggml_backend_graph_compute(cpu.get(), graph) == GGML_STATUS_SUCCESS && is_shared;
}

}  // namespace

absl::Status CheckHost() {
  NYBBLE_RETURN_IF_ERROR(
      CheckSameVersion({NYBBLE_GGML_VERSION, kGgmlCommit}, {ggml_version(), ggml_commit()}));
  if (!HasSameDefinitions()) {
    return FailedPrecondition(
        "this program's ggml has other definitions than the plug-in was built with: build both "
        "from one llama.cpp tree");
  }
  if (!SharesThreads()) {
    return FailedPrecondition(
        "ggml's CPU backend is not loaded yet, or its threads are not those of the plug-in's "
        "OpenMP: build llama.cpp with GGML_OPENMP=ON, and both with one compiler");
  }
  return absl::OkStatus();
}

}  // namespace nybble::ggml
