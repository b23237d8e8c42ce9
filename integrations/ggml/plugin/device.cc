// What ggml loads: a registry entry with one accelerator device.

#include <memory>
#include <string_view>
#include <utility>

#include "base/status.h"
#include "integrations/ggml/plugin/buffers.h"
#include "integrations/ggml/plugin/ggml_api.h"
#include "integrations/ggml/plugin/graph_runner.h"
#include "integrations/ggml/plugin/host_checks.h"
#include "integrations/ggml/plugin/support.h"
#include "nybble/export.h"
#include "nybble/registry.h"

namespace nybble::ggml {
namespace {

constexpr char kDeviceName[] = "Nybble";

struct Plugin {
  explicit Plugin(std::unique_ptr<ComputeBackend> cpu);

  std::unique_ptr<ComputeBackend> backend;
  ggml_backend_reg entry;
  ggml_backend_device device;
  BufferTypes types{*backend, device};
  ggml_guid guid = {0x6e, 0x79, 0x62, 0x62, 0x6c, 0x65, 0x4c, 0x1d,
                    0x9a, 0x37, 0x52, 0xe0, 0xc4, 0x8b, 0x16, 0xf9};
};

Plugin& PluginOf(ggml_backend_dev_t device) { return *static_cast<Plugin*>(device->context); }
GraphRunner& RunnerOf(ggml_backend_t stream) { return *static_cast<GraphRunner*>(stream->context); }

constexpr ggml_backend_i kStreamInterface = {
    .get_name = [](ggml_backend_t) { return kDeviceName; },
    .free =
        [](ggml_backend_t stream) {
          delete &RunnerOf(stream);
          delete stream;
        },
    .graph_compute =
        [](ggml_backend_t stream, ggml_cgraph* graph) {
          return Report(RunnerOf(stream).Run(*graph)) ? GGML_STATUS_SUCCESS : GGML_STATUS_FAILED;
        },
    .graph_optimize =
        [](ggml_backend_t, ggml_cgraph* graph, ggml_backend_graph_optimize_params* allocator) {
          GraphRunner::Plan(*graph, *allocator);
        },
};

ggml_backend_t OpenStream(ggml_backend_dev_t device, const char* /*parameters*/) {
  Plugin& plugin = PluginOf(device);
  absl::StatusOr<Stream> stream = plugin.backend->CreateStream();
  if (!Report(stream.status())) return nullptr;
  return new ggml_backend{.guid = &plugin.guid,
                          .iface = kStreamInterface,
                          .device = device,
                          .context = new GraphRunner(*plugin.backend, *std::move(stream))};
}

const char* DescriptionOf(ggml_backend_dev_t device) {
  return PluginOf(device).backend->Describe().name.c_str();
}

constexpr ggml_backend_device_i kDeviceInterface = {
    .get_name = [](ggml_backend_dev_t) { return kDeviceName; },
    .get_description = DescriptionOf,
    // Its memory is the CPU's, which ggml counts already.
    .get_memory = [](ggml_backend_dev_t, size_t* free, size_t* total) { *free = *total = 0; },
    .get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_ACCEL; },
    .get_props =
        [](ggml_backend_dev_t device, ggml_backend_dev_props* properties) {
          *properties = {.name = kDeviceName,
                         .description = DescriptionOf(device),
                         .type = GGML_BACKEND_DEVICE_TYPE_ACCEL,
                         .caps = {.mmap_support = true}};
        },
    .init_backend = OpenStream,
    .get_buffer_type = [](ggml_backend_dev_t device) { return &PluginOf(device).types.plain; },
    .supports_op = [](ggml_backend_dev_t device,
                      const ggml_tensor* node) { return Supports(PluginOf(device).types, *node); },
    .supports_buft =
        [](ggml_backend_dev_t device, ggml_backend_buffer_type_t type) {
          return type == &PluginOf(device).types.packed || ggml_backend_buft_is_host(type);
        },
};

void SetThreads(ggml_backend_t stream, int threads) { RunnerOf(stream).set_threads(threads); }

constexpr ggml_backend_reg_i kEntryInterface = {
    .get_name = [](ggml_backend_reg_t) { return kDeviceName; },
    .get_device_count = [](ggml_backend_reg_t) -> size_t { return 1; },
    .get_device = [](ggml_backend_reg_t entry,
                     size_t) { return &static_cast<Plugin*>(entry->context)->device; },
    .get_proc_address = [](ggml_backend_reg_t, const char* name) -> void* {
      if (std::string_view(name) != "ggml_backend_set_n_threads") return nullptr;
      return reinterpret_cast<void*>(SetThreads);
    },
};

Plugin::Plugin(std::unique_ptr<ComputeBackend> cpu)
    : backend(std::move(cpu)),
      entry{.api_version = GGML_BACKEND_API_VERSION, .iface = kEntryInterface, .context = this},
      device{.iface = kDeviceInterface, .reg = &entry, .context = this} {}

// It is never destroyed, since a program may free its models while it exits.
Plugin* Load() {
  if (!Report(CheckHost())) return nullptr;
  absl::StatusOr<std::unique_ptr<ComputeBackend>> cpu = CreateBackend("cpu");
  return Report(cpu.status()) ? new Plugin(*std::move(cpu)) : nullptr;
}

}  // namespace
}  // namespace nybble::ggml

// NOLINTNEXTLINE(readability-identifier-naming): ggml looks for this name.
extern "C" NYBBLE_API ggml_backend_reg_t ggml_backend_init() {
  static nybble::ggml::Plugin* const plugin = nybble::ggml::Load();
  return plugin != nullptr ? &plugin->entry : nullptr;
}
