// The subcommands that run whole models.

#include <cmath>
#include <string>
#include <vector>

#include "tests/models/test_models.h"
#include "tests/tools/cli/command_fixture.h"

namespace nybble::testing {
namespace {

using ::testing::HasSubstr;

class ModelCommand : public CommandFixture {
 protected:
  Arguments With(const char* subcommand, Arguments more,
                 const TestModel& model = RandomModel("qwen2")) const {
    more.insert(more.begin(), {subcommand, folder_.Write("m.gguf", model.Gguf())});
    more.insert(more.end(), {"--backend", "cpu", "--threads", "1"});
    return more;
  }

  TempFolder folder_;
};

TEST_F(ModelCommand, GenerateStreamsTheTextAndThenItsSpeed) {
  const Arguments arguments = With("generate", {"--prompt", "ab\n\x1b", "-n", "3", "--greedy"},
                                   RecitingModel({3 + 0x1B, 260, 3 + 7, 3 + '\t'}));
  const Outcome outcome = Run(arguments);
  EXPECT_EQ(outcome.out, "ab\n\\x1ba\\x07\t\n");
  ExpectOneLine(outcome, 0, "generated 3 tokens at ");
  const Json report = RunForJson(arguments);
  EXPECT_EQ(report.at("prompt_tokens"), Json({1, 264, 3 + '\n', 3 + 0x1B}));
  EXPECT_EQ(report.at("tokens"), Json({260, 3 + 7, 3 + '\t'}));
  EXPECT_EQ(report.at("text"), "a\a\t");
  EXPECT_EQ(report.at("stop"), "length");
  EXPECT_GT(report.at("tokens_per_second"), 0);
}

TEST_F(ModelCommand, GenerateReadsControlTokensUnlessTheyAreLiteral) {
  const auto prompt_of = [&](Arguments more) {
    more.insert(more.end(), {"-n", "0", "--file", folder_.Write("prompt", "<s>ab")});
    return RunForJson(With("generate", more)).at("prompt_tokens");
  };
  EXPECT_EQ(prompt_of({}), Json({1, 264}));
  EXPECT_EQ(prompt_of({"--literal"}), Json({1, 259, 3 + '<', 3 + 's', 3 + '>', 262}));
}

TEST_F(ModelCommand, GenerateRepeatsFromTheSeedThatItReports) {
  const Json first = RunForJson(With("generate", {"--ignore-end"}));
  EXPECT_EQ(first.at("tokens").size(), 64);  // All that fit.
  const auto from = [&](const std::string& seed) {
    return RunForJson(With("generate", {"--ignore-end", "--seed", seed})).at("tokens");
  };
  EXPECT_EQ(from(first.at("seed").dump()), first.at("tokens"));
  EXPECT_NE(from("-1"), first.at("tokens"));
}

TEST_F(ModelCommand, GenerateStopsAndBiases) {
  const auto generate = [&](Arguments more) {
    more.insert(more.end(), {"-n", "4", "--greedy", "--cache", "8-bit"});
    return RunForJson(With("generate", more, RecitingModel({1, 260, 3 + ',', 261, 262})));
  };
  const Json stopped = generate({"--stop", "x", "--stop", ",b"});
  EXPECT_EQ(stopped.at("text"), "a");
  EXPECT_EQ(stopped.at("stop"), "stop");
  EXPECT_EQ(generate({"--bias", "260=-inf,261=1"}).at("text"), "babbab");
  EXPECT_EQ(generate({"--bias", "261=9", "--presence-penalty", "20"}).at("tokens").at(1), 262);
}

TEST_F(ModelCommand, GenerateGuessesFromRepeatsOrWithADraftModel) {
  const TestModel model = RecitingModel({1, 260, 261, 260});
  const std::string draft = folder_.Write("draft.gguf", model.Gguf());
  const Outcome repeated =
      Run(With("generate", {"-n", "20", "--greedy", "--draft-tokens", "7"}, model));
  EXPECT_EQ(repeated.out, "abababababababababab\n");
  ExpectOneLine(repeated, 0, "accepted 13 of 13 drafted");
  const Json drafted =
      RunForJson(With("generate", {"-n", "11", "--greedy", "--draft-model", draft}, model));
  EXPECT_EQ(drafted.at("text"), "abababababa");
  EXPECT_EQ(drafted.at("drafted_tokens"), 8);
  EXPECT_EQ(drafted.at("accepted_tokens"), 8);
}

TEST_F(ModelCommand, BenchGeneratesManySequencesAfterTheirPrompts) {
  const Json report =
      RunForJson({"bench", "--model", folder_.Write("m.gguf", RandomModel("llama").Gguf()),
                  "--backend", "mock", "--prompt-tokens", "20", "--generated-tokens", "3",
                  "--sequences", "1,9", "--batch", "30", "--repetitions", "1"});
  std::vector<std::string> tests;
  for (const Json& result : report.at("results")) {
    tests.push_back(Json{result.at("test"), result.at("sequences"), result.at("depth")}.dump());
    EXPECT_GT(result.at("tokens_per_second"), 0);
  }
  EXPECT_THAT(tests, ::testing::ElementsAre(R"(["prompt",1,0])", R"(["generate",1,20])",
                                            R"(["prompt",9,0])", R"(["generate",9,20])"));
}

TEST_F(ModelCommand, AFullContextFailsAndKeepsTheText) {
  const Outcome outcome = Run(With("generate", {"--greedy", "-n", "9", "--context", "3"},
                                   RecitingModel({1, 260, 261, 260})));
  EXPECT_EQ(outcome.out, "aba\n");
  ExpectOneLine(outcome, 1, "the context of 3 tokens is full after 3 of 9");
  ExpectOneLine(Run(With("generate", {"--prompt", std::string(63, '?')})), 1,
                "more than the 64 tokens that the context holds");
}

TEST_F(ModelCommand, TextAsPeopleSaveItGivesTheTokensOfTheCleanText) {
  using std::string_literals::operator""s;
  const Json clean =
      RunForJson(With("generate", {"-n", "0", "--prompt", "é\nb"})).at("prompt_tokens");
  for (const std::string& saved :
       {"é\nb\n"s, "é\r\nb\r\n"s, "\uFEFFé\nb"s, "\xFF\xFE\xE9\0\r\0\n\0b\0\r\0\n\0"s,
        "\xFE\xFF\0\xE9\0\n\0b"s}) {
    const std::string path = folder_.Write("prompt", saved);
    EXPECT_EQ(RunForJson(With("generate", {"-n", "0", "--file", path})).at("prompt_tokens"), clean);
    standard_input_ = saved;
    EXPECT_EQ(RunForJson(With("generate", {"-n", "0"})).at("prompt_tokens"), clean);
  }
  for (const std::string& ambiguous : {"caf\xE9"s, "a\0b\0"s}) {
    ExpectOneLine(Run(With("generate", {"--file", folder_.Write("prompt", ambiguous)})), 1,
                  "UTF-8");
  }
}

TEST_F(ModelCommand, AContextPastTheTrainedOneIsRemarkedOn) {
  const auto remarks = [&](const char* context) {
    return Run(With("generate", {"-n", "1", "--context", context})).err;
  };
  EXPECT_THAT(remarks("65"), HasSubstr("trained"));
  EXPECT_THAT(remarks("64"), ::testing::Not(HasSubstr("trained")));
}

TEST_F(ModelCommand, PerplexityOfAModelThatKnowsNothingIsItsVocabulary) {
  const std::string text = folder_.Write("text", std::string(30, '?') + "\n");
  const Arguments arguments =
      With("perplexity", {"--file", text, "--context", "8"}, RecitingModel({}));
  const Json report = RunForJson(arguments);
  EXPECT_NEAR(report.at("perplexity"), 269, 1e-3);
  EXPECT_EQ(report.at("windows"), 4);
  EXPECT_EQ(report.at("scored_tokens"), 12);
  EXPECT_THAT(Run(arguments).out, HasSubstr("perplexity 269.0000 +/- 0.0000\n"));
  EXPECT_EQ(RunForJson(With("perplexity", {"--file", text, "--context", "8", "--windows", "1"}))
                .at("windows"),
            1);
  ExpectOneLine(Run(With("perplexity", {"--file", text})), 1,
                "has 32 tokens, but a window takes 64");
}

TEST_F(ModelCommand, BenchTimesAPromptAndStepsAtEachDepth) {
  const Arguments arguments = {"bench",
                               "--model",
                               folder_.Write("m.gguf", RandomModel("qwen3moe").Gguf()),
                               "--backend",
                               "mock",
                               "--prompt-tokens",
                               "9",
                               "--generated-tokens",
                               "3",
                               "--depth",
                               "20,0",
                               "--repetitions",
                               "2"};
  const Json report = RunForJson(arguments);
  std::vector<std::string> tests;
  for (const Json& result : report.at("results")) {
    tests.push_back(Json{result.at("test"), result.at("tokens"), result.at("depth")}.dump());
    const std::vector<double> samples = result.at("samples");
    ASSERT_EQ(samples.size(), 2);
    EXPECT_NEAR(result.at("tokens_per_second"), (samples[0] + samples[1]) / 2, 1e-6);
    EXPECT_NEAR(result.at("deviation"), std::abs(samples[0] - samples[1]) / std::sqrt(2), 1e-6);
    EXPECT_FALSE(result.contains("read_ceiling"));
  }
  EXPECT_THAT(tests, ::testing::ElementsAre(R"(["prompt",9,20])", R"(["generate",3,20])",
                                            R"(["prompt",9,0])", R"(["generate",3,0])"));
  EXPECT_THAT(Run(arguments).out, HasSubstr("tokens/s"));
}

TEST_F(ModelCommand, BenchGivesTheReadCeilingOfGenerationOnTheCpu) {
  const Arguments arguments = {"bench",
                               "--model",
                               folder_.Write("m.gguf", RandomModel("qwen3moe").Gguf()),
                               "--backend",
                               "cpu",
                               "--quick",
                               "--prompt-tokens",
                               "4",
                               "--generated-tokens",
                               "2"};
  const Json results = RunForJson(arguments).at("results");
  EXPECT_FALSE(results.at(0).contains("read_ceiling"));
  EXPECT_GT(results.at(1).at("read_ceiling"), 0);
  EXPECT_THAT(Run(arguments).out, HasSubstr("of read"));
}

TEST_F(ModelCommand, GenerateTakesAFolderAndAnAdapter) {
  const auto tokens_of = [&](const std::string& model, const std::string& lora) {
    return RunForJson({"generate", Fixture("models/" + model), "--lora",
                       lora.empty() ? "" : Fixture("models/" + lora), "--backend", "cpu",
                       "--prompt", "", "--greedy", "--ignore-end", "-n", "8"})
        .at("tokens");
  };
  EXPECT_EQ(tokens_of("llama", ""), tokens_of("llama.gguf", ""));
  EXPECT_EQ(tokens_of("llama", "llama_lora"), tokens_of("llama.gguf", "llama_lora.gguf"));
  EXPECT_NE(tokens_of("llama", "llama_lora"), tokens_of("llama", ""));
}

TEST_F(ModelCommand, SaysHowItPlacedAModel) {
  const auto within = [&](const std::string& size) {
    return Run({"generate", Fixture("models/mixtral"), "--backend", "mock", "--prompt", "F",
                "--greedy", "--ignore-end", "-n", "8", "--batch", "1", "--gpu-memory", size});
  };
  const Outcome whole = within("1 GB");
  const Outcome placed = within("52.5KiB");
  EXPECT_THAT(whole.err, ::testing::Not(HasSubstr("CPU")));
  EXPECT_THAT(placed.err, HasSubstr("on the CPU: the embeddings, the experts of "));
  EXPECT_EQ(placed.out, whole.out);
  ExpectOneLine(within("20k"), 1, "the device must hold");
}

TEST_F(ModelCommand, BadInputGetsOneLine) {
  ExpectOneLine(Run(With("generate", {}, RandomModel("mamba"))), 1, "architecture \"mamba\"");
  ExpectOneLine(Run({"generate", folder_ / "absent"}), 1, "absent");
  ExpectOneLine(Run(With("perplexity", {"--file", folder_ / "absent"})), 1, "absent");
  ExpectOneLine(Run({"bench", "--model", "llama9"}), 1, "llama3-8b");
  for (const Arguments& bad : std::vector<Arguments>{{"-n", "-1"},
                                                     {"--context", "0"},
                                                     {"--batch", "0"},
                                                     {"--temperature", "nan"},
                                                     {"--top-p", "1.5"},
                                                     {"--top-k", "-1"},
                                                     {"--repeat-penalty", "0"},
                                                     {"--bias", "7"},
                                                     {"--gpu-memory", "8"},
                                                     {"--gpu-memory", "-1GiB"},
                                                     {"--prompt", "a", "--file", "b"}}) {
    ExpectOneLine(Run(With("generate", bad)), 2, bad[0]);
  }
  ExpectOneLine(Run(With("perplexity", {"--file", "a", "--context", "2"})), 2, "--context");
  ExpectOneLine(Run({"bench", "--depth", "4"}), 2, "--model");
  ExpectOneLine(Run({"bench", "--model", "llama3-8b", "--rows", "4"}), 2, "--model");
  ExpectOneLine(Run({"bench", "--model", "llama3-8b", "--depth", "-4"}), 2, "--depth");
}

}  // namespace
}  // namespace nybble::testing
