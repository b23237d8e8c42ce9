// ggml as llama.cpp drives it: one graph of products, f32 activations, and on the CPU the repacked
// weights that it offers as extra buffer types.

#include <dlfcn.h>
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpp.h>
#include <ggml.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <filesystem>
#include <system_error>
#include <utility>

#include "base/status.h"
#include "tools/bench/peer.h"

namespace nybble::bench {
namespace {

// Null if the device's backend does not offer it.
template <typename Function>
Function FindFunction(ggml_backend_dev_t device, const char* name) {
  return reinterpret_cast<Function>(
      ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device), name));
}

// ggml also loads backends from the working directory, so that is its own for the moment.
void LoadBackends() {
  Dl_info library = {};
  if (dladdr(reinterpret_cast<void*>(&ggml_backend_load_all), &library) == 0) return;
  std::error_code error;
  const std::filesystem::path previous = std::filesystem::current_path(error);
  if (!error) {
    std::filesystem::current_path(std::filesystem::path(library.dli_fname).parent_path(), error);
  }
  if (error) return;
  ggml_backend_load_all();
  std::filesystem::current_path(previous, error);
}

ggml_context_ptr MakeContext(int tensors) {
  return ggml_context_ptr(
      ggml_init({.mem_size = tensors * ggml_tensor_overhead() + ggml_graph_overhead(),
                 .mem_buffer = nullptr,
                 .no_alloc = true}));
}

class GgmlPeer final : public Peer {
 public:
  explicit GgmlPeer(ggml_backend_ptr backend) : backend_(std::move(backend)) {}

  std::string Describe() const override {
    std::string text = absl::StrFormat("%s on %s", ggml_version(), ggml_backend_dev_name(device()));
    if (auto features =
            FindFunction<ggml_backend_get_features_t>(device(), "ggml_backend_get_features")) {
      text += ", built with";
      for (auto* feature = features(ggml_backend_dev_backend_reg(device()));
           feature->name != nullptr; ++feature) {
        absl::StrAppendFormat(&text, " %s", feature->name);
      }
    }
    const auto lacks = [&](const char* name) { return text.find(name) == std::string::npos; };
    if (IsCpu() && lacks(" AVX2") && lacks(" NEON")) text += "; without AVX2 or NEON, no fair peer";
    return text;
  }

  absl::Status Load(const WeightsInfo& info, std::span<const std::byte> rows, int copies) override {
    weights_.clear();
    memory_.reset();
    if (static_cast<int>(info.format) >= GGML_TYPE_COUNT || info.reordered_columns != 0) {
      return Unimplemented("ggml has no such format");
    }
    context_ = MakeContext(copies);
    for (int i = 0; i < copies; ++i) weights_.push_back(NewWeights(context_.get(), info));
    ggml_backend_buffer_type_t type = BestBufferType(info);
    if (type == nullptr) return Unimplemented("ggml cannot multiply by these weights");
    memory_.reset(ggml_backend_alloc_ctx_tensors_from_buft(context_.get(), type));
    if (memory_ == nullptr) return ResourceExhausted("ggml is out of memory for weights");
    ggml_backend_buffer_set_usage(memory_.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);

    ggml_tensor* first = weights_[0];
    ggml_backend_tensor_set(first, rows.data(), 0, rows.size());
    for (ggml_tensor* copy : std::span(weights_).subspan(1)) {
      if (IsCpu()) {
        // ggml cannot copy repacked tensors, and repacking each one is slow.
        std::memcpy(copy->data, first->data, ggml_backend_buft_get_alloc_size(type, first));
      } else {
        ggml_backend_tensor_copy(first, copy);
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<double>> Time(const Products& products, std::span<const float> values,
                                           int length, int replays) override {
    const ggml_context_ptr context = MakeContext(2 * length + 1);
    const std::int64_t inputs = weights_[0]->ne[0];
    const bool routed = products.top != 0;
    ggml_tensor* x = routed
                         ? ggml_new_tensor_3d(context.get(), GGML_TYPE_F32, inputs, 1, products.m)
                         : ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, inputs, products.m);
    std::vector<ggml_tensor*> ids(routed ? length : 0);
    for (ggml_tensor*& each : ids) {
      each = ggml_new_tensor_2d(context.get(), GGML_TYPE_I32, products.top, products.m);
    }
    const auto multiply = [&](int link) {
      ggml_tensor* weights = weights_[link % weights_.size()];
      return routed ? ggml_mul_mat_id(context.get(), weights, x, ids[link])
                    : ggml_mul_mat(context.get(), weights, x);
    };
    ggml_tensor* y = multiply(0);
    const ggml_backend_buffer_ptr memory(
        ggml_backend_alloc_ctx_tensors(context.get(), backend_.get()));
    if (memory == nullptr) return ResourceExhausted("ggml is out of memory for activations");
    for (std::size_t at = 0; at < ggml_nbytes(x); at += values.size_bytes()) {
      ggml_backend_tensor_set(x, values.data(), at,
                              std::min(values.size_bytes(), ggml_nbytes(x) - at));
    }
    for (std::size_t link = 0; link < ids.size(); ++link) {
      ggml_backend_tensor_set(ids[link], &products.choices[link * products.m * products.top], 0,
                              ggml_nbytes(ids[link]));
    }
    ggml_cgraph* graph = ggml_new_graph(context.get());
    ggml_build_forward_expand(graph, y);
    for (int i = 1; i < length; ++i) {
      // Every product writes the same output, as Nybble's do.
      ggml_tensor* product = multiply(i);
      ggml_backend_tensor_alloc(y->buffer, product, y->data);
      ggml_build_forward_expand(graph, product);
    }

    // On a GPU, ggml captures a graph once it has seen it twice.
    const int warm_ups = IsCpu() ? 1 : 3;
    std::vector<double> seconds;
    for (int replay = -warm_ups; replay < replays; ++replay) {
      const auto start = std::chrono::steady_clock::now();
      if (ggml_backend_graph_compute(backend_.get(), graph) != GGML_STATUS_SUCCESS) {
        return Internal("ggml failed to compute a product");
      }
      const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
      if (replay >= 0) seconds.push_back(elapsed.count());
    }
    return seconds;
  }

 private:
  ggml_backend_dev_t device() const { return ggml_backend_get_device(backend_.get()); }
  bool IsCpu() const { return ggml_backend_dev_type(device()) == GGML_BACKEND_DEVICE_TYPE_CPU; }

  static ggml_tensor* NewWeights(ggml_context* context, const WeightsInfo& info) {
    return ggml_new_tensor_3d(context, static_cast<ggml_type>(info.format), info.inputs,
                              info.outputs, info.experts);
  }

  // The first type of buffer in which the device can multiply by such weights, or null.
  ggml_backend_buffer_type_t BestBufferType(WeightsInfo info) const {
    info.experts = 1;
    std::vector<ggml_backend_buffer_type_t> types;
    if (auto extras = FindFunction<ggml_backend_dev_get_extra_bufts_t>(
            device(), "ggml_backend_dev_get_extra_bufts")) {
      for (auto* type = extras(device()); type != nullptr && *type != nullptr; ++type) {
        types.push_back(*type);
      }
    }
    types.push_back(ggml_backend_dev_buffer_type(device()));

    const ggml_context_ptr context = MakeContext(3);
    ggml_tensor* weights = NewWeights(context.get(), info);
    const ggml_tensor* product = ggml_mul_mat(
        context.get(), weights, ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, info.inputs, 512));
    for (ggml_backend_buffer_type_t type : types) {
      const ggml_backend_buffer_ptr empty(ggml_backend_buft_alloc_buffer(type, 0));
      weights->buffer = empty.get();
      if (ggml_backend_dev_supports_op(device(), product)) return type;
    }
    return nullptr;
  }

  ggml_backend_ptr backend_;
  ggml_context_ptr context_;
  ggml_backend_buffer_ptr memory_;
  std::vector<ggml_tensor*> weights_;
};

absl::StatusOr<std::unique_ptr<Peer>> CreatePeer(const DeviceDescription& device) {
  std::string name;
  if (device.backend == "cpu") name = "CPU";
  if (device.backend == "cuda") name = absl::StrFormat("CUDA%d", device.index);
  if (device.backend == "hip") name = absl::StrFormat("ROCm%d", device.index);
  if (name.empty()) return Unavailable("it has no device like %s", device.backend);

  ggml_log_set([](ggml_log_level /*level*/, const char* /*text*/, void* /*user*/) {}, nullptr);
  if (ggml_backend_dev_by_name(name.c_str()) == nullptr) LoadBackends();
  ggml_backend_ptr backend(ggml_backend_init_by_name(name.c_str(), nullptr));
  if (backend == nullptr) return Unavailable("version %s has no device %s", ggml_version(), name);
  if (auto set_threads = FindFunction<ggml_backend_set_n_threads_t>(
          ggml_backend_get_device(backend.get()), "ggml_backend_set_n_threads")) {
    set_threads(backend.get(), std::clamp(device.host_threads, 1, GGML_MAX_N_THREADS));
  }
  return std::make_unique<GgmlPeer>(std::move(backend));
}

}  // namespace

void NybbleCreatePeer(const DeviceDescription& device,
                      absl::StatusOr<std::unique_ptr<Peer>>& peer) {
  peer = CreatePeer(device);
}

}  // namespace nybble::bench
