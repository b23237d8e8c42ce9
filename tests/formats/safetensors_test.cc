#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "nybble/model_file.h"
#include "tests/formats/test_files.h"
#include "tests/support/status_matchers.h"
#include "tests/support/test_data.h"

namespace nybble::testing {
namespace {

using ::testing::ElementsAre;
using Code = absl::StatusCode;

TestTensor Scalar(const std::string& name, float value) {
  return {name, "F32", {1}, BytesOf<float>({value})};
}

TestTensor Blank(const std::string& name, const std::string& type, int element_bytes,
                 std::int64_t rows, std::int64_t columns) {
  return {name, type, {rows, columns}, std::string(element_bytes * rows * columns, 0)};
}

class Folder : public ::testing::Test {
 protected:
  absl::StatusOr<ModelFile> Open() { return ModelFile::Open(folder_.path()); }
  absl::StatusOr<ModelFile> Open(const std::string& contents) {
    return ModelFile::Open(folder_.Write("model.safetensors", contents));
  }
  void ExpectDamaged(const std::string& header, const char* cause,
                     const std::string& data = "1234") {
    EXPECT_THAT(Open(SafetensorsWithHeader(header, data)),
                StatusIs(Code::kDataLoss, "model.safetensors", cause));
  }
  void WriteIndex(const std::string& second_file) {
    folder_.Write(
        "model.safetensors.index.json",
        R"({"metadata": {}, "weight_map": {"a": "model-00001-of-00002.safetensors", "b": ")" +
            second_file + "\"}}");
  }

  // The weights of a fixture, under another configuration.
  void Configure(const std::string& fixture, const std::string& file, const std::string& text) {
    for (const auto& entry : std::filesystem::directory_iterator(folder_.path())) remove(entry);
    folder_.Write("model.safetensors", ReadFile(Fixture(fixture + "/model.safetensors")));
    if (!file.empty()) folder_.Write(file, text);
  }
  absl::StatusOr<std::vector<float>> Read(const std::string& module) {
    NYBBLE_ASSIGN_OR_RETURN(const ModelFile model, Open());
    return model.ReadFloats(module);
  }
  void ExpectRight(const std::string& module) {
    ASSERT_OK_AND_ASSIGN(const auto values, Read(module));
    EXPECT_TRUE(values == Read(module + ".expected").value());
  }

  TempFolder folder_;
};

TEST_F(Folder, ReadsTensorsAndMetadata) {
  folder_.Write("config.json", R"({"hidden_size": 8, "rope": {"type": "yarn", "none": null},
      "limit": [0.0, Infinity], "note": "NaN \" NaN", "list": [{"skipped": [1]}, 2]})");
  ASSERT_OK_AND_ASSIGN(const ModelFile model,
                       Open(Safetensors({{"odd", "U8", {1}, "x"},
                                         {"w.weight", "BF16", {2, 1}, LittleEndian(0xC0203F80, 4)},
                                         {"future", "X9", {3}, "yz"},
                                         {"empty", "F16", {0, 4}, ""}})));
  EXPECT_EQ(model.container(), "safetensors");
  EXPECT_THAT(model.ReadFloats("w.weight").value(), ElementsAre(1, -2.5));
  EXPECT_THAT(model.Source("w"), StatusIs(Code::kNotFound, R"(but it has "w.weight")"));
  EXPECT_THAT(model.Source("odd"), StatusIs(Code::kUnimplemented, "U8"));
  EXPECT_THAT(model.Source("future"), StatusIs(Code::kUnimplemented, "X9"));
  EXPECT_EQ(model.metadata().Text("format").value_or(""), "pt");
  EXPECT_EQ(model.metadata().Integer("hidden_size").value_or(0), 8);
  EXPECT_EQ(model.metadata().Text("rope.type").value_or(""), "yarn");
  EXPECT_EQ(model.metadata().Text("note").value_or(""), "NaN \" NaN");
  EXPECT_EQ(model.metadata().Integers("list").value().size(), 1);
  EXPECT_FALSE(model.metadata().Has("rope.none"));
}

TEST_F(Folder, RefusesDamagedHeaders) {
  const auto tensor = [](const std::string& shape, const std::string& offsets) {
    return R"("t":{"dtype":"F32","shape":)" + shape + R"(,"data_offsets":)" + offsets + "}";
  };
  const auto alone = [&](const std::string& shape, const std::string& offsets) {
    return absl::StrFormat("{%s}", tensor(shape, offsets));
  };
  ExpectDamaged("{nonsense}", "invalid JSON");
  ExpectDamaged(R"({"t":{"dtype":"F32"}})", "lacks");
  ExpectDamaged(R"({"t":5})", "lacks");
  ExpectDamaged(alone("[1.5]", "[0,4]"), "malformed");
  ExpectDamaged(alone("[2]", "[0,4]"), "does not take 4 bytes");
  ExpectDamaged(alone("[-1]", "[0,4]"), "overflows");
  ExpectDamaged(alone("[4611686018427387904,4]", "[0,4]"), "overflows");
  ExpectDamaged(alone("[1]", "[4,0]"), "data_offsets [4, 0]");
  ExpectDamaged(alone("[1]", "[0,4]"), "1 bytes belong to no tensor", "12345");
  ExpectDamaged(absl::StrFormat("{%s,%s}", tensor("[1]", "[0,4]"), tensor("[1]", "[2,6]")),
                "overlap", "123456");
  ExpectDamaged(absl::StrFormat("{%s,%s}", tensor("[1]", "[0,4]"), tensor("[1]", "[4,8]")),
                "two tensors", "12345678");
  ExpectDamaged(R"({"t":)" + std::string(100000, '['), "128 deep");
  EXPECT_THAT(Open(LittleEndian(std::uint64_t{1} << 60, 8) + "{}"),
              StatusIs(Code::kDataLoss, "256 MiB"));
}

TEST_F(Folder, RefusesEveryTruncation) {
  const std::string file = Safetensors({Scalar("a", 1), Scalar("b", 2)});
  ASSERT_OK(Open(file));
  for (std::size_t size = 0; size < file.size(); ++size) {
    EXPECT_THAT(Open(file.substr(0, size)), StatusIs(Code::kDataLoss, "may not have finished"));
  }
}

TEST_F(Folder, OpensShardsByTheFolderTheIndexOrAnyShard) {
  const std::string second = "model-00002-of-00002.safetensors";
  folder_.Write("model-00001-of-00002.safetensors", Safetensors({Scalar("a", 1)}));
  EXPECT_THAT(Open(), StatusIs(Code::kNotFound, "shard is missing", second));
  WriteIndex(second);
  EXPECT_THAT(Open(), StatusIs(Code::kNotFound, "shard is missing", second));
  folder_.Write(second, Safetensors({Scalar("b", 2)}));
  folder_.Write("consolidated.safetensors", Safetensors({Scalar("c", 3)}));
  for (const std::string& name :
       {std::string(), second, std::string("model.safetensors.index.json")}) {
    ASSERT_OK_AND_ASSIGN(const ModelFile model, ModelFile::Open(folder_ / name));
    EXPECT_EQ(model.tensors().size(), 2);
    EXPECT_THAT(model.ReadFloats("b").value(), ElementsAre(2));
  }
  EXPECT_EQ(ModelFile::Open(folder_ / "consolidated.safetensors").value().tensors().size(), 1);
  std::filesystem::remove(folder_ / "model.safetensors.index.json");
  EXPECT_THAT(Open(), StatusIs(Code::kInvalidArgument, "several models"));
  EXPECT_EQ(ModelFile::Open(folder_ / second).value().tensors().size(), 2);
}

TEST_F(Folder, AnIndexCannotLeaveItsFolder) {
  const TempFolder other;
  const std::filesystem::path outside = other.Write("b.safetensors", Safetensors({Scalar("b", 2)}));
  const std::string relative = outside.lexically_relative(folder_.path());
  folder_.Write("model-00001-of-00002.safetensors", Safetensors({Scalar("a", 1)}));
  for (const std::string& name : {outside.string(), relative, "sub/../" + relative}) {
    WriteIndex(name);
    EXPECT_THAT(Open(), StatusIs(Code::kDataLoss, "outside its folder"));
  }
}

TEST_F(Folder, FollowsTheLinksOfTheHubsCache) {
  folder_.Write("blobs/11", ReadFile(Fixture("gptqmodel-v2/model.safetensors")));
  folder_.Write("blobs/22", ReadFile(Fixture("gptqmodel-v2/quantize_config.json")));
  folder_.Write("refs/main", "abc\n");
  folder_.Write("snapshots/older/README.md", "");
  folder_.Write("snapshots/abc/._model.safetensors", "left by macOS");
  std::filesystem::create_symlink("../../blobs/11", folder_ / "snapshots/abc/w.safetensors");
  std::filesystem::create_symlink("../../blobs/22", folder_ / "snapshots/abc/quantize_config.json");
  ExpectRight("bits_4");
  EXPECT_OK(ModelFile::Open(folder_ / "snapshots/abc/w.safetensors").value().Source("bits_4"));
  std::filesystem::remove(folder_ / "blobs/22");
  EXPECT_THAT(Open(), StatusIs(Code::kNotFound, "quantize_config.json", "download"));
}

TEST_F(Folder, SaysWhyItHoldsNoModel) {
  EXPECT_THAT(Open(), StatusIs(Code::kNotFound, "no safetensors or GGUF"));
  folder_.Write("pytorch_model.bin", "");
  EXPECT_THAT(Open(), StatusIs(Code::kNotFound, "PyTorch"));
  folder_.Write("model.safetensors.incomplete", "");
  EXPECT_THAT(Open(), StatusIs(Code::kNotFound, "has not finished"));
  folder_.Write("model.safetensors", "version https://git-lfs.github.com/spec/v1\r\n");
  EXPECT_THAT(Open(), StatusIs(Code::kDataLoss, "git lfs pull"));
}

// Read as v1, or with no configuration, these weights come out wrong or not at all.
TEST_F(Folder, ReadsConfigurationsAsPeopleSaveThem) {
  for (const std::string settings :
       {R"({"quant_method": "gptq", "bits": 4, "checkpoint_format": "gptq_v2"})",
        "{\r\n\t\"Method\": \" GPTQ \",\r\n\"WBITS\": \"4\",\r\n\"Format\": \"GPTQ_V2\"}\r\n",
        R"({"w_bit": 4.0, "q_group_size": "32", "version": "gptq_v2", "checkpoint_format": null})",
        R"({"bits": null, "group_size": "", "dynamic": null, "format": "gptq_v2"} // mine)",
        R"({"version": "1.4", "format": "gptq_v2", "is_marlin_format": "False", "damp": NaN})"}) {
    SCOPED_TRACE(settings);
    const std::string nested = "{\"quantization_config\": " + settings + "\n}";
    for (const auto& [file, text] : std::vector<std::pair<std::string, std::string>>{
             {"quantize_config.json", settings},
             {"quant_config.json", "\xEF\xBB\xBF" + settings},
             {"config.json", nested},
             {"config.json", "{\"text_config\": " + nested + "}"}}) {
      Configure("gptqmodel-v2", file, text);
      ExpectRight("bits_4");
    }
  }
}

TEST_F(Folder, ConfigurationsFillEachOthersGapsAndMustAgree) {
  Configure("gptqmodel-v2", "config.json", R"({"quantization_config": {"format": "gptq_v2"}})");
  folder_.Write("quantize_config.json", R"({"bits": 4})");
  ExpectRight("bits_4");
  folder_.Write("config.json", R"({"quantization_config": {"format": "gptq"}})");
  folder_.Write("quantize_config.json", R"({"format": "gptq_v2"})");
  EXPECT_THAT(Read("bits_4"), StatusIs(Code::kDataLoss, "quantize_config.json has format",
                                       "/config.json has format"));
}

TEST_F(Folder, AnUnknownSettingIsRefusedOnlyWhenItIsOn) {
  for (const auto& [fixture, module, known] : std::vector<std::array<std::string, 3>>{
           {"autogptq", "symmetric", R"("quant_method": "gptq", "damp_percent": 0.01)"},
           {"awq", "layer", R"("quant_method": "awq", "do_fuse": true)"},
           {"compressed-tensors", "symmetric", R"("quant_method": "compressed-tensors")"}}) {
    for (const std::string off : {"null", "false", "{}", "[]"}) {
      Configure(fixture, "quantize_config.json",
                absl::StrFormat(R"({%s, "rotation": %s})", known, off));
      ExpectRight(module);
    }
    for (const std::string on : {"true", R"("hadamard")", R"({"size": 128})", R"([{"a": 1}])"}) {
      Configure(fixture, "quantize_config.json",
                absl::StrFormat(R"({%s, "rotation": %s})", known, on));
      EXPECT_THAT(Read(module), StatusIs(Code::kUnimplemented, "rotation")) << fixture << on;
    }
  }
}

TEST_F(Folder, OnlyATransformThatIsFoldedIntoTheWeightsIsRead) {
  const auto transform = [&](const std::string& location) {
    Configure("compressed-tensors", "config.json",
              R"({"quantization_config": {"quant_method": "compressed-tensors", "transform_config":
                  {"config_groups": {"R1": {"apply": [{"location": ")" +
                  location + R"("}]}}}}})");
  };
  transform("weight_input");
  ExpectRight("symmetric");
  transform("input");
  EXPECT_THAT(Read("symmetric"), StatusIs(Code::kUnimplemented, "transform_config"));
}

TEST_F(Folder, TensorsMustFitTheirConfiguration) {
  Configure("autogptq", "quantize_config.json", R"({"format": "gptq_v2", "sym": true})");
  ExpectRight("symmetric");  // Its zeros are the centre as version 1 stores it.
  EXPECT_THAT(Read("act_order"), StatusIs(Code::kDataLoss, "symmetric", "off centre"));
  Configure("awq", "quant_config.json", R"({"version": "gemm", "zero_point": false})");
  EXPECT_THAT(Read("layer"), StatusIs(Code::kDataLoss, "symmetric", "off centre"));
  Configure("compressed-tensors", "quantize_config.json", R"({"format": "pack-quantized",
      "config_groups": {"all": {"weights": {"num_bits": 4, "symmetric": false}}}})");
  EXPECT_THAT(Read("symmetric"), StatusIs(Code::kDataLoss, "no weight_zero_point"));
}

TEST_F(Folder, AnIndexThatALaterSaveLeftBehindIsPassedOver) {
  WriteIndex("model-00002-of-00002.safetensors");
  folder_.Write("model.safetensors", Safetensors({Scalar("a", 3)}));
  EXPECT_THAT(Read("a").value(), ElementsAre(3));
}

TEST_F(Folder, NamesWhatIsWrongWithAConfiguration) {
  const auto expect = [&](const std::string& text, const char* cause) {
    Configure("autogptq", "quantize_config.json", text);
    EXPECT_THAT(Open(), StatusIs(Code::kDataLoss, "quantize_config.json", cause));
  };
  expect("{\n\"bits\": 4,\n}", "line 3");
  expect(R"({"bits": "four"})", "not a whole number");
  expect(R"({"group_size": 32.5})", "32.5");
  expect("", "empty");
  expect("[1, 2, 3, 4]", "not a JSON object");
  expect(std::string("\xFF\xFE{\0}\0", 6), "UTF-16");
  expect("version https://git-lfs.github.com/spec/v1\n", "Git LFS");
  Configure("autogptq", "quantize_config.json", "{}");
  std::filesystem::resize_file(folder_ / "quantize_config.json", (256 << 20) + 1);
  EXPECT_THAT(Open(), StatusIs(Code::kDataLoss, "256 MiB"));
  EXPECT_OK(Open(Safetensors({Scalar("floats.need.none", 1)})));
}

TEST_F(Folder, WithNoConfigurationReadsOnlyWhatIsUnambiguous) {
  Configure("awq", "", "");
  ExpectRight("layer");
  Configure("autogptq", "", "");
  ExpectRight("symmetric");
  ExpectRight("three_bits");
  EXPECT_THAT(Read("act_order"), StatusIs(Code::kNotFound, "quantize_config.json", "v1 or v2"));
}

TEST_F(Folder, RefusesOtherLayoutsByName) {
  for (const auto& [settings, name] : std::vector<std::pair<std::string, std::string>>{
           {R"({"bits": 4, "is_marlin_format": true})", "marlin"},
           {R"({"quant_method": "gptq", "checkpoint_format": "Marlin"})", "marlin"},
           {R"({"quant_method": "gptq", "format": "gptq_p"})", "gptq_p"},
           {R"({"format": "bitblas"})", "bitblas"},
           {R"({"quant_method": "exl3", "bits": 4.5})", "exl3"},
           {R"({"w_bit": 4, "version": "GEMV"})", "awq gemv"},
           {R"({"quant_method": "compressed-tensors", "format": "marlin-24"})", "marlin-24"},
           {R"({"quant_method": "awq"})", "gemm layout"}}) {
    Configure("autogptq", "quantize_config.json", settings);
    EXPECT_THAT(Read("symmetric"), StatusIs(Code::kUnimplemented, "symmetric", name));
    EXPECT_OK(Read("symmetric.expected"));
  }
}

TEST_F(Folder, RecognizesOtherLayoutsByTheirTensors) {
  const auto expect = [&](const std::vector<TestTensor>& tensors, const char* name,
                          const char* cause) {
    ASSERT_OK_AND_ASSIGN(const ModelFile model, Open(Safetensors(tensors)));
    EXPECT_THAT(model.Source(name), StatusIs(Code::kUnimplemented, cause));
  };
  expect({Blank("m.B", "I32", 4, 8, 128), Blank("m.s", "F16", 2, 1, 64)}, "m", "marlin");
  expect({Blank("m.trellis", "I16", 2, 2, 2), Blank("m.suh", "F16", 2, 1, 2)}, "m.trellis", "exl3");
  expect({Blank("m.weight", "BF16", 2, 8, 1), Blank("m.weight.absmax", "F32", 4, 1, 1)}, "m.weight",
         "bitsandbytes");
  expect({Blank("m.qweight", "I32", 4, 64, 32), Blank("m.qzeros", "I32", 4, 64, 1),
          Blank("m.scales", "F16", 2, 64, 8)},
         "m", "gemv");
  expect({Blank("m.qweight", "I32", 4, 5, 32), Blank("m.qzeros", "I32", 4, 1, 5),
          Blank("m.scales", "F16", 2, 1, 32)},
         "m", "5 bits");
  expect({Blank("m.weight_packed", "U8", 1, 4, 32), Blank("m.weight_scale", "F8_E4M3", 1, 4, 2)},
         "m", "F8_E4M3");
  expect({Blank("m.weight", "F8_E4M3", 1, 4, 16), Blank("m.scale_weight", "F32", 4, 1, 1)},
         "m.weight", "no scale");
  expect({Blank("m.weight", "F8_E4M3", 1, 4, 16), Blank("m.weight_scale", "F32", 4, 1, 1),
          Blank("m.pre_quant_scale", "F32", 4, 1, 16)},
         "m", "pre_quant_scale");
  expect({Blank("m.weight", "F8_E4M3", 1, 4, 16), Blank("m.weight_scale", "F32", 4, 3, 1)}, "m",
         "3 groups");
  expect({Blank("m.weight", "I8", 1, 4, 16), Blank("m.weight_scale", "F32", 4, 4, 1)}, "m", "I8");
  folder_.Write("config.json", R"({"quantization_config": {"quant_method": "compressed-tensors",
      "config_groups": {"g": {"weights": {"num_bits": 3}}}}})");
  expect({Blank("m.weight_packed", "I32", 4, 4, 13),
          Blank("m.weight_scale", "F16", 2, 4, 1),
          {"m.weight_shape", "I64", {2}, BytesOf<std::int64_t>({4, 128})}},
         "m", "old, padded words");
  folder_.Write("config.json",
                R"({"quantization": {"quant_algo": "W4A16_GPTQ", "group_size": 64}})");
  expect({Blank("m.weight", "F16", 2, 128, 4), Blank("m.weights_scaling_factor", "F16", 2, 16, 2)},
         "m", "rearrange");
}

TEST_F(Folder, ReadsPublishedConfigurations) {
  TEST_DATA_OR_SKIP(awq, "configs/awq-solidrust/quant_config.json");
  TEST_DATA_OR_SKIP(kimi, "configs/aiconfigurator/moonshotai--Kimi-K2.5_config.json");
  TEST_DATA_OR_SKIP(mxfp4, "configs/aiconfigurator/openai--gpt-oss-20b_config.json");
  TEST_DATA_OR_SKIP(nvfp4,
                    "configs/aiconfigurator/nvidia--Qwen3-235B-A22B-NVFP4_hf_quant_config.json");
  Configure("awq", "quant_config.json", ReadFile(awq));
  ExpectRight("layer");
  Configure("compressed-tensors", "config.json", ReadFile(kimi));
  ExpectRight("symmetric");
  EXPECT_THAT(Read("two_bits"), StatusIs(Code::kUnimplemented, "num_bits"));
  Configure("gpt-oss", "config.json", ReadFile(mxfp4));
  ExpectRight("experts.down_proj");
  Configure("modelopt", "hf_quant_config.json", ReadFile(nvfp4));
  ExpectRight("nvfp4");
}

TEST_F(Folder, RefusesNvfp4ScalesThatItCannotHold) {
  const auto read = [&](char block_scale, bool has_whole_scale) {
    std::vector<TestTensor> tensors = {
        Blank("m.weight", "U8", 1, 1, 32),
        {"m.weight_scale", "F8_E4M3", {1, 4}, std::string(4, block_scale)}};
    if (has_whole_scale) tensors.push_back(Blank("m.weight_scale_2", "F32", 4, 1, 1));
    return Open(Safetensors(tensors)).value().ReadFloats("m").status();
  };
  EXPECT_OK(read('\x7E', true));
  EXPECT_THAT(read('\x7F', true), StatusIs(Code::kDataLoss, "NaN"));
  EXPECT_THAT(read('\xB8', true), StatusIs(Code::kDataLoss, "negative"));
  EXPECT_THAT(read('\x7E', false), StatusIs(Code::kDataLoss, "weight_scale_2"));
}

}  // namespace
}  // namespace nybble::testing
