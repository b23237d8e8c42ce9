#include "tools/cli/npy.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <span>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/arithmetic.h"
#include "base/status.h"
#include "base/text.h"

namespace nybble::cli {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr std::size_t kMaxRank = 64;  // NumPy's own limit.

struct ElementType {
  std::string_view name;
  std::optional<DType> dtype;
  int bytes;
};
constexpr auto kTypes = std::to_array<ElementType>({
    {"f2", DType::kF16, 2},
    {"f4", DType::kF32, 4},
    {"f8", std::nullopt, 8},
    {"V2", DType::kBF16, 2},
});

// The header is a Python dictionary. Returns what follows a key.
std::string_view ValueOf(std::string_view header, std::string_view key) {
  const std::size_t colon = header.find(':', std::min(header.find(key), header.size()));
  if (colon == std::string_view::npos) return "";
  return header.substr(std::min(header.find_first_not_of(' ', colon + 1), header.size()));
}

std::optional<std::vector<std::int64_t>> ParseShape(std::string_view text) {
  const std::size_t end = text.find(')');
  if (!text.starts_with('(') || end == std::string_view::npos) return std::nullopt;
  std::vector<std::int64_t> shape;
  const std::string extents(text.substr(1, end - 1));
  for (const auto extent : absl::StrSplit(extents, absl::ByAnyChar(", L"), absl::SkipEmpty())) {
    if (shape.size() == kMaxRank || !absl::SimpleAtoi(extent, &shape.emplace_back())) return {};
  }
  return shape;
}

// Copies elements into row-major order from an array whose first extent varies fastest.
void FromFortranOrder(std::string_view data, std::span<const std::int64_t> shape, int size,
                      std::byte* to) {
  for (std::size_t from = 0; from < data.size(); from += size) {
    auto rest = static_cast<std::int64_t>(from / size);
    std::int64_t position = 0;
    for (const std::int64_t extent : shape) {
      position = position * extent + rest % extent;
      rest /= extent;
    }
    std::memcpy(to + position * size, &data[from], size);
  }
}

}  // namespace

std::vector<double> NpyArray::Decode() const {
  if (dtype) {
    const std::vector<float> narrow = DecodeFloats(values, *dtype);
    return {narrow.begin(), narrow.end()};
  }
  std::vector<double> numbers(values.size() / sizeof(double));
  std::ranges::copy(values, std::as_writable_bytes(std::span(numbers)).begin());
  return numbers;
}

void NpyArray::Encode(std::span<const double> numbers) {
  const std::span<const std::byte> wide = std::as_bytes(numbers);
  values = dtype ? EncodeFloats(std::vector<float>(numbers.begin(), numbers.end()), *dtype)
                 : std::vector(wide.begin(), wide.end());
}

absl::StatusOr<NpyArray> ParseNpy(std::string_view file) {
  if (file.starts_with("PK")) return DataLoss("an .npz archive; save one array with numpy.save");
  if (!file.starts_with(kMagic)) return DataLoss("not a NumPy .npy file");
  const std::size_t length_bytes = file.size() > 6 && file[6] == 1 ? 2 : 4;
  const std::size_t header_start = kMagic.size() + 2 + length_bytes;
  std::uint32_t length = 0;
  if (file.size() >= header_start) std::memcpy(&length, &file[kMagic.size() + 2], length_bytes);
  if (file.size() < header_start + length) return DataLoss("truncated: it ends inside its header");
  if (file[6] < 1 || file[6] > 3) return Unimplemented("version %d of the .npy format", file[6]);
  const std::string_view header = file.substr(header_start, length);
  const std::string_view data = file.substr(header_start + length);

  const std::string_view descr = ValueOf(header, "descr");
  const std::string_view order = ValueOf(header, "fortran_order");
  const std::optional<std::vector<std::int64_t>> shape = ParseShape(ValueOf(header, "shape"));
  if (descr.size() < 5 || !shape || !(order.starts_with("True") || order.starts_with("False"))) {
    return DataLoss("its header %s lacks a type, an order or a shape", Quoted(header));
  }
  const auto* type = std::ranges::find(kTypes, descr.substr(2, 2), &ElementType::name);
  if (type == kTypes.end() || descr[4] != descr[0]) {
    return InvalidArgument("its elements are %s, not float16, bfloat16, float32 or float64",
                           Printable(descr.substr(0, descr.find(',')), 40));
  }
  std::int64_t bytes = type->bytes;
  for (const std::int64_t extent : *shape) bytes = CheckedProduct({bytes, extent}).value_or(-1);
  if (bytes != std::ssize(data)) {
    return DataLoss("%s: its %d bytes of data are not an array of shape (%s)",
                    bytes > std::ssize(data) ? "truncated" : "damaged", data.size(),
                    absl::StrJoin(*shape, ", "));
  }

  NpyArray array = {*shape, type->dtype, std::vector<std::byte>(bytes)};
  if (order.starts_with("True")) {
    FromFortranOrder(data, *shape, type->bytes, array.values.data());
  } else {
    std::ranges::copy(std::as_bytes(std::span(data)), array.values.begin());
  }
  for (std::int64_t at = 0; descr[1] == '>' && at < bytes; at += type->bytes) {
    std::ranges::reverse(std::span(array.values).subspan(at, type->bytes));
  }
  return array;
}

std::string FormatNpy(const NpyArray& array) {
  constexpr std::size_t kHeaderStart = kMagic.size() + 4;
  const std::string_view type = std::ranges::find(kTypes, array.dtype, &ElementType::dtype)->name;
  std::string header =
      absl::StrFormat("{'descr': '<%s', 'fortran_order': False, 'shape': (%s%s), }", type,
                      absl::StrJoin(array.shape, ", "), array.shape.size() == 1 ? "," : "");
  header.resize(RoundUp(kHeaderStart + header.size() + 1, 64) - kHeaderStart - 1, ' ');
  header += '\n';
  std::string file(kMagic);
  file += {1, 0, static_cast<char>(header.size()), static_cast<char>(header.size() >> 8)};
  file += header;
  return file.append(reinterpret_cast<const char*>(array.values.data()), array.values.size());
}

}  // namespace nybble::cli
