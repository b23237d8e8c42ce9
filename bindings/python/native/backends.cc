// Backends, their memory, weights and streams.

#include <nanobind/stl/unique_ptr.h>

#include <optional>
#include <vector>

#include "bindings/python/native/support.h"
#include "nybble/registry.h"

namespace nybble::python {
namespace {

// Address, type, rows, columns and the two strides.
using ViewTuple =
    std::tuple<Address, std::uint8_t, std::int64_t, std::int64_t, std::int64_t, std::int64_t>;

TensorView View(const ViewTuple& view) {
  const auto [address, dtype, rows, columns, row_stride, column_stride] = view;
  return {reinterpret_cast<void*>(address),
          static_cast<DType>(dtype),
          rows,
          columns,
          row_stride,
          column_stride};
}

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

// A stream, and the backend that knows how much scratch its operations need.
class Runner {
 public:
  Runner(ComputeBackend& backend, std::optional<Address> adopt) : backend_(backend) {
    StreamOptions options;
    if (adopt) options.adopt = reinterpret_cast<void*>(*adopt);
    stream_ = Check(backend.CreateStream(options));
  }

  Stream& stream() { return stream_; }

  // `allocate` is a function of the size of the scratch, which returns its owner and its address.
  void LendScratch(nb::callable allocate) { allocate_ = std::move(allocate); }

  // Called with the GIL.
  void Run(const Operation& operation) {
    if (!allocate_.is_valid()) {
      const nb::gil_scoped_release released;
      return Check(stream_.Run(operation));
    }
    // Asking costs a second validation, and a model's layers mostly need scratch or do not.
    if (!needed_scratch_) {
      const absl::Status status = RunWith(operation, {});
      if (status.ok() || Check(backend_.ScratchBytes(operation)) == 0) return Check(status);
    }
    const std::int64_t bytes = Check(backend_.ScratchBytes(operation));
    needed_scratch_ = bytes != 0;
    if (bytes == 0) return Check(RunWith(operation, {}));
    const nb::object lent = allocate_(bytes);
    Check(RunWith(operation, SpanAt(nb::cast<Address>(lent[1]), bytes)));
  }

 private:
  absl::Status RunWith(const Operation& operation, std::span<std::byte> scratch) {
    const nb::gil_scoped_release released;
    return stream_.Run(operation, scratch);
  }

  ComputeBackend& backend_;
  Stream stream_;
  nb::callable allocate_;
  bool needed_scratch_ = false;  // By the last operation.
};

void RunLinear(Runner& runner, const Weights& weights, const ViewTuple& x, const ViewTuple& y,
               const std::optional<ViewTuple>& bias, std::uint8_t activation, bool accumulate,
               bool high_precision, bool batch_invariant) {
  runner.Run(Linear{.weights = weights,
                    .x = View(x),
                    .y = View(y),
                    .bias = bias ? std::optional(View(*bias)) : std::nullopt,
                    .activation = static_cast<Activation>(activation),
                    .accumulate = accumulate,
                    .precision = high_precision ? Precision::kHigh : Precision::kDefault,
                    .batch_invariant = batch_invariant});
}

void DefineStreams(nb::module_& module) {
  nb::class_<Runner>(module, "Stream")
      .def(nb::init<ComputeBackend&, std::optional<Address>>(), nb::arg("backend"),
           nb::arg("adopt").none(), nb::keep_alive<1, 2>())
      .def("lend_scratch", &Runner::LendScratch)
      .def("never_destroy", [](nb::handle self) { self.inc_ref(); })
      .def(
          "native_handle",
          [](Runner& runner) { return reinterpret_cast<Address>(runner.stream().native_handle()); })
      .def(
          "synchronize", [](Runner& runner) { Check(runner.stream().Synchronize()); }, WithoutGil())
      .def("linear", RunLinear, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg())
      .def("gemm",
           [](Runner& runner, const ViewTuple& a, const ViewTuple& b, const ViewTuple& c) {
             runner.Run(Gemm{.a = View(a), .b = View(b), .c = View(c)});
           })
      .def("dequantize",
           [](Runner& runner, const Weights& weights, const ViewTuple& y) {
             runner.Run(Dequantize{.weights = weights, .y = View(y)});
           })
      .def("copy",
           [](Runner& runner, const ViewTuple& from, const ViewTuple& to) {
             runner.Run(Copy{.from = View(from), .to = View(to)});
           })
      .def("upload",
           [](Runner& runner, Address from, Address to, std::size_t bytes) {
             runner.Run(Upload{.from = SpanAt(from, bytes), .to = reinterpret_cast<void*>(to)});
           })
      .def("download", [](Runner& runner, Address from, Address to, std::size_t bytes) {
        runner.Run(Download{.from = reinterpret_cast<void*>(from), .to = SpanAt(to, bytes)});
      });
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
          [](ComputeBackend& backend, std::int64_t bytes) {
            return Check(backend.Allocate(bytes));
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
  DefineStreams(module);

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
