#include "io/gguf/gguf.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "base/status.h"
#include "base/text.h"
#include "formats/blocks.h"
#include "formats/rows.h"

namespace nybble {
namespace {

std::optional<std::int64_t> FindInteger(const Container& shard, std::string_view key) {
  const auto entry = shard.metadata.find(key);
  if (entry == shard.metadata.end()) return std::nullopt;
  const auto* value = std::get_if<std::int64_t>(&entry->second.value);
  return value != nullptr ? std::optional(*value) : std::nullopt;
}

absl::Status AddShard(const ShardName& name, int number, Container& model) {
  const auto file = InputFile::Open(name.WithNumber(number));
  if (absl::IsNotFound(file.status())) {
    return WithContext(absl::StrFormat("shard %d of %d is missing", number, name.count),
                       file.status());
  }
  NYBBLE_RETURN_IF_ERROR(file.status());
  NYBBLE_RETURN_IF_ERROR(ExpectSignature(**file, Signature::kGguf));
  NYBBLE_ASSIGN_OR_RETURN(Container shard, ReadGgufHeader(*file));
  if (FindInteger(shard, "split.no") != number - 1 ||
      FindInteger(shard, "split.count") != name.count) {
    return (*file)->Damaged(
        absl::StrFormat("its header does not say that it is shard %d of %d", number, name.count));
  }
  return model.AddShard(**file, std::move(shard));
}

absl::StatusOr<Container> ReadShards(const InputFile& opened, std::int64_t count) {
  const std::optional<ShardName> name = ShardName::Parse(opened.path());
  if (!name || name->count != count || name->number < 1 || name->number > count) {
    return NotFound(
        "%s: one of %d shards, but the others cannot be found, because its name is not like "
        "NAME-00001-of-%05d.gguf",
        Printable(opened.path()), count, count);
  }
  Container model;
  for (int number = 1; number <= name->count; ++number) {
    NYBBLE_RETURN_IF_ERROR(AddShard(*name, number, model));
  }
  const std::optional<std::int64_t> expected = FindInteger(model, "split.tensors.count");
  if (expected && *expected != std::ssize(model.tensors)) {
    return opened.Damaged(absl::StrFormat("the shards hold %d tensors, but should hold %d",
                                          model.tensors.size(), *expected));
  }
  return model;
}

// Ollama's first gpt-oss files gave a retired id to their own arrangement of MXFP4.
void NameOllamaTypes(Container& model) {
  const auto architecture = model.metadata.find("general.architecture");
  if (architecture == model.metadata.end()) return;
  if (architecture->second != MetadataValue{std::string("gptoss")}) return;
  for (StoredTensor& tensor : model.tensors) {
    if (tensor.info.type == "Q4_2") tensor.info.type = "MXFP4_OLLAMA";
  }
}

// ComfyUI's converter reshapes a tensor to suit the blocks, and keeps its true shape in a key.
void RestoreShape(const Metadata::Entries& metadata, StoredTensor& tensor) {
  const std::string key = "comfy.gguf.orig_shape." + tensor.info.name;
  const auto entry = metadata.find(key);
  if (entry == metadata.end()) return;
  const auto* shape = std::get_if<std::vector<std::int64_t>>(&entry->second.value);
  if (shape == nullptr || std::ssize(*shape) > kMaxRank ||
      CountElements(*shape) != CountElements(tensor.info.shape)) {
    tensor.refusal =
        DataLoss("%s is no shape for its %s values", Quoted(key), ShapeText(tensor.info.shape));
    return;
  }
  tensor.info.shape = *shape;
}

}  // namespace

absl::StatusOr<Container> ReadGguf(const std::shared_ptr<InputFile>& file) {
  NYBBLE_ASSIGN_OR_RETURN(Container model, ReadGgufHeader(file));
  model.files = {file->path()};
  if (const std::int64_t count = FindInteger(model, "split.count").value_or(1); count > 1) {
    NYBBLE_ASSIGN_OR_RETURN(model, ReadShards(*file, count));
  }
  model.kind = "GGUF";
  NameOllamaTypes(model);
  for (StoredTensor& tensor : model.tensors) {
    RestoreShape(model.metadata, tensor);
    if (tensor.big_endian && tensor.info.format && !SwapByteOrder(*tensor.info.format, {})) {
      tensor.info.format = std::nullopt;
      tensor.refusal =
          Unimplemented("%s has no agreed form in a big-endian file", tensor.info.type);
    }
  }
  GatherScales(model);
  return model;
}

bool SwapByteOrder(Format format, std::span<std::byte> blocks) {
  const auto reverse = [&](int first, int width) {
    const std::size_t step = BlockSizeOf(format).value_or(BlockSize{1, 1}).bytes;
    for (std::size_t at = first; at < blocks.size(); at += step) {
      std::ranges::reverse(blocks.subspan(at, width));
    }
  };
  if (const std::optional<DType> dtype = DenseType(format)) {
    reverse(0, SizeOf(*dtype));
    return true;
  }
  // Writers swap only these, and in them only the f16 fields.
  using enum Format;
  if (std::ranges::count(std::array{kQ4_0, kQ8_0, kQ4_K, kQ6_K, kMXFP4}, format) == 0) return false;
  blocks::Visit(format, [&]<typename Block>(Block) {
    if (!Block::HasF16Fields()) return;
    reverse(blocks::kFieldByte<Block, typename Block::Scale>, 2);
    if constexpr (Block::kHasOffset) reverse(blocks::kFieldByte<Block, typename Block::Offset>, 2);
  });
  return true;
}

}  // namespace nybble
