// Files from other projects' writers, loaded onto every backend.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "nybble/load_model.h"
#include "nybble/model_file.h"
#include "nybble/testing/random_weights.h"
#include "ops/reference/reference.h"
#include "tests/formats/every_backend.h"
#include "tests/formats/test_files.h"

namespace nybble::testing {
namespace {

using Code = absl::StatusCode;

class Loading : public OnEveryBackend {
 protected:
  // NAME.expected holds what the writer's own decoder makes of NAME.
  void ExpectMatchesItsWriter(const std::string& fixture, std::size_t count,
                              std::string_view left_out = "") {
    ASSERT_OK_AND_ASSIGN(const ModelFile model, ModelFile::Open(Fixture(fixture)));
    ASSERT_OK_AND_ASSIGN(const std::vector<Weights> loaded,
                         LoadModel(*backend_, model, {.filter = [&](const TensorInfo& tensor) {
                           return !tensor.name.ends_with(".expected") &&
                                  !tensor.name.ends_with(".input_scale") && tensor.name != left_out;
                         }}));
    ASSERT_EQ(loaded.size(), count);
    for (const Weights& weights : loaded) {
      ASSERT_OK_AND_ASSIGN(const auto expected, model.ReadFloats(weights.name() + ".expected"));
      EXPECT_EQ(model.ReadFloats(weights.name()).value(), expected) << weights.name();
      ExpectDequantizes(weights, expected);
    }
  }

  absl::StatusOr<std::vector<float>> Multiply(const Weights& weights, std::span<const float> x) {
    const std::int64_t rows = std::ssize(x) / weights.info().inputs;
    NYBBLE_ASSIGN_OR_RETURN(const Buffer buffer, backend_->Allocate(4 * std::ssize(x)));
    NYBBLE_ASSIGN_OR_RETURN(Stream stream, backend_->CreateStream());
    NYBBLE_RETURN_IF_ERROR(stream.Run(Upload{std::as_bytes(x), buffer.data()}));
    NYBBLE_RETURN_IF_ERROR(stream.Synchronize());
    return ResultOf(
        Linear{.weights = weights, .x = buffer.View(DType::kF32, rows, weights.info().inputs)},
        rows, weights.info().outputs);
  }
};

TEST_P(Loading, EveryGgufTypeMatchesThePythonPackage) {
  ExpectMatchesItsWriter("types.gguf", AllFormats().size() - 2);  // All but kInt4 and kInt8.
}

TEST_P(Loading, Fp8MatchesTransformers) { ExpectMatchesItsWriter("transformers-fp8", 5); }
TEST_P(Loading, Mxfp4MatchesTransformers) { ExpectMatchesItsWriter("gpt-oss", 1); }
TEST_P(Loading, Fp8AndNvfp4MatchModelOpt) { ExpectMatchesItsWriter("modelopt", 4); }

TEST_P(Loading, EveryPackingMatchesAutoRound) {
  for (const char* folder : {"auto-round", "auto-round-gptq", "auto-round-awq"}) {
    ExpectMatchesItsWriter(folder, 2);
  }
}

TEST_P(Loading, SmallFloatsMatchCompressedTensors) {
  ExpectMatchesItsWriter("compressed-floats", 5, "nvfp4");
  // It divides by the scale of the whole, where Nybble multiplies by its reciprocal.
  ASSERT_OK_AND_ASSIGN(const ModelFile model, ModelFile::Open(Fixture("compressed-floats")));
  EXPECT_THAT(
      model.ReadFloats("nvfp4").value(),
      ::testing::Pointwise(::testing::FloatEq(), model.ReadFloats("nvfp4.expected").value()));
}

TEST_P(Loading, GptqMatchesAutoGptq) { ExpectMatchesItsWriter("autogptq", 6); }

TEST_P(Loading, GptqMatchesGptqModel) {
  ExpectMatchesItsWriter("gptqmodel-v1", 4);
  ExpectMatchesItsWriter("gptqmodel-v2", 4);
}

TEST_P(Loading, AwqMatchesAutoAwq) { ExpectMatchesItsWriter("awq", 1); }

TEST_P(Loading, CompressedTensorsMatchesItsPackage) {
  ExpectMatchesItsWriter("compressed-tensors", 8);
}

TEST_P(Loading, TheSameWeightsSavedAsGptqV1AndV2GiveTheSameProduct) {
  ASSERT_NE(ReadFile(Fixture("gptqmodel-v1/model.safetensors")),
            ReadFile(Fixture("gptqmodel-v2/model.safetensors")));
  ASSERT_OK_AND_ASSIGN(const ModelFile v1, ModelFile::Open(Fixture("gptqmodel-v1")));
  ASSERT_OK_AND_ASSIGN(const ModelFile v2, ModelFile::Open(Fixture("gptqmodel-v2")));
  ASSERT_OK(LoadModel(*backend_, v1, {.name_prefix = "v1/"}));
  ASSERT_OK(LoadModel(*backend_, v2, {.name_prefix = "v2/"}));
  const double bound = reference::ErrorBound({.arithmetic = backend_->Describe().arithmetic});
  for (const std::string name : {"bits_2", "bits_3", "bits_4", "bits_8"}) {
    for (const std::int64_t rows : {1, 40}) {
      const std::vector<float> x = RandomFloats(rows * 64);
      ASSERT_OK_AND_ASSIGN(const auto first,
                           Multiply(backend_->FindWeights("v1/" + name).value(), x));
      ASSERT_OK_AND_ASSIGN(const auto second,
                           Multiply(backend_->FindWeights("v2/" + name).value(), x));
      EXPECT_EQ(first, second) << name;
      ASSERT_OK_AND_ASSIGN(const reference::Product expected,
                           reference::Multiply(v2.Source(name + ".expected").value(), x));
      EXPECT_LE(reference::Compare(first, expected).error, bound) << name;
    }
  }
}

TEST_P(Loading, ReportsProgressOnTheCallingThread) {
  ASSERT_OK_AND_ASSIGN(const ModelFile model, ModelFile::Open(Fixture("types.gguf")));
  for (const int threads : {1, 4}) {
    LoadProgress last;
    const auto record = [&, caller = std::this_thread::get_id()](const LoadProgress& now) {
      EXPECT_EQ(std::this_thread::get_id(), caller);
      EXPECT_EQ(now.tensors_done, last.tensors_done + 1);
      EXPECT_EQ(now.bytes_done, last.bytes_done + model.FindTensor(now.tensor)->bytes);
      last = now;
      return true;
    };
    ASSERT_OK_AND_ASSIGN(const auto loaded,
                         LoadModel(*backend_, model, {.progress = record, .threads = threads}));
    EXPECT_EQ(last.tensors_done, model.tensors().size());
    EXPECT_EQ(last.tensors_total, model.tensors().size());
    EXPECT_EQ(last.bytes_done, last.bytes_total);
    EXPECT_EQ(backend_->CachedWeightCount(), model.tensors().size());
    EXPECT_EQ(loaded[5].name(), model.tensors()[5].name);
    EXPECT_EQ(backend_->FindWeights(loaded[5].name()).value(), loaded[5]);
  }
}

TEST_P(Loading, CanLeaveTheCacheAlone) {
  ASSERT_OK_AND_ASSIGN(const ModelFile model, ModelFile::Open(Fixture("types.gguf")));
  EXPECT_EQ(PackModel(*backend_, model).value().size(), model.tensors().size());
  ASSERT_OK_AND_ASSIGN(const std::vector<Weights> two,
                       PackSources(*backend_, {*model.Source("Q8_0"), *model.Source("Q4_K")}));
  EXPECT_EQ(two.at(0).name(), "Q8_0");
  EXPECT_EQ(two.at(1).info().format, Format::kQ4_K);
  EXPECT_EQ(backend_->CachedWeightCount(), 0);
}

TEST_P(Loading, IsAllOrNothing) {
  const TempFolder folder;
  const std::string path = folder.Write("model.gguf", ReadFile(Fixture("types.gguf")));
  ASSERT_OK_AND_ASSIGN(const ModelFile model, ModelFile::Open(path));
  ASSERT_OK_AND_ASSIGN(const Weights before,
                       backend_->Pack(model.Source("F16").value().Named("Q4_K")));
  ASSERT_OK(backend_->CacheWeights({&before, 1}));

  const auto stop_at_last = [](const LoadProgress& now) {
    return now.tensors_done < now.tensors_total;
  };
  EXPECT_THAT(LoadModel(*backend_, model, {.progress = stop_at_last}), StatusIs(Code::kCancelled));
  EXPECT_THAT(LoadModel(*backend_, model, {.progress = [](const LoadProgress&) { return false; }}),
              StatusIs(Code::kCancelled));
  EXPECT_THAT(LoadModel(*backend_, model, {.threads = -1}), StatusIs(Code::kInvalidArgument, "-1"));

  ASSERT_OK_AND_ASSIGN(Stream stream, backend_->CreateStream());
  ASSERT_OK(stream.BeginCapture());
  EXPECT_THAT(LoadModel(*backend_, model, {.threads = 4}), StatusIs(Code::kFailedPrecondition));
  EXPECT_OK(stream.EndCapture());

  std::filesystem::resize_file(path, std::filesystem::file_size(path) - 100);
  for (const int threads : {1, 4}) {
    EXPECT_THAT(LoadModel(*backend_, model, {.threads = threads}),
                StatusIs(Code::kDataLoss, "tensor", "shrunk"));
  }
  EXPECT_EQ(backend_->CachedWeightCount(), 1);
  EXPECT_EQ(backend_->FindWeights("Q4_K").value(), before);
}

TEST_P(Loading, RefusesAnUnreadTypeUnlessItIsLeftOut) {
  const TempFolder folder;
  const std::string file = GgufWriter()
                               .Tensor("fine", {2}, 0, std::string(8, 0))
                               .Tensor("positions", {1}, 27, std::string(8, 0))
                               .Tensor("empty", {0}, 0, "")
                               .Tensor("tiny", {256}, 15, std::string(292, 0))
                               .Finish();
  ASSERT_OK_AND_ASSIGN(const ModelFile model, ModelFile::Open(folder.Write("m.gguf", file)));
  EXPECT_THAT(LoadModel(*backend_, model), StatusIs(Code::kUnimplemented, "tiny", "Q8_K"));
  EXPECT_OK(LoadModel(*backend_, model, {.filter = [](const TensorInfo&) { return false; }}));
  EXPECT_EQ(backend_->CachedWeightCount(), 0);
  EXPECT_OK(LoadModel(*backend_, model, {.filter = [](const TensorInfo& tensor) {
    return HoldsWeights(tensor) && tensor.format;
  }}));
  EXPECT_EQ(backend_->CachedWeightCount(), 1);
}

INSTANTIATE_ON_EVERY_BACKEND(Loading);

}  // namespace
}  // namespace nybble::testing
