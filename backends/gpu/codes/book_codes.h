// The `SliceCodes` of formats with a codebook. An entry is neighbouring columns of one row, of
// which a lane needs only two. So each lane looks up another entry, and the lanes exchange their
// parts.

#ifndef NYBBLE_BACKENDS_GPU_CODES_BOOK_CODES_H_
#define NYBBLE_BACKENDS_GPU_CODES_BOOK_CODES_H_

#include <cstdint>

#include "backends/gpu/codes/pairs.h"
#include "backends/gpu/device_books.h"
#include "base/device_code.h"

namespace nybble::gpu {

// A lane's indices and signs in one slice.
template <typename Tiles>
class BookSlice {
  using Plane = typename Tiles::LowPlane;
  using Indices = typename Tiles::BlockFormat::Low;
  static constexpr int kInWord = Indices::kIndexBits <= 8 ? 4 : 2;

 public:
  // `book` is the format's `spread_book`, or a copy of it.
  NYBBLE_DEVICE void Load(const std::uint8_t* tile, int lane, int slice,
                          const void* book = &spread_book<typename Tiles::BlockFormat>) {
    book_ = static_cast<const std::uint8_t*>(book);
    lane_ = lane;
    NYBBLE_UNROLL
    for (int n = 0; n < Plane::kSliceIndices; n += kInWord) {
      indices_[n / kInWord] = Plane::Read(tile, lane, slice * Plane::kSliceIndices + n, kInWord);
    }
    if constexpr (kHasSigns) signs_.Load(tile + Tiles::kHighPlaneAt, lane, slice);
  }

 protected:
  static constexpr bool kHasSigns = Tiles::kHighBits != 0;

  // The spread entry of the lane's `n`th index.
  NYBBLE_DEVICE std::uint32_t Entry(int n) const {
    const std::uint32_t word = indices_[n / kInWord];
    const int first_bit = n % kInWord * Indices::kIndexBits;
    const std::uint32_t offset = MoveBits(word, first_bit, 2) & ((4 << Indices::kBookBits) - 4);
    const std::uint32_t entry = *reinterpret_cast<const std::uint32_t*>(book_ + offset);
    if constexpr (!Indices::kHasSharedBit) return entry;
    return entry + (word >> (first_bit + Indices::kBookBits) & 1) * 0x44444444;
  }

  NYBBLE_DEVICE int lane() const { return lane_; }
  NYBBLE_DEVICE std::uint32_t Signs(int index, int to) const { return signs_.Moved(index, to); }

 private:
  const std::uint8_t* book_;
  int lane_;
  std::uint32_t indices_[Plane::kSliceIndices / kInWord];
  SliceWords<typename Tiles::HighPlane> signs_;
};

// An entry is a nibble for each of eight codes, and a code with its sign is one of eight levels.
template <typename Tiles, typename Math>
class OctetCodes : public BookSlice<Tiles> {
  using Block = typename Tiles::BlockFormat;

 public:
  static constexpr int kCentre = -Block::kLowestLevel;
  static constexpr int kLargest = Block::kLargestMagnitude;
  static constexpr int PlainExponent(int /*pair*/) { return kSubnormalExponent; }

  NYBBLE_DEVICE StepPairs Plain(int step) const { return Bytes(step).Plain(); }
  NYBBLE_DEVICE StepPairs Centred(int step, int shrink = 0) const {
    return Bytes(step).Centred(kCentre, shrink);
  }

 private:
  static constexpr std::uint32_t PlainCodes(int first_code) {
    std::uint32_t bytes = 0;
    for (int i = 0; i < 4; ++i) bytes |= (Block::Level(first_code + i) + kCentre) << 8 * i;
    return bytes;
  }

  NYBBLE_DEVICE StepBytes<Math> Bytes(int step) const {
    // Four lanes transpose their entries' bytes.
    std::uint32_t codes = this->Entry(step);
    codes = Math::PermuteBytes(codes, Math::FromLaneApart(codes, 1),
                               (this->lane() & 1) == 0 ? 0x6240 : 0x3715);
    codes = Math::PermuteBytes(codes, Math::FromLaneApart(codes, 2),
                               (this->lane() & 2) == 0 ? 0x5410 : 0x3276);
    if constexpr (BookSlice<Tiles>::kHasSigns) {
      codes = Math::MaskAndSet(this->Signs(8 * step, 2), 0x44444444, codes);
    }
    constexpr std::uint32_t kFirst = PlainCodes(0);
    constexpr std::uint32_t kSecond = PlainCodes(4);
    const std::uint32_t first = Math::InRegister(kFirst);
    return {Math::PermuteBytes(first, kSecond, codes),
            Math::PermuteBytes(first, kSecond, codes >> 16)};
  }
};

// An entry is a byte for each of four levels, and a sign becomes that of a half.
template <typename Tiles, typename Math>
class QuartetCodes : public BookSlice<Tiles> {
  using Block = typename Tiles::BlockFormat;

 public:
  static constexpr int kCentre = -kLowestInBook<Block>;
  static constexpr int kLargest = Block::kLargestMagnitude;
  static constexpr int PlainExponent(int /*pair*/) { return kSubnormalExponent; }

  // Of two lanes, the even one looks up row r and the odd one row r + 8.
  NYBBLE_DEVICE StepPairs Plain(int step) const {
    const bool is_even = (this->lane() & 1) == 0;
    StepPairs result;
    NYBBLE_UNROLL
    for (int first = 0; first < 4; first += 2) {
      const std::uint32_t own = this->Entry(2 * step + first / 2);
      const std::uint64_t both = own | std::uint64_t{Math::FromLaneApart(own, 1)} << 32;
      result.pairs[first] = Math::LookUpOrZero(both, is_even ? 0x8180 : 0x8786);
      result.pairs[first + 1] = Math::LookUpOrZero(both, is_even ? 0x8584 : 0x8382);
    }
    NYBBLE_UNROLL
    for (int i = 0; i < 4 && BookSlice<Tiles>::kHasSigns; ++i) {
      result.pairs[i] =
          Math::MaskAndSet(this->Signs(8 * step + 2 * i, 15), kSigns, result.pairs[i]);
    }
    return result;
  }

  // No half is as large as the whole factor.
  NYBBLE_DEVICE StepPairs Centred(int step, int shrink = 0) const {
    constexpr int kHalfway = kSubnormalExponent / 2;
    static_assert(kCentre <= 1);
    const StepPairs plain = Plain(step);
    return EachPair(0, [&](int i) {
      return Math::MultiplyAddHalves(Math::MultiplyHalves(plain.pairs[i], PowersOfTwo(kHalfway)),
                                     PowersOfTwo(kHalfway - shrink),
                                     kCentre == 0 ? 0 : kSigns | PowersOfTwo(-shrink));
    });
  }
};

}  // namespace nybble::gpu

#endif  // NYBBLE_BACKENDS_GPU_CODES_BOOK_CODES_H_
