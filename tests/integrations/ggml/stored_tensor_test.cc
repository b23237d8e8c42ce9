#include "integrations/ggml/stored_tensor.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "integrations/ggml/mapped_pages.h"
#include "integrations/ggml/versions.h"
#include "nybble/registry.h"
#include "nybble/testing/random_weights.h"
#include "tests/support/status_matchers.h"

namespace nybble::ggml {
namespace {

using ::nybble::testing::StatusIs;
using Bytes = std::vector<std::byte>;

Bytes RowsOf(const WeightsSource& source) {
  Bytes bytes(source.info().rows() * RowBytes(source.info()));
  EXPECT_OK(source.ReadRows(0, bytes));
  return bytes;
}

class StoredTensorTest : public ::testing::Test {
 protected:
  // Three matrices, whose rows do not fill their last panel.
  void Make(Format format) {
    tensor = Tensor::Dense(nullptr, format, {512, 19, 3, 1});
    memory = *backend->Allocate(*StoredTensor::BytesFor(*backend, tensor));
    tensor.data = memory.data();
    bytes = RowsOf(*testing::RandomWeights(tensor.AsWeights()));
    stored.emplace(*backend, tensor);
  }
  absl::Status Write(std::int64_t offset, std::int64_t size, bool is_weights = true) {
    return stored->Write(tensor.data + offset, std::span(bytes).subspan(offset, size), is_weights);
  }
  Bytes Read(std::int64_t offset, std::int64_t size) {
    Bytes piece(size);
    EXPECT_OK(stored->Read(tensor.data + offset, piece));
    return piece;
  }
  Bytes Slice(std::int64_t offset, std::int64_t size) const {
    return {bytes.begin() + offset, bytes.begin() + offset + size};
  }
  Bytes WeightsOf(const Tensor& view) { return RowsOf(*backend->Unpack(*stored->WeightsOf(view))); }
  bool IsInPlace(const Tensor& view) {
    const std::byte* packed = stored->WeightsOf(view)->storage().experts;
    return packed >= memory.data() && packed < memory.data() + memory.size();
  }
  std::int64_t size() const { return std::ssize(bytes); }

 public:
  std::unique_ptr<ComputeBackend> backend = *CreateBackend("cpu");
  Buffer memory;
  Tensor tensor;
  Bytes bytes;
  std::optional<StoredTensor> stored;
};

TEST_F(StoredTensorTest, PacksEveryFormatWithItsLastPieceInAnyOrder) {
  std::mt19937 random(1);
  for (const Format format : AllFormats()) {
    if (!BlockSizeOf(format)) continue;
    SCOPED_TRACE(FormatName(format));
    Make(format);
    constexpr std::int64_t kPiece = 997;
    std::vector<std::int64_t> offsets;
    for (std::int64_t offset = 0; offset < size(); offset += kPiece) offsets.push_back(offset);
    std::ranges::shuffle(offsets, random);
    for (const std::int64_t offset : offsets) {
      EXPECT_FALSE(stored->IsPacked());
      ASSERT_OK(Write(offset, std::min(kPiece, size() - offset)));
    }
    EXPECT_TRUE(stored->IsPacked());
    EXPECT_TRUE(IsInPlace(tensor));
    EXPECT_EQ(WeightsOf(tensor), bytes);
    EXPECT_EQ(Read(0, size()), bytes);
    EXPECT_EQ(Read(size() / 4, size() / 2 + 1), Slice(size() / 4, size() / 2 + 1));
  }
}

TEST_F(StoredTensorTest, KeepsTheRestWhenPartOfItIsWrittenAgain) {
  Make(Format::kQ4_K);
  ASSERT_OK(Write(0, size()));
  EXPECT_TRUE(stored->IsPacked());
  std::fill_n(bytes.begin() + 5001, 300, std::byte{7});
  ASSERT_OK(Write(5001, 300));
  EXPECT_EQ(Read(0, size()), bytes);
  EXPECT_EQ(WeightsOf(tensor), bytes);
}

TEST_F(StoredTensorTest, LosesNothingWhenPiecesOverlap) {
  Make(Format::kQ8_0);
  for (int time = 0; time < 3; ++time) ASSERT_OK(Write(0, size() / 2));
  ASSERT_OK(Write(size() / 2, size() - size() / 2));
  EXPECT_EQ(WeightsOf(tensor), bytes);
}

TEST_F(StoredTensorTest, LeavesOtherTensorsAsTheyAreUntilAProductNeedsThem) {
  Make(Format::kF32);
  ASSERT_OK(Write(0, size(), /*is_weights=*/false));
  EXPECT_EQ(Bytes(tensor.data, tensor.data + size()), bytes);
  EXPECT_EQ(WeightsOf(tensor), bytes);
  EXPECT_TRUE(stored->IsPacked());
}

TEST_F(StoredTensorTest, SharesWholeMatricesAndCopiesOtherViews) {
  Make(Format::kQ4_0);
  ASSERT_OK(Write(0, size()));
  const std::int64_t row = tensor.strides[1];
  const Tensor second = Tensor::Dense(tensor.data + 19 * row, tensor.format, {512, 19, 1, 1});
  EXPECT_TRUE(IsInPlace(second));
  EXPECT_EQ(WeightsOf(second), Slice(19 * row, 19 * row));
  const Tensor astride = Tensor::Dense(tensor.data + 5 * row, tensor.format, {512, 19, 1, 1});
  EXPECT_EQ(WeightsOf(astride), Slice(5 * row, 19 * row));
  EXPECT_EQ(*stored->WeightsOf(astride), *stored->WeightsOf(astride));

  Tensor right_halves = Tensor::Dense(tensor.data + row / 2, tensor.format, {256, 57, 1, 1});
  right_halves.strides[1] = row;
  for (const int value : {1, 2}) {
    bytes[row - 1] = static_cast<std::byte>(value);
    ASSERT_OK(Write(row - 1, 1));
    Bytes expected;
    for (std::int64_t at = row / 2; at < size(); at += row) {
      std::ranges::copy(Slice(at, row / 2), std::back_inserter(expected));
    }
    EXPECT_EQ(WeightsOf(right_halves), expected);
  }
}

TEST_F(StoredTensorTest, RefusesBytesOutsideItAndLosesNothing) {
  Make(Format::kQ4_0);
  ASSERT_OK(Write(0, size()));
  const auto refused = StatusIs(absl::StatusCode::kInvalidArgument, "outside");
  Bytes piece(2);
  EXPECT_THAT(stored->Write(tensor.data + size() - 1, piece, true), refused);
  EXPECT_THAT(stored->Read(tensor.data + size() - 1, piece), refused);
  EXPECT_THAT(stored->WeightsOf(Tensor::Dense(tensor.data, tensor.format, {512, 58, 1, 1})),
              refused);
  EXPECT_EQ(Read(0, size()), bytes);
}

// Of the mapping that starts at `address`.
std::int64_t ResidentKibibytes(const void* address) {
  std::ifstream mappings("/proc/self/smaps");
  const std::string start = absl::StrFormat("%x-", reinterpret_cast<std::uintptr_t>(address));
  std::string word;
  while (mappings >> word && !word.starts_with(start)) {
  }
  while (mappings >> word && word != "Rss:") {
  }
  std::int64_t kibibytes = -1;
  mappings >> kibibytes;
  return kibibytes;
}

TEST(ReleaseMappedPages, FreesOnlyWhatReadsTheSameAfterwards) {
  const std::vector<char> contents(1 << 20, 'a');
  const int file = memfd_create("weights", 0);
  ASSERT_EQ(write(file, contents.data(), contents.size()), std::ssize(contents));
  const auto map = [&](int access, int kind) {
    void* start = mmap(nullptr, contents.size(), access, kind | MAP_POPULATE, file, 0);
    return std::span(static_cast<char*>(start), contents.size());
  };

  const std::span<char> shared = map(PROT_READ, MAP_SHARED);
  EXPECT_EQ(ResidentKibibytes(shared.data()), 1024);
  ReleaseMappedPages(std::as_bytes(shared));
  EXPECT_EQ(ResidentKibibytes(shared.data()), 0);
  EXPECT_TRUE(std::ranges::equal(shared, contents));

  const std::span<char> edited = map(PROT_READ | PROT_WRITE, MAP_PRIVATE);
  std::ranges::fill(edited, 'b');
  mprotect(edited.data(), edited.size(), PROT_READ);
  ReleaseMappedPages(std::as_bytes(edited));
  EXPECT_EQ(std::ranges::count(edited, 'b'), std::ssize(edited));

  ReleaseMappedPages(std::as_bytes(std::span(contents)));
  EXPECT_EQ(std::ranges::count(contents, 'a'), std::ssize(contents));
  for (const std::span<char> each : {shared, edited}) munmap(each.data(), each.size());
  close(file);
}

TEST(FormatOf, NeedsAKnownIdWithTheSameBlocks) {
  EXPECT_EQ(FormatOf(12, {256, 144}), Format::kQ4_K);
  EXPECT_EQ(FormatOf(30, {1, 2}), Format::kBF16);
  EXPECT_EQ(FormatOf(12, {256, 148}), std::nullopt);
  EXPECT_EQ(FormatOf(26, {1, 4}), std::nullopt);  // I32
  EXPECT_EQ(FormatOf(1004, {32, 18}), std::nullopt);
}

TEST(CheckSameVersion, NeedsTheNumberAndTheCommit) {
  const Version built = {"1.0.0", "f5e6915aa0c1"};
  EXPECT_OK(CheckSameVersion(built, {"1.0.0", "f5e6915"}));
  EXPECT_OK(CheckSameVersion(built, {"1.0.0", "f5e6915-dirty"}));
  EXPECT_OK(CheckSameVersion({"1.0.0", "unknown"}, {"1.0.0", "unknown"}));
  for (const Version& other : {Version{"1.0.1", "f5e6915"}, Version{"1.0.0", "f5e6916"},
                               Version{"1.0.0", "unknown"}, Version{"1.0.0", ""}}) {
    EXPECT_THAT(CheckSameVersion(built, other),
                StatusIs(absl::StatusCode::kFailedPrecondition, "f5e6915aa0c1", other.number));
  }
}

}  // namespace
}  // namespace nybble::ggml
