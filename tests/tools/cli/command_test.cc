// The subcommands that work on single tensors, and what all have in common.

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "nybble/dtype.h"
#include "nybble/format.h"
#include "tests/formats/test_files.h"
#include "tests/support/test_data.h"
#include "tests/tools/cli/command_fixture.h"

namespace nybble::testing {
namespace {

using ::testing::HasSubstr;

class Command : public CommandFixture {
 protected:
  // `w` has the rows (1 2 3) and (4 5 6). `stack` has those, and then ten times those.
  Outcome Matmul(const std::string& input, const Arguments& more = {"w"},
                 const Limits& limits = {}) {
    const std::string w = BytesOf<float>({1, 2, 3, 4, 5, 6});
    const std::string model =
        GgufWriter()
            .Tensor("w", {3, 2}, 0, w)
            .Tensor("stack", {3, 2, 2}, 0, w + BytesOf<float>({10, 20, 30, 40, 50, 60}))
            .Finish();
    Arguments arguments = {"matmul",  folder_.Write("m.gguf", model), "--backend", "cpu",
                           "--input", folder_.Write("x.npy", input)};
    arguments.insert(arguments.end(), more.begin(), more.end());
    if (std::ranges::count(more, "--output") == 0)
      arguments.insert(arguments.end(), {"--output", y_});
    return Run(arguments, limits);
  }

  static std::string Array(const std::string& type, const std::string& shape,
                           const std::string& data, const std::string& fortran = "False") {
    return Npy(
        "{'descr': '" + type + "', 'fortran_order': " + fortran + ", 'shape': (" + shape + "), }",
        data);
  }

  void ExpectProduct(const Outcome& outcome, const std::string& type, const std::string& shape,
                     const std::string& data) {
    ASSERT_EQ(outcome.exit_status, 0) << outcome.err;
    const std::string file = ReadFile(y_);
    EXPECT_THAT(file, HasSubstr("{'descr': '" + type + "', 'fortran_order': False, 'shape': (" +
                                shape + "), }"));
    EXPECT_EQ(file.substr(0, 10), "\x93NUMPY" + LittleEndian(1, 2) + LittleEndian(118, 2));
    EXPECT_EQ(file.substr(127), "\n" + data);
  }

  TempFolder folder_;
  const std::string y_ = folder_ / "y.npy";
};

TEST_F(Command, HasHelpAndRefusesBadUsage) {
  for (const char* name : {"devices", "inspect", "matmul", "verify", "generate", "perplexity"}) {
    EXPECT_THAT(Run({"--help"}).out, HasSubstr(name));
    EXPECT_EQ(Run({name, "--help"}).exit_status, 0);
    ExpectOneLine(Run({name, "--nonsense"}), 2, "--help");
  }
  EXPECT_EQ(Run({}).exit_status, 2);
  ExpectOneLine(Run({"nonsense"}), 2, "nonsense");
  ExpectOneLine(Run({"inspect"}), 2, "MODEL");
  ExpectOneLine(Run({"verify", "--precision", "low"}), 2, "low");
  ExpectOneLine(Run({"verify", "--backend", "abacus"}), 1, "abacus");
}

TEST_F(Command, DevicesSaysWhyABackendIsUnavailable) {
  std::vector<std::string> available;
  const Json report = RunForJson({"devices"});
  for (const Json& backend : report.at("backends")) {
    EXPECT_EQ(backend.at("reason").is_null(), backend.at("available"));
    if (backend.at("available")) {
      available.push_back(backend.at("name"));
    } else {
      EXPECT_THAT(Run({"devices"}).out, HasSubstr(backend.at("reason")));
    }
  }
  EXPECT_THAT(available, ::testing::IsSupersetOf({"cpu", "mock"}));
}

TEST_F(Command, InspectListsModules) {
  const Json tensors = RunForJson({"inspect", Fixture("autogptq")}).at("tensors");
  EXPECT_EQ(tensors.size(), 12);
  EXPECT_EQ(std::ranges::count(tensors, Json::parse(R"({"name": "act_order", "format": "GPTQ4",
      "shape": [32, 96], "bytes": 2160, "supported": true, "group_size": 32, "act_order": true})")),
            1);
  EXPECT_THAT(Run({"inspect", Fixture("autogptq")}).out, HasSubstr("groups of 32, act-order"));
}

TEST_F(Command, TextFromAFileStaysText) {
  const std::string name = "a\x1b[2J\n\"\xC2\x9B";
  GgufWriter writer;
  writer.Key(name, 8, writer.String(name + "\xFF")).Tensor(name, {256, 2}, 15, std::string(584, 0));
  const std::string path = folder_.Write("m.gguf", writer.Finish());
  for (const char* command : {"inspect", "verify"}) {
    for (const Outcome& outcome : {Run({command, path}), Run({command, path, "--json"})}) {
      EXPECT_THAT(outcome.out, HasSubstr("[2J"));
      EXPECT_EQ((outcome.out + outcome.err).find_first_of("\x1b\x9B\xFF"), std::string::npos);
    }
  }
  const Json tensor = RunForJson({"inspect", path}).at("tensors").at(0);
  EXPECT_EQ(tensor.at("name"), name);
  EXPECT_EQ(tensor.at("format"), "Q8_K");
  EXPECT_EQ(tensor.at("shape"), Json({2, 256}));
  EXPECT_EQ(tensor.at("supported"), false);
  ExpectOneLine(Run({"verify", path}), 1, "Q8_K");
}

TEST_F(Command, ATruncatedOrForeignFileGivesOneLine) {
  const std::string cut =
      folder_.Write("cut.gguf", ReadFile(Fixture("types.gguf")).substr(0, 9000));
  for (const char* command : {"inspect", "verify"}) {
    ExpectOneLine(Run({command, cut}), 1, "truncated");
    ExpectOneLine(Run({command, Fixture("make_gguf.py")}), 1, "not a GGUF or safetensors file");
    ExpectOneLine(Run({command, folder_ / "absent"}), 1, "No such file");
  }
  ExpectOneLine(Run({"verify", folder_.Write("bare.gguf", GgufWriter().Finish())}), 1, "no matrix");
}

TEST_F(Command, HugeClaimsAreRefusedInASecondAndTwoGigabytes) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "sanitizers need more address space";
#endif
  constexpr std::uint64_t kHuge = std::uint64_t{1} << 60;
  const GgufWriter v3;
  const Limits limits = {{RLIMIT_AS, 2'000'000'000}, {RLIMIT_CPU, 1}};
  for (const auto& [file, cause] : std::vector<std::pair<std::string, std::string>>{
           {"GGUF" + LittleEndian(3, 4) + v3.Count(kHuge) + v3.Count(0), "tensors pass the limit"},
           {GgufWriter().Key("k", 8, v3.Count(kHuge)).Finish(), "string pass the limit"},
           {GgufWriter().Key("k", 9, LittleEndian(8, 4) + v3.Count(1 << 27)).Finish(), "truncated"},
           {GgufWriter().Tensor("t", {kHuge, kHuge}, 0, "x").Finish(), "overflows"},
           {LittleEndian(kHuge, 8) + "{}", "256 MiB"},
           {Safetensors({{"t", "F32", {1 << 30, 1 << 30, 1 << 30}, ""}}), "overflows"}}) {
    ExpectOneLine(Run({"inspect", folder_.Write("claim", file)}, limits), 1, cause);
  }
}

// Work that grows with the square would take a hundred times as long, on every attempt.
TEST_F(Command, TenTimesTheTensorsOpenInAtMostTwelveTimesTheTime) {
  const auto write = [&](int count, bool gguf) {
    GgufWriter writer;
    std::vector<TestTensor> tensors;
    for (int i = 0; i < count; ++i) {
      const std::string name = "blk." + std::to_string(i) + ".ffn_down.weight";
      if (gguf) writer.Tensor(name, {1}, 0, "1234");
      if (!gguf) tensors.push_back({name, "F32", {1}, "1234"});
    }
    return folder_.Write(std::to_string(count), gguf ? writer.Finish() : Safetensors(tensors));
  };
  const auto time_to_open = [&](const std::string& path) {
    const Outcome outcome = Run({"matmul", path, "absent", "--input", y_, "--output", y_});
    ExpectOneLine(outcome, 1, "has no tensor");
    return outcome.cpu_seconds;
  };
  for (const bool gguf : {true, false}) {
    const std::string small = write(20'000, gguf);
    const std::string large = write(200'000, gguf);
    double ratio = 100;
    for (int attempt = 0; attempt < 10 && ratio > 12; ++attempt) {
      ratio = time_to_open(large) / time_to_open(small);
    }
    RecordProperty(gguf ? "gguf" : "safetensors", std::to_string(ratio));
    EXPECT_LE(ratio, 12);
  }
}

TEST_F(Command, VerifyCoversEveryFormat) {
  for (const char* backend : {"cpu", "mock"}) {
    std::string formats = " ";
    const Json report = RunForJson({"verify", "--backend", backend});
    for (const Json& result : report.at("results")) {
      EXPECT_GT(result.at("error"), 0) << result;
      EXPECT_LE(result.at("error"), result.at("bound")) << result;
      formats += result.at("format").get<std::string>() + " ";
    }
    for (const Format format : AllFormats()) {
      EXPECT_THAT(formats, HasSubstr(std::string(" ").append(FormatName(format)).append(" ")));
    }
  }
  const Json high =
      RunForJson({"verify", Fixture("awq"), "--backend", "cpu", "--precision", "high"});
  EXPECT_EQ(high.at("results").at(0).at("bound"), 1e-5);
}

TEST_F(Command, VerifyPassesOnPublicModels) {
  for (const char* name : {"stories-q4_k_m.gguf", "gguf/ferrox/ferrox_real_moe_test.gguf"}) {
    TEST_DATA_OR_SKIP(path, name);
    for (const char* backend : {"cpu", "mock"}) {
      EXPECT_GT(RunForJson({"verify", path, "--backend", backend}).at("results").size(), 10);
    }
  }
}

// The exact product is finite, but no f32 can hold it.
TEST_F(Command, VerifyFailsAboveTheBound) {
  const std::string model =
      GgufWriter().Tensor("vast", {64, 1}, 0, BytesOf(std::vector(64, 3e38F))).Finish();
  ExpectOneLine(Run({"verify", folder_.Write("m.gguf", model), "--backend", "cpu"}), 1,
                "above the bound");
}

TEST_F(Command, MatmulAnswersInTheTypeOfItsInput) {
  const std::vector<float> x = {1, 0, -1, 2, 1, 0};
  const std::vector<float> y = {-2, -2, 4, 13};
  for (const auto& [type, dtype] : {std::pair("<f4", DType::kF32), std::pair("<f2", DType::kF16),
                                    std::pair("<V2", DType::kBF16)}) {
    ExpectProduct(Matmul(Array(type, "2, 3", BytesOf(EncodeFloats(x, dtype)))), type, "2, 2",
                  BytesOf(EncodeFloats(y, dtype)));
  }
  ExpectProduct(Matmul(Array("<f8", "3,", BytesOf<double>({2, 1, 0}))), "<f8", "2,",
                BytesOf<double>({4, 13}));
  ExpectProduct(Matmul(Array("<f4", "2, 1, 3", BytesOf<float>({1, 2, 0, 1, -1, 0}), "True")), "<f4",
                "2, 1, 2", BytesOf(y));
  ExpectProduct(Matmul(Array(">f2", "3,", LittleEndian(0x003C0040, 6))), "<f2", "2,",
                BytesOf(EncodeFloats(std::vector<float>{4, 13}, DType::kF16)));
  ExpectProduct(Matmul(Array("<f4", "0, 3", "")), "<f4", "0, 2", "");
  ExpectProduct(Matmul(Array("<f4", "2, 3", BytesOf(x)),
                       {"stack", "--expert", "1", "--precision", "high", "--batch-invariant"}),
                "<f4", "2, 2", BytesOf<float>({-20, -20, 40, 130}));
}

TEST_F(Command, MatmulNamesWhatIsWrong) {
  const std::string data = BytesOf<float>({1, 2, 3});
  const std::string x = Array("<f4", "1, 3", data);
  ExpectOneLine(Matmul(x, {"other"}), 1, "no tensor \"other\"");
  ExpectOneLine(Matmul(x, {"stack"}), 1, "--expert");
  ExpectOneLine(Matmul(x, {"stack", "--expert", "2"}), 1, "experts 0 to 1");
  ExpectOneLine(Matmul(x, {"w", "--output", folder_ / "m.gguf"}), 2, "overwrite the input");
  ExpectOneLine(Matmul(x, {"w", "--output", folder_ / "x.npy"}), 2, "overwrite the input");
  ExpectOneLine(Matmul(x, {"w", "--output", folder_ / "absent/y.npy"}), 1, "No such file");
  ExpectOneLine(Matmul(Array("<f4", "3, 1", data)), 1, "shape (3, 1)");
  ExpectOneLine(Matmul(Array("<i4", "1, 3", data)), 1, "'<i4'");
  ExpectOneLine(Matmul(Array("<f4", "3,", BytesOf<float>({0, 3e38F, 0}))), 1, "range of f32");
  ExpectOneLine(Matmul(Array("<f2", "3,", BytesOf<std::uint16_t>({0, 0x7BFF, 0}))), 1, "of f16");
  ExpectOneLine(Matmul(Array("<f4", "4611686018427387905, 3", data)), 1, "shape");
  ExpectOneLine(Matmul("1,2,3\n"), 1, "not a NumPy");
  ExpectOneLine(Matmul(Npy("{}", "")), 1, "lacks");
  for (const std::size_t size : {std::size_t{7}, std::size_t{30}, x.size() - 1}) {
    ExpectOneLine(Matmul(x.substr(0, size)), 1, "truncated");
  }
  EXPECT_FALSE(std::filesystem::exists(y_));
}

TEST_F(Command, MatmulIsRightBeyondTheRangeOfF32) {
  ExpectProduct(Matmul(Array("<f8", "2, 3", BytesOf<double>({0, 0x1p900, 0, 0x1p-900, 0, 0}))),
                "<f8", "2, 2", BytesOf<double>({2 * 0x1p900, 5 * 0x1p900, 0x1p-900, 4 * 0x1p-900}));
}

TEST_F(Command, MatmulAppliesAModulesInputScale) {
  folder_.Write("m/config.json", R"({"quantization": {"quant_algo": "W8A16"}})");
  folder_.Write(
      "m/rank0.safetensors",
      Safetensors({{"w.weight", "I8", {1, 32}, std::string(32, 3)},
                   {"w.weights_scaling_factor", "F32", {1, 1}, BytesOf<float>({2})},
                   {"w.prequant_scaling_factor", "F32", {32}, BytesOf(std::vector(32, 4.0F))}}));
  const std::string x =
      folder_.Write("x.npy", Array("<f4", "1, 32", BytesOf(std::vector(32, 1.0F))));
  ExpectProduct(
      Run({"matmul", folder_ / "m", "w", "--input", x, "--output", y_, "--backend", "mock"}), "<f4",
      "1, 1", BytesOf<float>({32 * 3 * 2 * 4}));
}

TEST_F(Command, VerifyFailsAHalfFinishedDownload) {
  for (const char filler : {'\0', '\xFF'}) {
    const std::string file =
        GgufWriter().Tensor("w", {32, 2}, 0, std::string(256, filler)).Finish();
    const Outcome outcome = Run({"verify", folder_.Write("m.gguf", file), "--backend", "cpu"});
    EXPECT_EQ(outcome.exit_status, 1);
    EXPECT_THAT(outcome.out + outcome.err, HasSubstr("download"));
  }
}

TEST_F(Command, NoOutputReplacesAModelUnderAnyName) {
  const std::string contents = ReadFile(Fixture("types.gguf"));
  const std::string model = folder_.Write("m.gguf", contents);
  std::filesystem::create_symlink("m.gguf", folder_ / "soft.svg");
  std::filesystem::create_hard_link(model, folder_ / "hard.svg");
  for (const char* name : {"m.gguf", "soft.svg", "hard.svg"}) {
    ExpectOneLine(Run({"bench", model, "--plot", folder_ / name}), 2, "overwrite the input");
  }
  EXPECT_EQ(ReadFile(model), contents);
}

TEST_F(Command, AnOutputCanBeStandardOutput) {
  const std::string x = Array("<f4", "1, 3", BytesOf<float>({1, 0, 0}));
  ASSERT_EQ(Matmul(x).exit_status, 0);
  EXPECT_EQ(Matmul(x, {"w", "--output", "/dev/stdout"}).out, ReadFile(y_));
}

TEST_F(Command, AnOutputThatCannotBeFinishedLeavesTheOldOne) {
  folder_.Write("y.npy", "earlier");
  const std::string x = Array("<f4", "1000, 3", std::string(12000, 0));
  ExpectOneLine(Matmul(x, {"w"}, {{RLIMIT_FSIZE, 4096}}), 1, "cannot write");
  EXPECT_EQ(ReadFile(y_), "earlier");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder_.path()), {}), 3);

  std::filesystem::create_symlink("y.npy", folder_ / "link.npy");
  ExpectProduct(Matmul(x, {"w", "--output", folder_ / "link.npy"}), "<f4", "1000, 2",
                std::string(8000, 0));
}

}  // namespace
}  // namespace nybble::testing
