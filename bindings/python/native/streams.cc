// Streams, events and graphs. An operation or a layer arrives as its name and a dict of its
// members, and its table says how to read them.

#include <algorithm>
#include <functional>
#include <optional>
#include <tuple>
#include <type_traits>
#include <vector>

#include "bindings/python/native/support.h"
#include "nybble/compute_backend.h"
#include "nybble/layers.h"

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

template <typename T>
void Assign(nb::handle value, T& target) {
  if constexpr (HasTable<T>) {
    if (nb::len(value) != std::tuple_size_v<decltype(kTable<T>.members)>) throw nb::cast_error();
    kTable<T>.ForEach(target, [&](const auto& member, auto& part) {
      const std::string name(member.name);
      try {
        Assign(value[name.c_str()], part);
      } catch (const nb::cast_error&) {
        throw nb::type_error((name + " has the wrong type, or is out of range").c_str());
      }
    });
  } else if constexpr (requires { target.has_value(); }) {
    if (!value.is_none()) Assign(value, target.emplace());
  } else if constexpr (requires { target.capacity(); }) {
    for (const nb::handle item : value) Assign(item, target.emplace_back());
  } else if constexpr (std::is_same_v<T, TensorView>) {
    target = View(nb::cast<ViewTuple>(value));
  } else if constexpr (std::is_same_v<T, Weights>) {
    if (!value.is_none()) target = nb::cast<const Weights&>(value);
  } else if constexpr (std::is_enum_v<T>) {
    target = static_cast<T>(nb::cast<std::uint8_t>(value));
  } else if constexpr (std::is_arithmetic_v<T>) {
    target = nb::cast<T>(value);
  } else if constexpr (std::is_pointer_v<T>) {
    target = reinterpret_cast<T>(nb::cast<Address>(value));
  } else if constexpr (requires { target.size_bytes(); }) {
    const auto [address, size] = nb::cast<std::tuple<Address, std::size_t>>(value);
    target = SpanAt(address, size);
  } else {
    // The caller keeps the function alive, and it raises nothing.
    target = [function = value](std::span<const TensorView> /*views*/) {
      const nb::gil_scoped_acquire acquired;
      Py_XDECREF(PyObject_CallNoArgs(function.ptr()));
    };
  }
}

// Calls `use` with the struct of that name, if the list has one.
template <typename Use, typename... Struct>
bool WithStruct(std::string_view name, const nb::dict& members, const Use& use,
                std::tuple<Struct...>* /*list*/) {
  const auto read = [&]<typename T>(T described) {
    Assign(members, described);
    use(described);
    return true;
  };
  return ((name == kTable<Struct>.name && read(Struct())) || ...);
}

// By each struct's name, the members that its work writes.
template <typename... Other, typename... Op>
nb::dict WrittenMembers(std::tuple<Op...>* /*list*/) {
  nb::dict all;
  const auto add = [&]<typename T>(const T& described) {
    nb::list written;
    kTable<T>.ForEach(described, [&](const auto& member, const auto& /*value*/) {
      if (IsWritten(member.role)) written.append(ToPython(member.name));
    });
    all[ToPython(kTable<T>.name)] = written;
  };
  (add(Other()), ...);
  (add(Op()), ...);
  return all;
}

// A stream, and the backend that knows how much memory its work needs. It is called with the GIL.
class Runner {
 public:
  Runner(ComputeBackend& backend, std::optional<Address> adopt) : backend_(backend) {
    StreamOptions options;
    if (adopt) options.adopt = reinterpret_cast<void*>(*adopt);
    stream_ = Check(backend.CreateStream(options));
  }

  Stream& stream() { return stream_; }

  // `allocate` takes the size of some scratch and gives its address, which `release` takes once the
  // work is queued.
  void LendScratch(nb::callable allocate, nb::callable release) {
    allocate_ = std::move(allocate);
    release_ = std::move(release);
  }

  void Submit(const std::string& name, const nb::dict& members, bool only_reserves) {
    const auto submit_operation = [&](const Operation& operation) {
      if (!only_reserves) return Run(operation);
      const nb::gil_scoped_release released;
      Check(stream_.Reserve(operation));
    };
    const auto submit_layer = [&](const auto& layer) {
      const nb::gil_scoped_release released;
      const std::span<std::byte> workspace = Workspace(Check(WorkspaceBytes(layer)));
      Check(only_reserves ? ReserveLayer(stream_, layer, workspace)
                          : RunLayer(stream_, layer, workspace));
    };
    using Layers = std::tuple<GatedMlp, MixtureOfExperts>;
    if (!WithStruct(name, members, submit_operation, static_cast<AllOperations*>(nullptr)) &&
        !WithStruct(name, members, submit_layer, static_cast<Layers*>(nullptr))) {
      throw nb::type_error((name + " is no operation or layer").c_str());
    }
  }

  void Run(const Operation& operation) {
    if (!allocate_.is_valid()) {
      const nb::gil_scoped_release released;
      return Check(stream_.Run(operation));
    }
    Check(RunWithLentScratch(operation, Check(backend_.ScratchBytes(operation))));
  }

  // Asking for the size of the scratch costs a second validation. A model's products have the same
  // rows, so this first tries the most that any of those needed.
  void RunProduct(const Linear& product) {
    if (!allocate_.is_valid()) return Run(product);
    if (product.x.rows == product_rows_) {
      const std::int64_t bytes = product_scratch_bytes_;
      const absl::Status status = RunWithLentScratch(product, bytes);
      if (status.ok() || Check(backend_.ScratchBytes(product)) <= bytes) return Check(status);
    }
    product_scratch_bytes_ = Check(backend_.ScratchBytes(product));
    product_rows_ = product.x.rows;
    Check(RunWithLentScratch(product, product_scratch_bytes_));
  }

 private:
  absl::Status RunWithLentScratch(const Operation& operation, std::int64_t bytes) {
    if (bytes == 0) return RunWith(operation, {});
    const nb::object address = allocate_(bytes);
    const absl::Status status = RunWith(operation, SpanAt(nb::cast<Address>(address), bytes));
    release_(address);
    return status;
  }

  absl::Status RunWith(const Operation& operation, std::span<std::byte> scratch) {
    const nb::gil_scoped_release released;
    return stream_.Run(operation, scratch);
  }

  std::span<std::byte> Workspace(std::int64_t bytes) {
    const std::int64_t held = workspaces_.empty() ? 0 : std::ssize(workspaces_.back().bytes());
    if (workspaces_.empty() || bytes > held) {
      workspaces_.push_back(Check(backend_.Allocate(std::max({bytes, 2 * held, std::int64_t{1}}))));
    }
    return workspaces_.back().bytes();
  }

  ComputeBackend& backend_;
  // The last is in use. Queued work and graphs may use the others, so the stream is destroyed
  // first.
  std::vector<Buffer> workspaces_;
  Stream stream_;
  nb::callable allocate_;
  nb::callable release_;
  std::int64_t product_rows_ = 0;
  std::int64_t product_scratch_bytes_ = 0;
};

// Every eager call of the PyTorch layer comes this way, which needs no dict.
void RunLinear(Runner& runner, const Weights& weights, const ViewTuple& x, const ViewTuple& y,
               const std::optional<ViewTuple>& bias, std::uint8_t activation, bool accumulate,
               bool high_precision, bool batch_invariant) {
  runner.RunProduct({.weights = weights,
                     .x = View(x),
                     .y = View(y),
                     .bias = bias ? std::optional(View(*bias)) : std::nullopt,
                     .activation = static_cast<Activation>(activation),
                     .accumulate = accumulate,
                     .precision = high_precision ? Precision::kHigh : Precision::kDefault,
                     .batch_invariant = batch_invariant});
}

}  // namespace

void DefineStreams(nb::module_& module) {
  nb::class_<Graph>(module, "Graph");  // NOLINT(bugprone-unused-raii)
  nb::class_<Event>(module, "Event")
      .def(
          "synchronize", [](const Event& event) { Check(event.Synchronize()); }, WithoutGil())
      .def(
          "seconds_since",
          [](const Event& event, const Event& earlier) {
            return Check(event.SecondsSince(earlier));
          },
          WithoutGil());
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
      .def("run",
           [](Runner& runner, const std::string& name, const nb::dict& members) {
             runner.Submit(name, members, /*only_reserves=*/false);
           })
      .def("reserve",
           [](Runner& runner, const std::string& name, const nb::dict& members) {
             runner.Submit(name, members, /*only_reserves=*/true);
           })
      .def(
          "record",
          [](Runner& runner, bool timed) {
            return Check(runner.stream().Record({.timed = timed}));
          },
          WithoutGil())
      .def(
          "wait", [](Runner& runner, const Event& event) { Check(runner.stream().Wait(event)); },
          WithoutGil())
      .def(
          "begin_capture", [](Runner& runner) { Check(runner.stream().BeginCapture()); },
          WithoutGil())
      .def(
          "end_capture", [](Runner& runner) { return Check(runner.stream().EndCapture()); },
          WithoutGil())
      .def(
          "replay",
          [](Runner& runner, const Graph& graph) { Check(runner.stream().Replay(graph)); },
          WithoutGil());
  module.attr("written_members") =
      WrittenMembers<Normalization, Projection, GatedMlp, MixtureOfExperts>(
          static_cast<AllOperations*>(nullptr));
}

}  // namespace nybble::python
