// DLPack in both directions. nanobind owns the capsules, and applies `byte_offset` and null
// strides.

#include <nanobind/ndarray.h>

#include <vector>

#include "bindings/python/native/support.h"

namespace nybble::python {
namespace {

using TypeTuple = std::tuple<std::uint8_t, std::uint8_t, std::uint16_t>;  // Code, bits and lanes.

// Keeps another library's array alive.
struct Imported {
  nb::ndarray<nb::ro> array;
};

// None if `source` is neither a capsule nor a buffer, or is read-only but must be written.
nb::object Import(nb::handle source, bool writable) {
  nb::ndarray<nb::ro> array;
  if (writable) {
    nb::ndarray<> output;
    if (!nb::try_cast(source, output, /*convert=*/false)) return nb::none();
    array = nb::ndarray<nb::ro>(output);
  } else if (!nb::try_cast(source, array, /*convert=*/false)) {
    return nb::none();
  }
  const nb::dlpack::dtype type = array.dtype();
  return nb::make_tuple(reinterpret_cast<Address>(array.data()),
                        TypeTuple(type.code, type.bits, type.lanes),
                        std::vector(array.shape_ptr(), array.shape_ptr() + array.ndim()),
                        std::vector(array.stride_ptr(), array.stride_ptr() + array.ndim()),
                        nb::make_tuple(array.device_type(), array.device_id()), Imported{array});
}

nb::ndarray<nb::array_api> Export(Address address, const TypeTuple& type,
                                  const std::vector<std::size_t>& shape,
                                  const std::vector<std::int64_t>& strides,
                                  const std::tuple<int, int>& device, nb::handle owner) {
  const auto [code, bits, lanes] = type;
  return {reinterpret_cast<void*>(address),
          shape.size(),
          shape.data(),
          owner,
          strides.data(),
          {code, bits, lanes},
          std::get<0>(device),
          std::get<1>(device)};
}

}  // namespace

void DefineArrays(nb::module_& module) {
  nb::class_<Imported>(module, "Imported");  // NOLINT(bugprone-unused-raii)
  module.def("import_array", Import);
  module.def("export_array", Export);
}

}  // namespace nybble::python
