#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/status.h"
#include "base/text.h"
#include "io/gguf/gguf.h"

namespace nybble {
namespace {

enum class ValueType : std::uint8_t {
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kF32,
  kBool,
  kString,
  kArray,
  kU64,
  kI64,
  kF64,
};
// For strings and arrays, the fewest bytes in any version.
constexpr std::array kValueBytes = {1, 1, 2, 2, 4, 4, 4, 1, 4, 8, 8, 8, 8};

struct TensorType {
  std::uint32_t id;
  std::string_view name;
  BlockSize block = {};  // Unknown where other programs have used the id for something else.
};

constexpr auto kUndecodedTypes = std::to_array<TensorType>({
    {4, "Q4_2"},
    {5, "Q4_3"},
    {9, "Q8_1", {32, 36}},
    {15, "Q8_K", {256, 292}},
    {24, "I8", {1, 1}},
    {25, "I16", {1, 2}},
    {26, "I32", {1, 4}},
    {27, "I64", {1, 8}},
    {28, "F64", {1, 8}},
    {31, "Q4_0_4_4", {32, 18}},
    {32, "Q4_0_4_8", {32, 18}},
    {33, "Q4_0_8_8", {32, 18}},
    {36, "IQ4_NL_4_4"},
    {37, "IQ4_NL_4_8"},
    {38, "IQ4_NL_8_8"},
});

// Sets the type and format of `info`, and returns the type's block, which is zero if unknown.
BlockSize SetType(std::uint32_t id, TensorInfo& info) {
  const auto format = static_cast<Format>(id);
  if (const std::optional<BlockSize> block = BlockSizeOf(format)) {
    info.type = FormatName(format);
    info.format = format;
    return *block;
  }
  const auto* type = std::ranges::find(kUndecodedTypes, id, &TensorType::id);
  if (type == kUndecodedTypes.end()) {
    info.type = absl::StrFormat("type %d", id);
    return {};
  }
  info.type = type->name;
  return type->block;
}

// Reads a header's fields in turn. After the first failure every field reads as zero or empty.
class FieldReader {
 public:
  explicit FieldReader(const InputFile& file) : file_(file) {}

  bool ok() const { return status_.ok(); }
  const absl::Status& status() const { return status_; }
  std::int64_t position() const { return position_; }
  bool big_endian() const { return big_endian_; }

  template <typename... Args>
  void Fail(const absl::FormatSpec<Args...>& format, const Args&... args) {
    if (ok()) status_ = file_.Damaged(absl::StrFormat(format, args...));
  }

  void ReadMagicAndVersion() {
    Unsigned(4);
    std::uint32_t version = Unsigned(4);
    big_endian_ = (version & 0xFFFF) == 0;
    if (big_endian_) version = __builtin_bswap32(version);
    if (ok() && (version < 1 || version > 3)) {
      status_ = Unimplemented("%s: GGUF version %d; Nybble reads versions 1 to 3",
                              Printable(file_.path()), version);
    }
    count_bytes_ = version == 1 ? 4 : 8;
  }

  std::uint64_t Unsigned(int size) {
    std::array<char, 8> bytes = {};
    Read(bytes.data(), size);
    if (big_endian_) std::reverse(bytes.begin(), bytes.begin() + size);
    return std::bit_cast<std::uint64_t>(bytes);
  }

  std::int64_t Signed(int size) {
    const int unused_bits = 64 - 8 * size;
    return static_cast<std::int64_t>(Unsigned(size) << unused_bits) >> unused_bits;
  }

  std::uint64_t Extent() { return Unsigned(count_bytes_); }

  // The number of some things that follow, each of `least_bytes` or more. They do fit in the file.
  std::int64_t Count(std::string_view things, int least_bytes,
                     std::uint64_t limit = std::numeric_limits<std::uint64_t>::max()) {
    const std::uint64_t count = Extent();
    const auto fits_before = [&](std::int64_t end) {
      return std::cmp_less_equal(count, (end - position_) / least_bytes);
    };
    if (count > limit) {
      Fail("%d %s pass the limit of %d", count, things, limit);
    } else if (!fits_before(kMaxGgufHeaderBytes)) {
      Fail("%d %s pass the limit of 1 GiB for a header", count, things);
    } else if (ok() && !fits_before(file_.size())) {
      status_ = file_.CutShort(absl::StrFormat("the header's %d %s", count, things));
    }
    return ok() ? static_cast<std::int64_t>(count) : 0;
  }

  std::string String() {
    std::string text(Count("bytes of a string", 1), '\0');
    Read(text.data(), std::ssize(text));
    return text;
  }

 private:
  void Read(char* bytes, std::int64_t count) {
    constexpr std::int64_t kBufferBytes = 1 << 16;
    if (position_ + count > kMaxGgufHeaderBytes) Fail("the header passes the limit of 1 GiB");
    if (ok() && position_ + count > file_.size()) status_ = file_.CutShort("the header");
    while (ok() && count > 0) {
      if (unread_.empty()) {
        buffer_.resize(std::min(kBufferBytes, file_.size() - position_));
        status_ = file_.Read(position_, std::as_writable_bytes(std::span(buffer_)));
        unread_ = buffer_;
        continue;
      }
      const auto taken = static_cast<std::int64_t>(unread_.copy(bytes, count));
      unread_.remove_prefix(taken);
      bytes += taken;
      count -= taken;
      position_ += taken;
    }
  }

  const InputFile& file_;
  absl::Status status_;
  std::string buffer_;
  std::string_view unread_;
  std::int64_t position_ = 0;
  int count_bytes_ = 8;
  bool big_endian_ = false;
};

ValueType ReadValueType(FieldReader& reader) {
  const std::uint64_t type = reader.Unsigned(4);
  if (type >= kValueBytes.size()) reader.Fail("%d is not a type of metadata value", type);
  return static_cast<ValueType>(reader.ok() ? type : 0);
}

MetadataValue ReadArray(FieldReader& reader, int depth);

MetadataValue ReadValue(FieldReader& reader, ValueType type, int depth) {
  const int size = kValueBytes[static_cast<int>(type)];
  switch (type) {
    case ValueType::kI8:
    case ValueType::kI16:
    case ValueType::kI32:
    case ValueType::kI64:
      return {reader.Signed(size)};
    case ValueType::kF32:
      return {double{std::bit_cast<float>(static_cast<std::uint32_t>(reader.Unsigned(size)))}};
    case ValueType::kF64:
      return {std::bit_cast<double>(reader.Unsigned(size))};
    case ValueType::kBool:
      return {reader.Unsigned(size) != 0};
    case ValueType::kString:
      return {reader.String()};
    case ValueType::kArray:
      return ReadArray(reader, depth + 1);
    default:
      return UnsignedValue(reader.Unsigned(size));
  }
}

MetadataValue ReadArray(FieldReader& reader, int depth) {
  if (depth > kMaxArrayDepth) reader.Fail("arrays pass the limit of %d deep", kMaxArrayDepth);
  const ValueType type = ReadValueType(reader);
  const std::int64_t count = reader.Count("array elements", kValueBytes[static_cast<int>(type)]);
  MetadataValue array = {std::vector<std::int64_t>()};
  if (type == ValueType::kString) array = {std::vector<std::string>()};
  if (type == ValueType::kF32 || type == ValueType::kF64) array = {std::vector<double>()};
  for (std::int64_t i = 0; i < count && reader.ok(); ++i) {
    AppendElement(ReadValue(reader, type, depth), array);
  }
  return array;
}

Metadata::Entries ReadMetadata(FieldReader& reader, std::int64_t count) {
  Metadata::Entries entries;
  for (std::int64_t i = 0; i < count && reader.ok(); ++i) {
    const std::string key = reader.String();
    MetadataValue value = ReadValue(reader, ReadValueType(reader), 0);
    if (const auto earlier = entries.find(key); earlier == entries.end()) {
      entries.emplace(key, std::move(value));
    } else if (earlier->second != value) {
      reader.Fail("key %s appears twice, with different values", Quoted(key));
    }
  }
  return entries;
}

std::int64_t FindAlignment(FieldReader& reader, const Metadata::Entries& metadata) {
  constexpr std::int64_t kDefault = 32;
  const auto entry = metadata.find("general.alignment");
  if (entry == metadata.end()) return kDefault;
  const auto* alignment = std::get_if<std::int64_t>(&entry->second.value);
  if (alignment != nullptr && *alignment > 0 && std::in_range<std::uint32_t>(*alignment)) {
    return *alignment;
  }
  reader.Fail("general.alignment is not a positive 32-bit integer");
  return kDefault;
}

// The tensor's offset still counts from the start of the data.
StoredTensor ReadTensorRecord(FieldReader& reader, std::int64_t alignment) {
  constexpr std::uint64_t kMaxOffset = std::uint64_t{1} << 62;
  TensorInfo info = {.name = reader.String()};
  const std::uint64_t rank = reader.Unsigned(4);
  if (rank > kMaxRank) {
    reader.Fail("tensor %s has %d extents; the limit is %d", Quoted(info.name), rank, kMaxRank);
    return {};
  }
  info.shape.resize(rank);
  for (std::uint64_t i = rank; i > 0; --i) {
    info.shape[i - 1] = static_cast<std::int64_t>(reader.Extent());
  }
  const BlockSize block = SetType(reader.Unsigned(4), info);
  const std::uint64_t offset = reader.Unsigned(8);

  std::optional<std::int64_t> bytes = CountElements(info.shape);
  if (bytes) bytes = CheckedProduct({*bytes / std::max(block.values, 1), block.bytes});
  const std::int64_t row_length = rank > 0 ? info.shape.back() : 1;
  if (!bytes) {
    reader.Fail("the shape %s of tensor %s overflows", ShapeText(info.shape), Quoted(info.name));
  } else if (block.values != 0 && row_length % block.values != 0) {
    reader.Fail("tensor %s has rows of %d values, not a multiple of %s's block of %d",
                Quoted(info.name), row_length, info.type, block.values);
  } else if (offset > kMaxOffset || offset % alignment != 0) {
    reader.Fail("tensor %s has offset %d, which is too large or not a multiple of %d",
                Quoted(info.name), offset, alignment);
  }
  info.bytes = bytes.value_or(0);
  const ByteRange data(nullptr, static_cast<std::int64_t>(offset), info.bytes);
  return {.info = std::move(info), .data = data, .big_endian = reader.big_endian()};
}

}  // namespace

absl::StatusOr<Container> ReadGgufHeader(const std::shared_ptr<InputFile>& file) {
  constexpr int kLeastTensorBytes = 20;
  constexpr int kLeastKeyBytes = 9;
  FieldReader reader(*file);
  reader.ReadMagicAndVersion();
  const std::int64_t tensors = reader.Count("tensors", kLeastTensorBytes, kMaxTensors);
  const std::int64_t keys = reader.Count("keys", kLeastKeyBytes, kMaxKeys);
  Container header = {.metadata = ReadMetadata(reader, keys)};
  const std::int64_t alignment = FindAlignment(reader, header.metadata);
  header.tensors.reserve(tensors);
  for (std::int64_t i = 0; i < tensors && reader.ok(); ++i) {
    header.tensors.push_back(ReadTensorRecord(reader, alignment));
  }
  NYBBLE_RETURN_IF_ERROR(reader.status());
  const std::int64_t data_start = RoundUp(reader.position(), alignment);
  for (StoredTensor& tensor : header.tensors) {
    tensor.data = ByteRange(file, data_start + tensor.data.offset(), tensor.data.size());
  }
  NYBBLE_RETURN_IF_ERROR(CheckPlacement(*file, header.tensors));
  return header;
}

}  // namespace nybble
