// Shapes that the fixtures are too small for. The arrays are packed here one code at a time, from
// each layout's description.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <functional>
#include <optional>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "base/arithmetic.h"
#include "nybble/grouped_weights.h"
#include "nybble/model_file.h"
#include "tests/formats/test_files.h"
#include "tests/support/status_matchers.h"

namespace nybble::testing {
namespace {

using Code = absl::StatusCode;
using Index = std::int64_t;

// Puts a field in a string of bits whose 32-bit words lie `word_stride` words apart.
void SetField(std::string& array, Index first_word, Index word_stride, Index field, int bits,
              int value) {
  for (int i = 0; i < bits; ++i) {
    const Index bit = field * bits + i;
    char& byte = array[4 * (first_word + bit / 32 * word_stride) + bit % 32 / 8];
    byte = static_cast<char>(byte | (value >> i & 1) << (bit % 8));
  }
}

enum class Order : std::uint8_t { kNatural, kShuffled, kUneven };

// Random codes, zero points and scales. Every expert of a stack is the same but for its scales.
struct Layer : GroupedShape {
  explicit Layer(const GroupedShape& shape, Order order = Order::kNatural)
      : GroupedShape(shape), groups(group_size == -1 ? 1 : CeilDiv(inputs, group_size)) {
    std::mt19937 random(outputs + inputs + bits);
    for (Index k = 0; k < inputs; ++k) {
      group_of.push_back(order == Order::kUneven ? random() % groups
                         : groups > 1            ? k / group_size
                                                 : 0);
    }
    if (order == Order::kShuffled) std::ranges::shuffle(group_of, random);
    if (order != Order::kNatural) g_idx = BytesOf(group_of);
    for (Index i = 0; i < outputs * inputs; ++i) codes.push_back(random() % (1 << bits));
    for (Index i = 0; i < outputs * groups; ++i) zeros.push_back(random() % (1 << bits));
    for (Index i = 0; i < experts * outputs * groups; ++i)
      scales.push_back((random() % 127 + 1) / 64.0F);
  }

  int code(Index n, Index k) const { return codes[n * inputs + k]; }
  int zero(Index n, Index group) const { return zeros[n * groups + group]; }
  float scale(Index row, Index group) const { return scales[row * groups + group]; }

  std::string Stacked(const std::string& one) const {
    std::string all;
    for (Index e = 0; e < experts; ++e) all += one;
    return all;
  }
  std::string Scales(bool groups_first, float factor = 1) const {
    std::vector<float> laid(scales.size());
    for (Index row = 0; row < experts * outputs; ++row) {
      for (Index g = 0; g < groups; ++g) {
        const Index transposed = (row / outputs * groups + g) * outputs + row % outputs;
        laid[groups_first ? transposed : row * groups + g] = factor * scale(row, g);
      }
    }
    return BytesOf(EncodeFloats(laid, scale_type));
  }
  TestTensor Tensor(const std::string& suffix, const std::string& type, Index rows, Index columns,
                    const std::string& data) const {
    if (experts == 1) return {"m." + suffix, type, {rows, columns}, data};
    return {"m." + suffix, type, {experts, rows, columns}, data};
  }
  std::string FloatType() const {
    return scale_type == DType::kF16 ? "F16" : scale_type == DType::kBF16 ? "BF16" : "F32";
  }

  Index groups;
  std::vector<std::int32_t> group_of;
  std::string g_idx;
  std::vector<std::uint8_t> codes, zeros;
  std::vector<float> scales;
};

// Reads in pieces of odd sizes, which cross the ends of tiles, panels and experts. With no
// `fixed_zero` the layer's zero points count.
void ExpectWeights(const absl::StatusOr<WeightsSource>& source, const Layer& layer,
                   std::optional<int> fixed_zero = {}) {
  ASSERT_OK(source);
  const Index rows = layer.experts * layer.outputs;
  ASSERT_EQ(source->info().rows(), rows);
  ASSERT_EQ(source->info().inputs, layer.inputs);
  std::vector<float> values;
  for (Index row = 0, count = 1; row < rows; row += count, count = count * 3 + 2) {
    values.resize(std::min(count, rows - row) * layer.inputs);
    ASSERT_OK(source->DecodeRows(row, values));
    for (Index i = 0; i < std::ssize(values); ++i) {
      const Index n = (row + i / layer.inputs) % layer.outputs;
      const Index k = i % layer.inputs;
      const int zero = fixed_zero.value_or(layer.zero(n, layer.group_of[k]));
      const float expected = layer.scale(row + i / layer.inputs, layer.group_of[k]) *
                             static_cast<float>(layer.code(n, k) - zero);
      if (values[i] != expected) FAIL() << "output " << n << ", input " << k << " is " << values[i];
    }
  }
}

absl::StatusOr<WeightsSource> FromFiles(std::vector<TestTensor> tensors,
                                        const std::string& config) {
  const TempFolder folder;
  folder.Write("config.json", config);
  // The first tensor lies in a shard of its own.
  folder.Write("model-1-of-2.safetensors", Safetensors({tensors.front()}));
  tensors.erase(tensors.begin());
  std::erase_if(tensors, [](const TestTensor& tensor) { return tensor.data.empty(); });
  folder.Write("model-2-of-2.safetensors", Safetensors(tensors));
  NYBBLE_ASSIGN_OR_RETURN(const ModelFile model, ModelFile::Open(folder.path()));
  EXPECT_EQ(model.tensors().size(), 1);
  return model.Source("m");
}

std::string Config(const char* method, const Layer& layer) {
  return absl::StrFormat(
      R"({"quantization_config": {"quant_method": "%s", "bits": %d, "group_size": %d}})", method,
      layer.bits, layer.group_size);
}

void CheckGptq(const Layer& layer) {
  const Index words = CeilDiv(layer.inputs * layer.bits, 32);
  const Index zero_words = CeilDiv(layer.outputs * layer.bits, 32);
  std::string codes(4 * words * layer.outputs, 0);
  std::string zeros(4 * layer.groups * zero_words, 0);
  for (Index n = 0; n < layer.outputs; ++n) {
    for (Index k = 0; k < layer.inputs; ++k) {
      SetField(codes, n, layer.outputs, k, layer.bits, layer.code(n, k));
    }
    for (Index g = 0; g < layer.groups; ++g) {
      SetField(zeros, g * zero_words, 1, n, layer.bits, layer.zero(n, g) - 1);
    }
  }
  codes = layer.Stacked(codes);
  zeros = layer.Stacked(zeros);
  const std::string scales = layer.Scales(/*groups_first=*/true);
  ExpectWeights(
      BorrowGptq({layer, SpanOf(codes), SpanOf(zeros), SpanOf(scales), SpanOf(layer.g_idx)}),
      layer);
  ExpectWeights(BorrowGptq({layer, SpanOf(codes), {}, SpanOf(scales), SpanOf(layer.g_idx)}), layer,
                1 << (layer.bits - 1));
  ExpectWeights(
      FromFiles({layer.Tensor("qweight", "I32", words, layer.outputs, codes),
                 layer.Tensor("qzeros", "I32", layer.groups, zero_words, zeros),
                 layer.Tensor("scales", layer.FloatType(), layer.groups, layer.outputs, scales),
                 {"m.g_idx", "I32", {layer.inputs}, layer.g_idx}},
                Config("gptq", layer)),
      layer);
}

TEST(Gptq, ReadsEveryWidthGroupingAndOrder) {
  for (const int bits : {2, 3, 4, 8}) {
    for (const Order order : {Order::kNatural, Order::kShuffled, Order::kUneven}) {
      for (const Index group_size : {8, 64, -1}) {
        SCOPED_TRACE(absl::StrFormat("%d bits, order %d, groups of %d", bits, order, group_size));
        CheckGptq(Layer({160, 160, 1, bits, group_size}, order));
      }
    }
  }
  CheckGptq(Layer({13, 120, 3, 4, 24, DType::kBF16}));
  CheckGptq(Layer({8, 120, 1, 4, 20, DType::kF32}));
}

TEST(Awq, ReadsGemm) {
  for (const Layer& layer : {Layer({8, 32, 1, 4, -1}), Layer({264, 192, 2, 4, 64, DType::kBF16}),
                             Layer({136, 100, 1, 4, 20})}) {
    const Index words = layer.outputs / 8;
    std::string codes(4 * layer.inputs * words, 0);
    std::string zeros(4 * layer.groups * words, 0);
    for (Index n = 0; n < layer.outputs; ++n) {
      const Index field = n / 8 * 8 + std::array{0, 4, 1, 5, 2, 6, 3, 7}[n % 8];
      for (Index k = 0; k < layer.inputs; ++k)
        SetField(codes, k * words, 1, field, 4, layer.code(n, k));
      for (Index g = 0; g < layer.groups; ++g)
        SetField(zeros, g * words, 1, field, 4, layer.zero(n, g));
    }
    codes = layer.Stacked(codes);
    zeros = layer.Stacked(zeros);
    const std::string scales = layer.Scales(/*groups_first=*/true);
    ExpectWeights(BorrowAwq({layer, SpanOf(codes), SpanOf(zeros), SpanOf(scales)}), layer);
    ExpectWeights(
        FromFiles({layer.Tensor("qweight", "I32", layer.inputs, words, codes),
                   layer.Tensor("qzeros", "I32", layer.groups, words, zeros),
                   layer.Tensor("scales", layer.FloatType(), layer.groups, layer.outputs, scales)},
                  Config("awq", layer)),
        layer);
  }
}

// Its codes may be in order, and are signed if they are symmetric.
TEST(Awq, ReadsAsQuarkPacksIt) {
  const Layer layer({16, 64, 1, 4, 32});
  for (const bool is_in_order : {false, true}) {
    for (const bool has_zeros : {false, true}) {
      std::string codes(8 * layer.inputs, 0);
      std::string zeros(8 * layer.groups, 0);
      for (Index n = 0; n < layer.outputs; ++n) {
        const Index field = is_in_order ? n : n / 8 * 8 + std::array{0, 4, 1, 5, 2, 6, 3, 7}[n % 8];
        for (Index k = 0; k < layer.inputs; ++k) {
          SetField(codes, 2 * k, 1, field, 4, layer.code(n, k) - (has_zeros ? 0 : 8));
        }
        for (Index g = 0; has_zeros && g < layer.groups; ++g) {
          SetField(zeros, 2 * g, 1, field, 4, layer.zero(n, g));
        }
      }
      const std::string config = absl::StrFormat(
          R"({"quantization_config": {"quant_method": "awq", "pack_method": "%s",
                                      "zero_point": %s}})",
          is_in_order ? "order" : "reorder", has_zeros ? "true" : "false");
      ExpectWeights(FromFiles({layer.Tensor("qweight", "I32", layer.inputs, 2, codes),
                               layer.Tensor("qzeros", "I32", layer.groups, 2, zeros),
                               layer.Tensor("scales", "F16", layer.groups, 16, layer.Scales(true))},
                              config),
                    layer, has_zeros ? std::nullopt : std::optional(8));
    }
  }
}

void CheckCompressed(Layer layer) {
  const Index words = CeilDiv(layer.inputs * layer.bits, 32);
  const Index zero_words = CeilDiv(layer.outputs * layer.bits, 32);
  const int centre = 1 << (layer.bits - 1);
  std::string codes(4 * words * layer.outputs, 0);
  std::string zeros(4 * zero_words * layer.groups, 0);
  std::string signed_zeros;
  for (Index n = 0; n < layer.outputs; ++n) {
    for (Index k = 0; k < layer.inputs; ++k)
      SetField(codes, n * words, 1, k, layer.bits, layer.code(n, k));
    for (Index g = 0; g < layer.groups; ++g) {
      SetField(zeros, g, layer.groups, n, layer.bits, layer.zero(n, g));
      signed_zeros += static_cast<char>(layer.zero(n, g) - centre);
    }
  }
  codes = layer.Stacked(codes);
  zeros = layer.Stacked(zeros);
  const std::string scales = layer.Scales(/*groups_first=*/false);
  if (layer.g_idx.empty()) layer.g_idx.assign(4 * layer.inputs, -1);
  ExpectWeights(BorrowCompressedTensors(
                    {layer, SpanOf(codes), SpanOf(scales), SpanOf(zeros), SpanOf(layer.g_idx)}),
                layer);
  const auto from_files = [&](const TestTensor& scale, const TestTensor& zero_point) {
    return FromFiles({layer.Tensor("weight_packed", "I32", layer.outputs, words, codes),
                      {"m.weight_shape", "I64", {2}, BytesOf<Index>({layer.outputs, layer.inputs})},
                      {"m.weight_g_idx", "I32", {layer.inputs}, layer.g_idx},
                      scale,
                      zero_point},
                     Config("compressed-tensors", layer));
  };
  const TestTensor scale = layer.Tensor("weight_scale", "F16", layer.outputs, layer.groups, scales);
  ExpectWeights(from_files(scale, {}), layer, centre);
  ExpectWeights(
      from_files(scale, layer.Tensor("weight_zero_point", "I32", zero_words, layer.groups, zeros)),
      layer);
  ExpectWeights(from_files(scale, layer.Tensor("weight_zero_point", "I8", layer.outputs,
                                               layer.groups, layer.Stacked(signed_zeros))),
                layer);
  if (layer.groups > 1 || layer.experts > 1) return;
  std::ranges::fill(layer.scales, layer.scales[0]);
  ExpectWeights(from_files({"m.weight_scale", "F16", {1}, scales.substr(0, 2)}, {}), layer, centre);
}

TEST(CompressedTensors, ReadsEveryWidth) {
  for (int bits = 1; bits <= 8; ++bits) {
    SCOPED_TRACE(bits);
    CheckCompressed(Layer({37, 224, 2, bits, 128}));
    CheckCompressed(Layer({131, 225, 1, bits, 32}, Order::kShuffled));
    CheckCompressed(Layer({5, 251, 1, bits, -1}));
  }
}

// A real zero of twice the scale is the same as a zero point two below the centre.
TEST(WeightOnly, ReadsSignedCodesWithRealZeros) {
  for (const int bits : {4, 8}) {
    for (const Layer& layer :
         {Layer({134, 200, 2, bits, 64, DType::kBF16}), Layer({6, 77, 1, bits, -1})}) {
      SCOPED_TRACE(absl::StrFormat("%d bits, %d inputs", bits, layer.inputs));
      const int centre = 1 << (bits - 1);
      const Index line = layer.outputs * bits / 8;
      std::string plain(layer.inputs * line, 0);
      std::string transposed = plain;
      for (Index k = 0; k < layer.inputs; ++k) {
        for (Index n = 0; n < layer.outputs; ++n) {
          SetField(plain, 0, 1, k * layer.outputs + n, bits, layer.code(n, k) - centre);
        }
        for (Index i = 0; i < line; ++i) transposed[i * layer.inputs + k] = plain[k * line + i];
      }
      plain = layer.Stacked(plain);
      const std::string scales = layer.Scales(true);
      const std::string zeros = layer.Scales(true, 2);
      ExpectWeights(BorrowWeightOnly({layer, SpanOf(plain), SpanOf(scales)}), layer, centre);
      ExpectWeights(BorrowWeightOnly({layer, SpanOf(plain), SpanOf(scales), SpanOf(zeros)}), layer,
                    centre - 2);
      const auto floats = [&](const char* suffix, float factor) {
        return layer.Tensor(suffix, layer.FloatType(), layer.outputs, layer.groups,
                            layer.Scales(false, factor));
      };
      ExpectWeights(
          FromFiles({layer.Tensor("weight", "I8", line, layer.inputs, layer.Stacked(transposed)),
                     floats("weights_scaling_factor", 1), floats("zero", 2)},
                    absl::StrFormat(
                        R"({"quantization": {"quant_algo": "W%dA16", "group_size": 64}})", bits)),
          layer, centre - 2);
    }
  }
}

// Arrays in memory are used in place, so they check how files are read in panels.
TEST(Panels, GiveThreadsTheSameRowsAsMemory) {
  const GroupedShape shape = {.outputs = 9608, .inputs = 1024};
  std::mt19937 random(1);
  const auto noise = [&](Index bytes) {
    std::vector<std::uint32_t> words(bytes / 4);
    std::ranges::generate(words, std::ref(random));
    return BytesOf(words);
  };
  const std::string codes = noise(9608 * 512);
  const std::string zeros = noise(9608 * 4);
  const std::string scales = noise(9608 * 16);
  const auto check = [](const absl::StatusOr<WeightsSource>& file,
                        const absl::StatusOr<WeightsSource>& memory) {
    ASSERT_OK(file);
    ASSERT_OK(memory);
    const Index row_bytes = RowBytes(file->info());
    std::vector<std::byte> expected(9608 * row_bytes);
    std::vector<std::byte> whole(expected.size());
    std::vector<std::byte> pieces(expected.size());
    ASSERT_OK(memory->ReadRows(0, expected));
    ASSERT_OK(file->ReadRows(0, whole));
    std::vector<std::jthread> threads;
    for (Index first = 0; first < 9608; first += 1201) {
      threads.emplace_back([&, first] {
        for (Index row = first; row < first + 1201; row += 100) {
          const Index count = std::min<Index>(100, first + 1201 - row);
          EXPECT_OK(
              file->ReadRows(row, std::span(pieces).subspan(row * row_bytes, count * row_bytes)));
        }
      });
    }
    threads.clear();
    EXPECT_TRUE(BytesOf(whole) == BytesOf(expected) && BytesOf(pieces) == BytesOf(expected));
  };
  const std::string config = R"({"quantization_config": {"bits": 4}})";
  const TestTensor qzeros = {"m.qzeros", "I32", {8, 1201}, zeros};
  const TestTensor by_group = {"m.scales", "F16", {8, 9608}, scales};
  check(FromFiles({{"m.qweight", "I32", {128, 9608}, codes}, qzeros, by_group}, config),
        BorrowGptq({shape, SpanOf(codes), SpanOf(zeros), SpanOf(scales)}));
  check(FromFiles({{"m.qweight", "I32", {1024, 1201}, codes}, qzeros, by_group}, config),
        BorrowAwq({shape, SpanOf(codes), SpanOf(zeros), SpanOf(scales)}));
  check(FromFiles({{"m.weight_packed", "I32", {9608, 128}, codes},
                   {"m.weight_zero_point", "I32", {1201, 8}, zeros},
                   {"m.weight_scale", "F16", {9608, 8}, scales},
                   {"m.weight_shape", "I32", {2}, BytesOf<std::int32_t>({9608, 1024})}},
                  config),
        BorrowCompressedTensors({shape, SpanOf(codes), SpanOf(scales), SpanOf(zeros)}));
}

TEST(Gptq, OrdersColumnsOnlyWhenItHasTo) {
  const std::string codes(4 * 32 * 8, 0);
  const std::string scales(2 * 2 * 8, 0);
  const auto info = [&](const std::vector<std::int32_t>& groups, char zero = 0x77) {
    return BorrowGptq({{8, 256},
                       SpanOf(codes),
                       SpanOf(std::string(8, zero)),
                       SpanOf(scales),
                       SpanOf(BytesOf(groups))})
        .value()
        .info();
  };
  std::vector<std::int32_t> groups(256);
  std::fill(groups.begin() + 128, groups.end(), 1);
  EXPECT_EQ(info(groups),
            (WeightsInfo{Format::kInt4, 8, 256, 1, {128, DType::kF16, Zeros::kNone}}));
  EXPECT_EQ(info(groups, 0x76).grouping.zeros, Zeros::kInteger);
  std::swap(groups.front(), groups.back());
  EXPECT_EQ(info(groups), (WeightsInfo{Format::kInt4, 8, 256, 1, {128}, 256}));
  groups.back() = 1;
  EXPECT_EQ(info(groups), (WeightsInfo{Format::kInt4, 8, 256, 1, {32}, 128 + 129}));
}

TEST(GroupedArrays, RefusalsNameTheValues) {
  const std::string codes(4 * 8 * 8, 0);
  const std::string scales(2 * 2 * 8, 0);
  const GroupedShape shape = {8, 64, 1, 4, 32};
  const auto refuses = [](const absl::StatusOr<WeightsSource>& source, const char* cause) {
    EXPECT_THAT(source, StatusIs(Code::kInvalidArgument, cause));
  };
  refuses(BorrowGptq({shape, SpanOf(scales), {}, SpanOf(scales)}),
          "256 bytes of codes, but have 32");
  refuses(BorrowGptq({shape, SpanOf(codes), SpanOf(codes), SpanOf(scales)}), "8 bytes of zeros");
  refuses(BorrowGptq({shape, SpanOf(codes), {}, SpanOf(scales), SpanOf(scales)}), "g_idx");
  refuses(BorrowGptq({{8, 64, 1, 5}}), "5 bits");
  refuses(BorrowGptq({{8, 64, 1, 4, 0}}), "group size of 0");
  refuses(BorrowGptq({{std::int64_t{1} << 40, std::int64_t{1} << 40}}), "limit");
  refuses(BorrowAwq({{12, 64}}), "12 outputs");
  refuses(BorrowWeightOnly({{8, 64, 1, 4, 20}}), "20");
  refuses(BorrowCompressedTensors({{8, 64, 1, 4, 32, DType::kU8}}), "u8");
  for (const std::int32_t group : {-1, 2}) {
    std::vector<std::int32_t> groups(64);
    groups[9] = group;
    const std::string g_idx = BytesOf(groups);
    refuses(BorrowGptq({shape, SpanOf(codes), {}, SpanOf(scales), SpanOf(g_idx)}), "g_idx[9]");
    EXPECT_THAT(FromFiles({{"m.qweight", "I32", {8, 8}, codes},
                           {"m.qzeros", "I32", {2, 1}, codes.substr(0, 8)},
                           {"m.scales", "F16", {2, 8}, scales},
                           {"m.g_idx", "I32", {64}, g_idx}},
                          R"({"quantization_config": {"bits": 4}})"),
                StatusIs(Code::kDataLoss, "g_idx[9]", "0 to 1"));
  }
  EXPECT_THAT(FromFiles({{"m.qweight", "I32", {8, 8}, codes}}, "{}"),
              StatusIs(Code::kDataLoss, "no qzeros"));
}

}  // namespace
}  // namespace nybble::testing
