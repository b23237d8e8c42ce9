// Model files, and weights on the host.

#include <optional>
#include <type_traits>
#include <variant>
#include <vector>

#include "bindings/python/native/support.h"
#include "nybble/model_file.h"
#include "nybble/quantize.h"
#include "nybble/testing/random_weights.h"

namespace nybble::python {
namespace {

template <typename T>
nb::object ValueOf(const T& value) {
  if constexpr (std::is_same_v<T, MetadataValue>) {
    return std::visit([](const auto& held) { return ValueOf(held); }, value.value);
  } else if constexpr (std::is_same_v<T, std::string>) {
    return ToPython(value);
  } else if constexpr (std::is_arithmetic_v<T>) {
    return nb::cast(value);
  } else {
    nb::list list;
    for (const auto& element : value) list.append(ValueOf(element));
    return list;
  }
}

nb::dict MetadataOf(const ModelFile& model) {
  nb::dict entries;
  for (const auto& [key, value] : model.metadata().entries()) {
    entries[ToPython(key)] = ValueOf(value);
  }
  return entries;
}

nb::list TensorsOf(const ModelFile& model) {
  nb::list tensors;
  for (const TensorInfo& tensor : model.tensors()) {
    const auto format =
        tensor.format ? std::optional(std::string(FormatName(*tensor.format))) : std::nullopt;
    tensors.append(nb::make_tuple(ToPython(tensor.name), ToPython(tensor.type),
                                  nb::tuple(ValueOf(tensor.shape)), tensor.bytes, format));
  }
  return tensors;
}

void DefineSources(nb::module_& module) {
  nb::class_<WeightsSource>(module, "Source")
      .def("info", [](const WeightsSource& source) { return ToPython(source.info()); })
      .def("name", [](const WeightsSource& source) { return ToPython(source.name()); })
      .def("named", [](const WeightsSource& source,
                       const nb::str& name) { return source.Named(FromPython(name)); })
      .def("input_order",
           [](const WeightsSource& source) {
             return nb::bytes(source.input_order().data(), source.input_order().size_bytes());
           })
      .def(
          "check_written", [](const WeightsSource& source) { Check(CheckWritten(source)); },
          WithoutGil())
      .def(
          "read",
          [](const WeightsSource& source, Address to, std::size_t bytes) {
            Check(source.ReadRows(0, SpanAt(to, bytes)));
          },
          WithoutGil())
      .def(
          "decode",
          [](const WeightsSource& source, Address to, std::size_t count) {
            Check(source.DecodeRows(0, SpanAt<float>(to, count)));
          },
          WithoutGil());

  module.def("row_bytes", [](const InfoTuple& info) { return RowBytes(FromPython(info)); });
  module.def("borrow_source", [](const InfoTuple& info, Address address, std::size_t bytes,
                                 std::vector<std::int32_t> order) {
    return Check(WeightsSource::Borrow(FromPython(info), SpanAt(address, bytes), std::move(order)));
  });
  module.def(
      "quantize",
      [](const InfoTuple& info, Address values, std::size_t count) {
        return Check(Quantize(SpanAt<float>(values, count), FromPython(info)));
      },
      WithoutGil());
  module.def("random_weights", [](const InfoTuple& info, std::uint64_t seed, float magnitude) {
    return Check(testing::RandomWeights(FromPython(info), {.seed = seed, .magnitude = magnitude}));
  });
}

}  // namespace

void DefineModels(nb::module_& module) {
  DefineSources(module);
  nb::class_<ModelFile>(module, "Model")
      .def("container", [](const ModelFile& model) { return ToPython(model.container()); })
      .def("files", [](const ModelFile& model) { return ValueOf(model.files()); })
      .def("metadata", MetadataOf)
      .def("tensors", TensorsOf)
      .def("source", [](const ModelFile& model, const nb::str& name) {
        const std::string tensor = FromPython(name);
        const nb::gil_scoped_release released;
        return Check(model.Source(tensor));
      });
  module.def("open_model", [](const nb::bytes& path) {
    const std::string_view name(path.c_str(), path.size());
    const nb::gil_scoped_release released;
    return Check(ModelFile::Open(name));
  });
}

}  // namespace nybble::python
