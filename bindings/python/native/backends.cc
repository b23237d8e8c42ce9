// Backends, their memory and weights.

#include <nanobind/stl/unique_ptr.h>

#include <optional>
#include <vector>

#include "bindings/python/native/support.h"
#include "nybble/registry.h"

namespace nybble::python {
namespace {

nb::tuple Describe(const DeviceDescription& device) {
  return nb::make_tuple(device.backend, device.index, ToPython(device.name), device.memory_bytes);
}

nb::list Backends() {
  std::vector<BackendInfo> backends;
  {
    const nb::gil_scoped_release released;
    backends = ListBackends();
  }
  nb::list list;
  for (const BackendInfo& backend : backends) {
    nb::list devices;
    for (const DeviceDescription& device : backend.devices) devices.append(Describe(device));
    list.append(
        nb::make_tuple(backend.name, ToPython(std::string(backend.status.message())), devices));
  }
  return list;
}

void DefineMemory(nb::module_& module) {
  nb::class_<Buffer>(module, "Buffer").def("address", [](const Buffer& buffer) {
    return reinterpret_cast<Address>(buffer.data());
  });
  nb::class_<Weights>(module, "Weights")
      .def("info", [](const Weights& weights) { return ToPython(weights.info()); })
      .def("name", [](const Weights& weights) { return ToPython(weights.name()); })
      .def("as_constant", &Weights::AsConstant)
      .def("expert",
           [](const Weights& weights, std::int64_t index) { return Check(weights.Expert(index)); });
}

}  // namespace

void DefineBackends(nb::module_& module) {
  DefineMemory(module);
  nb::class_<ComputeBackend>(module, "Backend")
      .def("describe", [](const ComputeBackend& backend) { return Describe(backend.Describe()); })
      .def(
          "synchronize", [](ComputeBackend& backend) { Check(backend.Synchronize()); },
          WithoutGil())
      .def(
          "allocate",
          [](ComputeBackend& backend, std::int64_t bytes, bool pinned) {
            return Check(
                backend.Allocate(bytes, pinned ? MemoryKind::kPinned : MemoryKind::kDevice));
          },
          WithoutGil())
      .def(
          "pack",
          [](ComputeBackend& backend, const WeightsSource& source) {
            return Check(backend.Pack(source));
          },
          WithoutGil())
      .def(
          "unpack",
          [](ComputeBackend& backend, const Weights& weights) {
            return Check(backend.Unpack(weights));
          },
          WithoutGil())
      .def("packed_bytes",
           [](const ComputeBackend& backend, const InfoTuple& info) {
             return Check(backend.PackedLayoutOf(FromPython(info))).total_bytes;
           })
      .def(
          "pack_into",
          [](ComputeBackend& backend, const WeightsSource& source, Address to, std::size_t bytes) {
            Check(backend.PackInto(source, SpanAt(to, bytes)));
          },
          WithoutGil())
      .def(
          "borrow_packed",
          [](ComputeBackend& backend, const InfoTuple& info, Address packed, std::size_t bytes) {
            return Check(backend.BorrowPacked(FromPython(info), SpanAt(packed, bytes)));
          },
          WithoutGil());

  module.attr("alignment") = Buffer::kAlignment;
  module.def("list_backends", Backends);
  module.def(
      "create_backend",
      [](const std::string& name, int threads) {
        return Check(CreateBackend(name, {.threads = threads}));
      },
      WithoutGil());
}

}  // namespace nybble::python
