
#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/status.h"
#include "base/text.h"
#include "io/container.h"
#include "io/json.h"

namespace nybble {
namespace {

// Empty for a type that is newer than this list.
std::optional<int> ElementBits(std::string_view type) {
  const auto is = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::count(names, type) != 0;
  };
  if (is({"F64", "I64", "U64", "C64"})) return 64;
  if (is({"F32", "I32", "U32"})) return 32;
  if (is({"F16", "BF16", "I16", "U16"})) return 16;
  if (is({"BOOL", "I8", "U8"}) || type.starts_with("F8_")) return 8;
  if (type.starts_with("F6_")) return 6;
  if (type == "F4") return 4;
  return std::nullopt;
}

// Gathers the members of the header into tensors.
class HeaderBuilder {
 public:
  HeaderBuilder(std::shared_ptr<InputFile> file, std::int64_t data_start)
      : file_(std::move(file)), data_start_(data_start) {}

  absl::Status Visit(std::span<const std::string> path, MetadataValue* value) {
    if (path[0] == "__metadata__") {
      if (path.size() == 2 && value != nullptr) header_.metadata[path[1]] = std::move(*value);
      if (std::ssize(header_.metadata) <= kMaxKeys) return absl::OkStatus();
      return DataLoss("its metadata passes the limit of %d keys", kMaxKeys);
    }
    if (path.size() == 1) {
      NYBBLE_RETURN_IF_ERROR(FinishTensor());
      record_ = Record{.name = path[0]};
    } else if (path.size() == 2 && value != nullptr && record_) {
      if (path[1] == "dtype") return Set(record_->type, path, *value);
      if (path[1] == "shape") return Set(record_->shape, path, *value);
      if (path[1] == "data_offsets") return Set(record_->offsets, path, *value);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Container> Build(std::string_view text) {
    NYBBLE_RETURN_IF_ERROR(VisitJson(text, std::bind_front(&HeaderBuilder::Visit, this)));
    NYBBLE_RETURN_IF_ERROR(FinishTensor());
    return std::move(header_);
  }

 private:
  struct Record {
    std::string name = {};
    std::optional<std::string> type = {};
    std::optional<std::vector<std::int64_t>> shape = {};
    std::optional<std::vector<std::int64_t>> offsets = {};
  };

  template <typename T>
  static absl::Status Set(std::optional<T>& field, std::span<const std::string> path,
                          MetadataValue& value) {
    T* given = std::get_if<T>(&value.value);
    if (given == nullptr || field) {
      return DataLoss("the %s of tensor %s is malformed or repeated", path[1], Quoted(path[0]));
    }
    field = std::move(*given);
    return absl::OkStatus();
  }

  absl::Status FinishTensor() {
    if (!record_) return absl::OkStatus();
    auto& [name, type, shape, offsets] = *record_;
    if (std::ssize(header_.tensors) == kMaxTensors) {
      return DataLoss("it passes the limit of %d tensors", kMaxTensors);
    }
    if (!type || !shape || !offsets || offsets->size() != 2) {
      return DataLoss("tensor %s lacks a dtype, a shape or two data_offsets", Quoted(name));
    }
    if (std::ssize(*shape) > kMaxRank) {
      return DataLoss("tensor %s has %d extents; the limit is %d", Quoted(name), shape->size(),
                      kMaxRank);
    }
    const std::int64_t begin = offsets->front();
    const std::int64_t end = offsets->back();
    if (begin < 0 || end < begin || end > std::int64_t{1} << 59) {
      return DataLoss("tensor %s has data_offsets %s", Quoted(name), ShapeText(*offsets));
    }
    const std::optional<int> element_bits = ElementBits(*type);
    const std::optional<std::int64_t> bits =
        CheckedProduct({CountElements(*shape).value_or(-1), element_bits.value_or(1)});
    if (!bits) {
      return DataLoss("the shape %s of tensor %s overflows", ShapeText(*shape), Quoted(name));
    }
    if (element_bits && *bits != 8 * (end - begin)) {
      return DataLoss("tensor %s is %s %s, which does not take %d bytes", Quoted(name),
                      Printable(*type, 32), ShapeText(*shape), end - begin);
    }
    // Floats of a byte or less mean nothing without their scales.
    std::optional<Format> format = element_bits > 8 ? ParseFormat(*type) : std::nullopt;
    header_.tensors.push_back({.info = {.name = std::move(name),
                                        .type = std::move(*type),
                                        .shape = std::move(*shape),
                                        .bytes = end - begin,
                                        .format = format},
                               .data = ByteRange(file_, data_start_ + begin, end - begin)});
    return absl::OkStatus();
  }

  std::shared_ptr<InputFile> file_;
  std::int64_t data_start_;
  std::optional<Record> record_;  // The tensor whose members are being read.
  Container header_;
};

}  // namespace

absl::StatusOr<Container> ReadSafetensorsHeader(const std::shared_ptr<InputFile>& file) {
  NYBBLE_RETURN_IF_ERROR(ExpectSignature(*file, Signature::kSafetensors));
  std::uint64_t length = 0;
  NYBBLE_RETURN_IF_ERROR(file->Read(0, std::as_writable_bytes(std::span(&length, 1))));
  if (length > kMaxJsonBytes) {
    return file->Damaged(
        absl::StrFormat("a header of %d bytes passes the limit of 256 MiB for JSON", length));
  }
  const auto data_start = static_cast<std::int64_t>(sizeof(length) + length);
  if (data_start > file->size()) return file->CutShort("the header");
  NYBBLE_ASSIGN_OR_RETURN(const std::string text,
                          file->ReadText(sizeof(length), static_cast<std::int64_t>(length)));
  HeaderBuilder builder(file, data_start);
  NYBBLE_ASSIGN_OR_RETURN(Container header,
                          WithContext(Printable(file->path()), builder.Build(text)));
  NYBBLE_RETURN_IF_ERROR(CheckPlacement(*file, header.tensors));
  // The format allows no spare byte. One that was resumed wrongly or converted as text has some.
  std::int64_t spare = file->size() - data_start;
  for (const StoredTensor& tensor : header.tensors) {
    spare -= std::min(tensor.data.size(), file->size());
  }
  if (spare != 0) return file->Damaged(absl::StrFormat("%d bytes belong to no tensor", spare));
  return header;
}

}  // namespace nybble
