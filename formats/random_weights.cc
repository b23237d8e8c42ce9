#include "nybble/testing/random_weights.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <optional>
#include <span>
#include <utility>

#include "base/half.h"
#include "base/status.h"
#include "formats/blocks.h"
#include "formats/rows.h"

namespace nybble::testing {
namespace {

// SplitMix64. The standard library's distributions differ between platforms, and are slow.
class Generator {
 public:
  Generator(std::uint64_t seed, std::uint64_t sequence) : state_(seed) {
    state_ = Next() ^ sequence;
    state_ = Next();
  }

  std::uint64_t Next() {
    std::uint64_t bits = state_ += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
  }

  // The sum of four uniform values, with a variance of one.
  float Bell() {
    const std::uint64_t bits = Next();
    const std::uint64_t sum =
        (bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48);
    return (static_cast<float>(sum) - 131070.0F) * (1.7320508F / 65536);
  }

  // From half of `typical` to one and a half times it.
  float Near(float typical) {
    return typical * (0.5F + static_cast<float>(Next() >> 40) * 0x1p-24F);
  }
  float Sign() { return (Next() & 1) != 0 ? 1.0F : -1.0F; }

  void Fill(std::uint8_t* bytes, std::int64_t count) {
    for (std::int64_t i = 0; i < count; i += 8) {
      const std::uint64_t bits = Next();
      if (count - i >= 8) {
        std::memcpy(bytes + i, &bits, 8);
      } else {
        std::memcpy(bytes + i, &bits, count - i);
      }
    }
  }

 private:
  std::uint64_t state_;
};

void WriteFinite(float value, DType dtype, std::uint8_t* bytes) {
  WriteFloat(dtype == DType::kF16 ? std::clamp(value, -65504.0F, 65504.0F) : value, dtype, bytes);
}

template <int kAt>
void WriteField(blocks::F16At<kAt> /*field*/, float value, std::span<std::uint8_t> scales) {
  WriteFinite(value, DType::kF16, &scales[kAt]);
}

template <int kAt>
void WriteField(blocks::PowerOfTwoAt<kAt> /*field*/, float value, std::span<std::uint8_t> scales) {
  scales[kAt] = static_cast<std::uint8_t>(std::clamp(std::logb(value) + 128, 0.0F, 250.0F));
}

// Each keeps its random mantissa.
template <int kAt>
void WriteField(blocks::E4M3sAt<kAt> /*field*/, float value, std::span<std::uint8_t> scales) {
  const auto exponent = static_cast<int>(std::clamp(std::logb(value) + 7, 0.0F, 14.0F));
  for (std::uint8_t& byte : scales.subspan(kAt)) byte = exponent << 3 | (byte & 7);
}

// Overwrites the float fields of a block of random bytes. Offsets roughly cancel the levels' mean,
// as they do in real weights.
template <typename Block>
void WriteScale(float scale, std::uint8_t* block) {
  std::uint8_t scales[Block::kScaleBytes];
  blocks::ReadScales<Block>(block, scales);
  if constexpr (Block::kHasOffset) {
    constexpr int kLastCode = (1 << (Block::kLowBits + Block::kHighBits)) - 1;
    constexpr float kMeanLevel = (Block::Level(0) + Block::Level(kLastCode)) / 2.0F;
    WriteField(typename Block::Offset::Field(), Block::Offset::kSign * -scale * kMeanLevel, scales);
  }
  // Last, since some formats have one field for both.
  WriteField(typename Block::Scale::Field(), Block::Scale::kSign * scale, scales);
  blocks::WriteScales<Block>(scales, block);
}

// The root mean square of random blocks whose scale is one.
template <typename Block>
float MeasureUnitMagnitude() {
  constexpr int kSamples = 64;
  Generator random(0, 0);
  double squares = 0;
  for (int sample = 0; sample < kSamples; ++sample) {
    std::uint8_t block[Block::kBytes];
    float values[Block::kValues];
    random.Fill(block, Block::kBytes);
    WriteScale<Block>(1, block);
    blocks::Decode<Block>(block, values);
    for (const float value : values) squares += value * value;
  }
  return static_cast<float>(std::sqrt(squares / (kSamples * Block::kValues)));
}

void MakeGroupedRow(const WeightsInfo& info, float magnitude, Generator& random,
                    std::uint8_t* row) {
  const GroupedRow layout(info);
  const int levels = 1 << layout.bits();
  random.Fill(row, layout.ScaleAt(0));
  if (layout.bits() == 4 && info.columns() % 2 != 0) row[info.columns() / 2] &= 15;
  const auto write = [&](float value, std::int64_t at) {
    WriteFinite(value, info.grouping.scale_type, row + at);
  };
  for (std::int64_t group = 0; group < layout.groups(); ++group) {
    write(random.Near(magnitude * 3 / static_cast<float>(levels)), layout.ScaleAt(group));
    if (info.grouping.zeros == Zeros::kInteger) row[layout.ZeroAt(group)] = random.Next() % levels;
    if (info.grouping.zeros == Zeros::kReal)
      write(random.Bell() * magnitude / 4, layout.ZeroAt(group));
  }
}

// Without scales, the values alone must come near the magnitude.
void MakeE4M3Row(const WeightsInfo& info, float magnitude, Generator& random, std::uint8_t* row) {
  const GroupedRow layout(info);
  const float typical = layout.groups() == 0 ? std::max(magnitude, 0x1p-7F) : 64;
  for (std::int64_t i = 0; i < info.columns(); ++i) {
    // E4M3 is the top of an f16 that is 256 times smaller.
    const float value = std::clamp(random.Bell() * typical, -kLargestE4M3, kLargestE4M3);
    const int half = FloatToF16(value / 256);
    row[i] = (half >> 8 & 0x80) | (half >> 7 & 0x7F);
  }
  for (std::int64_t group = 0; group < layout.groups(); ++group) {
    WriteFinite(random.Near(magnitude / typical), info.grouping.scale_type,
                row + layout.ScaleAt(group));
  }
}

template <typename Block>
void MakeBlockRow(const WeightsInfo& info, float magnitude, Generator& random, std::uint8_t* row) {
  static const float unit_magnitude = MeasureUnitMagnitude<Block>();
  const std::int64_t count = info.inputs / Block::kValues;
  random.Fill(row, count * Block::kBytes);
  if (info.grouping.size != 0) {
    constexpr float kOfBlocks = 64;
    WriteFinite(random.Near(magnitude / kOfBlocks), kRowScaleType, row + count * Block::kBytes);
    magnitude = kOfBlocks;
  }
  for (std::uint8_t* block = row; block < row + count * Block::kBytes; block += Block::kBytes) {
    const float scale = random.Near(magnitude / unit_magnitude);
    WriteScale<Block>(scale * random.Sign(), block);
    if constexpr (requires { Block::Low::Respell(block); }) Block::Low::Respell(block);
  }
}

void MakeRow(const WeightsInfo& info, float magnitude, Generator& random, std::uint8_t* row) {
  if (const std::optional<DType> dtype = DenseType(info.format)) {
    for (std::int64_t i = 0; i < info.inputs; ++i) {
      WriteFinite(random.Bell() * magnitude, *dtype, row + i * SizeOf(*dtype));
    }
  } else if (info.format == Format::kF8_E4M3) {
    MakeE4M3Row(info, magnitude, random, row);
  } else if (IsGrouped(info.format)) {
    MakeGroupedRow(info, magnitude, random, row);
  } else {
    blocks::Visit(info.format, [&]<typename Block>(Block) {
      MakeBlockRow<Block>(info, magnitude, random, row);
    });
  }
}

std::vector<std::int32_t> RandomInputOrder(const WeightsInfo& info, std::uint64_t seed) {
  std::vector<std::int32_t> order(info.reordered_columns, -1);
  if (order.empty()) return order;
  std::iota(order.begin(), order.begin() + info.inputs, 0);
  Generator random(seed, ~std::uint64_t{0});
  for (std::size_t i = order.size(); i > 1; --i) std::swap(order[i - 1], order[random.Next() % i]);
  return order;
}

}  // namespace

absl::StatusOr<WeightsSource> RandomWeights(const WeightsInfo& info, const RandomOptions& options) {
  NYBBLE_RETURN_IF_ERROR(ValidateWeightsInfo(info));
  if (!std::isfinite(options.magnitude)) {
    return InvalidArgument("a magnitude of %g is not finite", options.magnitude);
  }
  auto reader = [info, options](std::int64_t row, std::span<std::byte> bytes) {
    const std::size_t row_bytes = RowBytes(info);
    for (std::size_t at = 0; at < bytes.size(); at += row_bytes) {
      Generator random(options.seed, row++);
      MakeRow(info, options.magnitude, random, reinterpret_cast<std::uint8_t*>(&bytes[at]));
    }
    return absl::OkStatus();
  };
  return CatchOutOfMemory([&] {
    return WeightsSource::FromReader(info, reader, RandomInputOrder(info, options.seed));
  });
}

std::vector<float> RandomFloats(std::int64_t count, const RandomOptions& options) {
  std::vector<float> values(std::max<std::int64_t>(count, 0));
  Generator random(options.seed, ~std::uint64_t{1});
  for (float& value : values) value = random.Bell() * options.magnitude;
  return values;
}

}  // namespace nybble::testing
