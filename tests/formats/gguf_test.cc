#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/stat.h>

#include <filesystem>
#include <fstream>
#include <string>
#include <utility>
#include <vector>

#include "nybble/model_file.h"
#include "tests/formats/test_files.h"
#include "tests/support/status_matchers.h"
#include "tests/support/test_data.h"

namespace nybble::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using Code = absl::StatusCode;

constexpr std::uint32_t kF32 = 0;
constexpr std::uint64_t kHuge = std::uint64_t{1} << 60;

std::string Floats(const std::vector<float>& values) { return BytesOf(values); }

class Gguf : public ::testing::Test {
 protected:
  absl::StatusOr<ModelFile> Open(const std::string& contents) {
    return ModelFile::Open(folder_.Write("model.gguf", contents));
  }
  void ExpectDamaged(const std::string& contents, const char* cause) {
    EXPECT_THAT(Open(contents), StatusIs(Code::kDataLoss, "model.gguf", cause));
  }
  // Shard i holds the one tensor "t<i>", with the value i.
  std::string WriteShard(int number, int count, int claimed_number = 0, int tensors = 0) {
    GgufWriter writer;
    writer.U32("split.no", (claimed_number != 0 ? claimed_number : number) - 1)
        .U32("split.count", count)
        .U32("split.tensors.count", tensors != 0 ? tensors : count)
        .U32("from", number)
        .Tensor("t" + std::to_string(number), {1}, kF32, Floats({static_cast<float>(number)}));
    return folder_.Write(absl::StrFormat("m-%05d-of-%05d.gguf", number, count), writer.Finish());
  }

  TempFolder folder_;
};

void ExpectSameTensors(const ModelFile& model, const ModelFile& other) {
  ASSERT_FALSE(model.tensors().empty());
  for (const TensorInfo& tensor : model.tensors()) {
    ASSERT_OK_AND_ASSIGN(const auto values, model.ReadFloats(tensor.name));
    ASSERT_OK_AND_ASSIGN(const auto expected, other.ReadFloats(tensor.name));
    EXPECT_TRUE(values == expected) << tensor.name;
    EXPECT_EQ(tensor.shape, other.FindTensor(tensor.name)->shape);
  }
}

TEST_F(Gguf, ReadsMetadataInBothByteOrders) {
  for (const char* name : {"types.gguf", "big-endian.gguf"}) {
    ASSERT_OK_AND_ASSIGN(const ModelFile model, ModelFile::Open(Fixture(name)));
    const Metadata& metadata = model.metadata();
    EXPECT_EQ(metadata.Text("general.architecture").value_or(""), "fixture");
    EXPECT_EQ(metadata.Integer("small").value_or(0), -3);
    EXPECT_EQ(metadata.Real("small").value_or(0), -3);
    EXPECT_EQ(metadata.Real("real").value_or(0), 0.25);
    EXPECT_TRUE(metadata.Boolean("flag").value_or(false));
    EXPECT_TRUE(metadata.entries().at("large") == MetadataValue{(std::uint64_t{1} << 63) + 1});
    ASSERT_OK_AND_ASSIGN(const auto integers, metadata.Integers("integers"));
    ASSERT_OK_AND_ASSIGN(const auto reals, metadata.Reals("reals"));
    ASSERT_OK_AND_ASSIGN(const auto texts, metadata.Texts("texts"));
    EXPECT_THAT(std::vector(integers.begin(), integers.end()), ElementsAre(1, -2, 70000));
    EXPECT_THAT(std::vector(reals.begin(), reals.end()), ElementsAre(0.5, -1.5));
    EXPECT_THAT(std::vector(texts.begin(), texts.end()), ElementsAre("a", "", "é"));
    EXPECT_THAT(metadata.Integer("real"), StatusIs(Code::kInvalidArgument, "real", "integer"));
    EXPECT_THAT(metadata.Text("absent"), StatusIs(Code::kNotFound, "absent"));
  }
}

TEST_F(Gguf, SwapsBigEndianBlocks) {
  ASSERT_OK_AND_ASSIGN(const ModelFile big, ModelFile::Open(Fixture("big-endian.gguf")));
  ASSERT_OK_AND_ASSIGN(const ModelFile little, ModelFile::Open(Fixture("types.gguf")));
  EXPECT_EQ(big.tensors().size(), 8);
  ExpectSameTensors(big, little);

  std::string file = ReadFile(Fixture("big-endian.gguf"));
  file[file.find("Q4_0") + 4 + 4 + 16 + 3] = 20;  // IQ4_NL has the same size.
  ASSERT_OK_AND_ASSIGN(const ModelFile retyped, Open(file));
  EXPECT_THAT(retyped.Source("Q4_0"), StatusIs(Code::kUnimplemented, "IQ4_NL", "big-endian"));
}

TEST_F(Gguf, ReadsVersionsOneToThreeAndEveryRank) {
  const std::string data = Floats({0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11});
  for (const int version : {1, 2, 3}) {
    ASSERT_OK_AND_ASSIGN(const ModelFile model, Open(GgufWriter(version)
                                                         .Tensor("scalar", {}, kF32, Floats({7}))
                                                         .Tensor("vector", {12}, kF32, data)
                                                         .Tensor("empty", {4, 0}, kF32, "")
                                                         .Tensor("stack", {2, 2, 3}, kF32, data)
                                                         .Tensor("kernel", {2, 1, 2, 3}, kF32, data)
                                                         .Finish()));
    const auto info = [&](const char* name) { return model.Source(name).value().info(); };
    EXPECT_EQ(info("scalar"), (WeightsInfo{Format::kF32, 1, 1}));
    EXPECT_EQ(info("vector"), (WeightsInfo{Format::kF32, 1, 12}));
    EXPECT_EQ(info("stack"), (WeightsInfo{Format::kF32, 2, 2, 3}));
    EXPECT_EQ(info("kernel"), (WeightsInfo{Format::kF32, 3, 4}));
    EXPECT_THAT(model.FindTensor("stack")->shape, ElementsAre(3, 2, 2));
    EXPECT_EQ(Floats(model.ReadFloats("stack").value()), data);
    EXPECT_TRUE(model.ReadFloats("empty").value().empty());
    EXPECT_THAT(model.Source("empty"), StatusIs(Code::kInvalidArgument, "empty", "0 outputs"));
    EXPECT_THAT(model.Source("other"), StatusIs(Code::kNotFound, "model.gguf", "other"));
  }
  EXPECT_THAT(Open(GgufWriter(4).Finish()), StatusIs(Code::kUnimplemented, "version 4"));
}

TEST_F(Gguf, AScaleTensorMultipliesSmallFloats) {
  // In E4M3, 0x38 is 1 and 0xC4 is -3. In E2M1, 7 is 6.
  const std::string nvfp4 = std::string(4, '\x38') + std::string(32, '\x77');
  ASSERT_OK_AND_ASSIGN(const ModelFile model,
                       Open(GgufWriter()
                                .Tensor("a.scale", {1}, kF32, Floats({0.5}))
                                .Tensor("a.weight", {2, 2}, 43, "\x38\xC4\xC4\x38")
                                .Tensor("a.input_scale", {1}, kF32, Floats({7}))
                                .Tensor("b.weight", {64, 1, 2}, 40, nvfp4 + nvfp4)
                                .Tensor("b.scale", {2}, kF32, Floats({2, 0.25}))
                                .Tensor("bare.weight", {2}, 43, "\x38\xC4")
                                .Tensor("odd.weight", {2, 2}, 43, "\x38\xC4\xC4\x38")
                                .Tensor("odd.scale", {2}, kF32, Floats({1, 2}))
                                .Finish()));
  EXPECT_EQ(model.tensors().size(), 4);
  EXPECT_THAT(model.ReadFloats("a.weight").value(), ElementsAre(0.5, -1.5, -1.5, 0.5));
  std::vector<float> experts(64, 12);
  experts.resize(128, 1.5);
  EXPECT_EQ(model.ReadFloats("b.weight").value(), experts);
  EXPECT_THAT(model.ReadFloats("bare.weight").value(), ElementsAre(1, -3));
  EXPECT_THAT(model.Source("odd.weight"), StatusIs(Code::kUnimplemented, "odd.scale"));
}

TEST_F(Gguf, ListsOtherTypesAndRefusesThemOnlyInUse) {
  GgufWriter writer;
  writer.Key("general.architecture", 8, writer.String("gptoss"))
      .Tensor("small", {256, 2}, 15, std::string(584, 0))
      .Tensor("forked", {256}, 140, std::string(100, 0))
      .Tensor("ollama", {32}, 4, std::string(17, 0))
      .Tensor("fine", {1}, kF32, Floats({5}));
  ASSERT_OK_AND_ASSIGN(const ModelFile model, Open(writer.Finish()));
  EXPECT_EQ(model.tensors()[0].bytes, 584);
  EXPECT_THAT(model.Source("small"), StatusIs(Code::kUnimplemented, "small", "Q8_K"));
  EXPECT_THAT(model.Source("forked"), StatusIs(Code::kUnimplemented, "type 140"));
  EXPECT_THAT(model.Source("ollama"), StatusIs(Code::kUnimplemented, "MXFP4_OLLAMA"));
  EXPECT_THAT(model.ReadFloats("fine").value(), ElementsAre(5));
}

TEST_F(Gguf, OpensASplitModelByAnyShard) {
  constexpr int kShards = 100;  // More than stay open.
  std::vector<std::string> paths = {folder_.path()};
  for (int number = 1; number <= kShards; ++number) paths.push_back(WriteShard(number, kShards));
  for (const int opened : {0, 1, 2, kShards}) {
    ASSERT_OK_AND_ASSIGN(const ModelFile model, ModelFile::Open(paths[opened]));
    EXPECT_EQ(model.files().size(), kShards);
    EXPECT_EQ(model.metadata().Integer("from").value_or(0), 1);
    EXPECT_THAT(model.ReadFloats("t2").value(), ElementsAre(2));
    EXPECT_THAT(model.ReadFloats("t99").value(), ElementsAre(99));
  }
  ASSERT_OK_AND_ASSIGN(const ModelFile model, ModelFile::Open(paths[1]));
  std::filesystem::rename(paths[98], paths[99]);
  EXPECT_THAT(model.ReadFloats("t99"), StatusIs(Code::kDataLoss, "replaced"));
}

TEST_F(Gguf, NamesWhatIsWrongWithShards) {
  const std::string first = WriteShard(1, 2);
  EXPECT_THAT(ModelFile::Open(first),
              StatusIs(Code::kNotFound, "shard 2 of 2", "m-00002-of-00002"));
  folder_.Write("m-00002-of-00002.gguf", "version https://git-lfs.github.com/spec/v1\n");
  EXPECT_THAT(ModelFile::Open(first), StatusIs(Code::kDataLoss, "m-00002", "Git LFS"));
  WriteShard(2, 2, /*claimed_number=*/1);
  EXPECT_THAT(ModelFile::Open(first), StatusIs(Code::kDataLoss, "shard 2 of 2"));
  WriteShard(2, 2);
  WriteShard(1, 2, 1, /*tensors=*/5);
  EXPECT_THAT(ModelFile::Open(first), StatusIs(Code::kDataLoss, "should hold 5"));
  EXPECT_THAT(Open(ReadFile(first)), StatusIs(Code::kNotFound, "NAME-00001-of-00002.gguf"));
}

TEST_F(Gguf, RefusesCountsBeforeAllocating) {
  const GgufWriter v3;
  const std::string start = "GGUF" + LittleEndian(3, 4);
  ExpectDamaged(start + v3.Count(kHuge) + v3.Count(0), "limit of 4000000");
  ExpectDamaged(start + v3.Count(0) + v3.Count(1'000'001), "limit of 1000000");
  ExpectDamaged(start + v3.Count(3'000'000) + v3.Count(0), "truncated");
  ExpectDamaged(GgufWriter().Key("k", 8, v3.Count(kHuge)).Finish(), "1 GiB");
  ExpectDamaged(GgufWriter().Key("k", 8, v3.Count(1 << 29)).Finish(), "truncated");
  ExpectDamaged(GgufWriter().Key("k", 9, LittleEndian(10, 4) + v3.Count(kHuge * 2)).Finish(),
                "1 GiB");
  ExpectDamaged(GgufWriter().Tensor("t", {kHuge, 16}, kF32, "x").Finish(), "overflows");
  ExpectDamaged(GgufWriter().Tensor("t", {kHuge * 4}, kF32, "x").Finish(), "overflows");
  ExpectDamaged(GgufWriter().Tensor("t", {kHuge * 8}, kF32, "x").Finish(), "overflows");
  ExpectDamaged(GgufWriter().Tensor("t", {0, kHuge, kHuge}, kF32, "x").Finish(), "overflows");
  ExpectDamaged(GgufWriter().Tensor("t", {kHuge}, kF32, "x").Finish(), "truncated");
  ExpectDamaged(GgufWriter().Tensor("t", std::vector<std::uint64_t>(33, 1), kF32, "x").Finish(),
                "33 extents");

  std::string nested = LittleEndian(0, 4) + v3.Count(0);
  for (int depth = 1; depth < 8; ++depth) nested.insert(0, LittleEndian(9, 4) + v3.Count(1));
  EXPECT_OK(Open(GgufWriter().Key("k", 9, nested).Finish()));
  ExpectDamaged(GgufWriter().Key("k", 9, LittleEndian(9, 4) + v3.Count(1) + nested).Finish(),
                "8 deep");

  ASSERT_OK_AND_ASSIGN(
      const ModelFile crowd,
      Open(GgufWriter().Tensor("t", {1, 1, 65537}, kF32, std::string(4 * 65537, 0)).Finish()));
  EXPECT_THAT(crowd.Source("t"), StatusIs(Code::kInvalidArgument, "65536 experts"));
}

TEST_F(Gguf, RefusesContradictions) {
  const std::string one = Floats({1});
  ExpectDamaged(GgufWriter().Key("k", 13, "x").Finish(), "13 is not a type");
  ExpectDamaged(GgufWriter().U32("general.alignment", 0).Finish(), "alignment");
  ExpectDamaged(GgufWriter().U32("k", 1).U32("k", 2).Finish(), "twice");
  EXPECT_OK(Open(GgufWriter().U32("k", 1).U32("k", 1).Finish()));
  ExpectDamaged(GgufWriter().Tensor("t", {100}, 12, one).Finish(), "block of 256");
  ExpectDamaged(GgufWriter().Tensor("t", {1}, kF32, one + one, 4).Finish(), "offset 4");
  ExpectDamaged(GgufWriter().Tensor("t", {1}, kF32, one, -32).Finish(), "offset");
  ExpectDamaged(GgufWriter().Tensor("a", {1}, kF32, one).Tensor("b", {1}, kF32, one, 0).Finish(),
                "overlap");
  ExpectDamaged(GgufWriter().Tensor("\x1b", {1}, kF32, one).Tensor("\x1b", {1}, kF32, one).Finish(),
                R"(two tensors are named "\x1b")");
}

TEST_F(Gguf, RefusesEveryTruncation) {
  GgufWriter writer;
  const std::string file =
      writer.Key("texts", 9, LittleEndian(8, 4) + writer.Count(1) + writer.String("word"))
          .Tensor("a", {32, 2}, 8, std::string(68, 1))
          .Tensor("b", {2}, kF32, Floats({1, 2}))
          .Finish();
  ASSERT_OK(Open(file));
  for (std::size_t size = 0; size < file.size(); ++size) {
    ExpectDamaged(file.substr(0, size), "download may not have finished");
  }
}

TEST_F(Gguf, ATrueShapeInTheMetadataPrevails) {
  const auto with_rows = [&](int rows) {
    GgufWriter writer;
    const std::string shape = BytesOf<std::int32_t>({rows, 3});
    writer.Key("comfy.gguf.orig_shape.w", 9, LittleEndian(5, 4) + writer.Count(2) + shape);
    return Open(writer.Tensor("w", {2, 3}, kF32, Floats({1, 2, 3, 4, 5, 6})).Finish());
  };
  EXPECT_EQ(with_rows(2)->Source("w").value().info(), (WeightsInfo{Format::kF32, 2, 3}));
  EXPECT_THAT(with_rows(4)->Source("w"), StatusIs(Code::kDataLoss, "orig_shape"));
}

TEST_F(Gguf, AFileThatIsOverwrittenGivesAStatus) {
  const std::string path = folder_.Write("model.gguf", ReadFile(Fixture("types.gguf")));
  last_write_time(std::filesystem::path(path), std::filesystem::file_time_type());
  ASSERT_OK_AND_ASSIGN(const ModelFile model, ModelFile::Open(path));
  std::fstream(path).seekp(-4, std::ios::end) << "half";
  EXPECT_THAT(model.ReadFloats("Q4_K"), StatusIs(Code::kDataLoss, "changed"));
}

TEST_F(Gguf, AFileThatShrinksGivesAStatus) {
  ASSERT_OK_AND_ASSIGN(const ModelFile model, Open(ReadFile(Fixture("types.gguf"))));
  std::filesystem::resize_file(folder_ / "model.gguf", 2000);
  EXPECT_THAT(model.ReadFloats("Q4_K"), StatusIs(Code::kDataLoss, "shrunk"));
}

TEST_F(Gguf, SaysWhatAForeignFileIs) {
  ExpectDamaged("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS");
  ExpectDamaged("\n<!DOCTYPE html><html>", "web page");
  ExpectDamaged("PK\3\4 and the rest", "PyTorch");
  ExpectDamaged("tjgg and the rest", "before GGUF");
  ExpectDamaged(std::string(4096, 0), "zeros");
  ExpectDamaged("Dear reader, hello", "not a GGUF or safetensors file");
  EXPECT_THAT(ModelFile::Open(folder_ / "absent"), StatusIs(Code::kNotFound, "absent", "No such"));
  EXPECT_THAT(ModelFile::Open(""), StatusIs(Code::kInvalidArgument, "empty"));
  EXPECT_THAT(ModelFile::Open(folder_.path() + '\0'),
              StatusIs(Code::kInvalidArgument, "zero byte"));
  ASSERT_EQ(mkfifo((folder_ / "pipe").c_str(), 0600), 0);
  EXPECT_THAT(ModelFile::Open(folder_ / "pipe"), StatusIs(Code::kInvalidArgument, "regular file"));
}

TEST(PublicSamples, TwinsHoldTheSameWeights) {
  for (const auto& [name, twin] : std::vector<std::pair<std::string, std::string>>{
           {"crabml/tinyllamas-stories-260k-f32.gguf", "go-llama/stories260K.gguf"},
           {"ferrox/ferrox_real_test.gguf", "ferrox/ferrox_real_test_split-00002-of-00003.gguf"},
           {"zackshen/test-be-v3.gguf", "zackshen/test-le-v3.gguf"}}) {
    TEST_DATA_OR_SKIP(path, "gguf/" + name);
    TEST_DATA_OR_SKIP(twin_path, "gguf/" + twin);
    ASSERT_OK_AND_ASSIGN(const ModelFile model, ModelFile::Open(path));
    ASSERT_OK_AND_ASSIGN(const ModelFile other, ModelFile::Open(twin_path));
    ExpectSameTensors(model, other);
    if (name.starts_with("zackshen")) {
      EXPECT_THAT(model.ReadFloats("tensor3").value(), Each(102));
    }
  }
}

TEST(PublicSamples, HoldWhatTheirSourcesSay) {
  TEST_DATA_OR_SKIP(vocabulary, "gguf/vocab/ggml-vocab-gpt-2.gguf");
  ASSERT_OK_AND_ASSIGN(const ModelFile words, ModelFile::Open(vocabulary));
  EXPECT_EQ(words.metadata().Texts("tokenizer.ggml.tokens").value().size(), 50257);
  TEST_DATA_OR_SKIP(experts, "gguf/ferrox/ferrox_real_moe_test.gguf");
  ASSERT_OK_AND_ASSIGN(const ModelFile moe, ModelFile::Open(experts));
  EXPECT_EQ(moe.Source("blk.0.ffn_up_exps.weight").value().info(),
            (WeightsInfo{Format::kQ8_0, 32, 32, 4}));
}

TEST(PublicSamples, ModelsOpenAndOtherFilesAreRefused) {
  TEST_DATA_OR_SKIP(folder, "");
  int opened = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    if (!entry.is_regular_file()) continue;
    const absl::StatusOr<ModelFile> model = ModelFile::Open(entry.path().string());
    const std::string extension = entry.path().extension();
    if (extension == ".gguf" || extension == ".safetensors") {
      EXPECT_OK(model);
      ++opened;
    } else if (extension == ".json") {
      EXPECT_THAT(model, StatusIs(Code::kInvalidArgument, "name the model's folder"));
    } else if (extension == ".jinja") {  // A template may start as JSON does.
      EXPECT_THAT(model, StatusIs(Code::kDataLoss));
    } else {
      EXPECT_THAT(model, StatusIs(Code::kDataLoss, "not a GGUF or safetensors file"));
    }
  }
  EXPECT_GT(opened, 0);
}

}  // namespace
}  // namespace nybble::testing
