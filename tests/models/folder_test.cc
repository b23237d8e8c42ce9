// What a Hugging Face folder, or an adapter, must be to load.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <string>
#include <tuple>

#include "models/language_model.h"
#include "nybble/metadata.h"
#include "tests/models/copied_folder.h"
#include "tests/models/on_the_mock.h"

namespace nybble::testing {
namespace {

using absl::StatusCode;

class Folders : public OnTheMock {
 protected:
  absl::Status Load(const std::string& path, const std::string& lora = "") {
    return LanguageModel::Load(*backend_, path, {.lora = lora}).status();
  }
  absl::Status LoadWith(const std::string& name, const std::string& members) {
    const CopiedFolder folder("models/" + name);
    folder.Set("config.json", members);
    return Load(folder.path());
  }
};

TEST_F(Folders, WhatIsNotBuiltIsNamedBeforeAnythingIsPacked) {
  EXPECT_THAT(LoadWith("llama", R"("model_type": "mamba")"),
              StatusIs(StatusCode::kUnimplemented, "mamba", "gemma3_text", "qwen3_moe"));
  for (const auto& [name, members, named] :
       {std::tuple("llama", R"("hidden_act": "relu")", "relu"),
        {"llama", R"("is_causal": false)", "is_causal"},
        {"llama", R"("rope_scaling": {"rope_type": "next_year"})", "next_year"},
        {"llama", R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
        {"llama", R"("num_hidden_layers": 1)", "model.layers.1."},
        {"qwen2", R"("layer_types": ["full_attention", "linear_attention"])", "linear_attention"},
        {"gemma3", R"("use_bidirectional_attention": true)", "bidirectional"},
        {"gemma4_experts", R"("use_bidirectional_attention": "all")", "bidirectional"},
        {"gemma4_experts", R"("per_layer_config": {"1": {"intermediate_size": 4}})",
         "intermediate_size"},
        {"gpt_oss", R"("swiglu_limit": 6)", "swiglu_limit"}}) {
    EXPECT_THAT(LoadWith(name, members), StatusIs(StatusCode::kUnimplemented, named));
  }
  EXPECT_EQ(Count(CallKind::kPack), 0);
}

TEST_F(Folders, WhatIsMissingOrDamagedIsNamed) {
  EXPECT_THAT(LoadWith("llama", R"("tie_word_embeddings": false)"),
              StatusIs(StatusCode::kNotFound, "lm_head.weight"));
  EXPECT_THAT(LoadWith("llama", R"("intermediate_size": 33)"),
              StatusIs(StatusCode::kDataLoss, "model.layers.0.mlp.gate_proj.weight", "33 x 16"));
  EXPECT_THAT(LoadWith("llama", ""), StatusIs(StatusCode::kDataLoss, "config.json", "JSON"));
  for (const char* file : {"config.json", "tokenizer.json"}) {
    const CopiedFolder folder("models/llama");
    std::filesystem::remove(folder / file);
    EXPECT_THAT(Load(folder.path()), StatusIs(StatusCode::kNotFound, file));
  }
}

TEST_F(Folders, ADeltaNetThatCannotRunIsNamed) {
  for (const auto& [before, after, code, named] :
       {std::tuple(R"(value_head_dim": 8)", R"(value_head_dim": 16)", StatusCode::kUnimplemented,
                   "linear_value_head_dim"),
        {R"(kernel_dim": 4)", R"(kernel_dim": 1)", StatusCode::kUnimplemented, "convolution"},
        {R"(key_heads": 2)", R"(key_heads": 3)", StatusCode::kDataLoss, "3 key heads"},
        {R"(key_heads": 2)", R"(key_heads": 1)", StatusCode::kDataLoss, "in_proj_qkv"},
        {R"(attention_heads": 4)", R"(attention_heads": 2)", StatusCode::kDataLoss, "q_proj"},
        {"linear_attention", "sliding_attention", StatusCode::kUnimplemented,
         "sliding_attention"}}) {
    const CopiedFolder folder("models/qwen35");
    folder.Edit("config.json", before, after);
    EXPECT_THAT(Load(folder.path()), StatusIs(code, named));
  }
}

TEST_F(Folders, MayBeNamedByTheirWeightsOrLieInTheHubsCache) {
  EXPECT_OK(Load(Fixture("models/llama/model.safetensors")));
  const TempFolder cache;
  std::filesystem::create_directories(cache / "snapshots");
  std::filesystem::copy(Fixture("models/llama"), cache / "snapshots/abc");
  EXPECT_OK(Load(cache.path()));
}

TEST_F(Folders, SuggestHowToSampleAsGgufFilesDo) {
  const auto suggested_by = [&](const std::string& path) -> absl::StatusOr<std::string> {
    const LanguageModel model = LanguageModel::Load(*backend_, path).value();
    NYBBLE_ASSIGN_OR_RETURN(const Sampling all,
                            model.SuggestSampling({.temperature = 9, .top_k = 9}));
    return absl::StrFormat("%g %d %g %g %g", all.temperature, all.top_k, all.top_p, all.min_p,
                           all.repeat_penalty);
  };
  const CopiedFolder folder("models/llama");
  const auto suggested = [&](const std::string& members) {
    folder.Write("generation_config.json", "{" + members + "}");
    return suggested_by(folder.path());
  };
  EXPECT_EQ(suggested(R"("top_p": null)").value(), "9 9 1 0 1");
  EXPECT_EQ(
      suggested(
          R"("temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.1, "repetition_penalty": 2)")
          .value(),
      "0.6 20 0.95 0.1 2");
  EXPECT_EQ(suggested(R"("do_sample": false, "temperature": 0.6)").value(), "0 9 1 0 1");
  EXPECT_EQ(suggested(R"("do_sample": true, "top_k": -1)").value(), "1 0 1 0 1");
  EXPECT_THAT(suggested(R"("top_p": 95)"),
              StatusIs(StatusCode::kDataLoss, "generation_config.json", "top_p"));

  TestModel model = RandomModel("llama");
  model.keys["general.sampling.temp"] = {0.5};
  model.keys["general.sampling.top_k"] = {std::int64_t{64}};
  model.keys["general.sampling.penalty_repeat"] = {1.5};
  EXPECT_EQ(suggested_by(TempFolder().Write("m.gguf", model.Gguf())).value(), "0.5 64 1 0 1.5");
}

// The zeros that GPTQ writes for biases must not cost the fused MLP.
TEST_F(Folders, BiasesOfZerosCostNoOperation) {
  ASSERT_OK_AND_ASSIGN(const auto open, models::OpenModel::Open(Fixture("models/qwen3_gptq"), {}));
  for (const auto& [name, source] : open.checkpoint.tensors)
    EXPECT_FALSE(name.ends_with(".bias")) << name;
}

TEST_F(Folders, NoValueOfAKeyDoesHarm) {
  for (const char* name : {"gemma4_experts", "gpt_oss", "phi3"}) {
    const CopiedFolder folder(std::string("models/") + name);
    const std::string original = ReadFile(folder / "config.json");
    const Metadata keys = ReadJsonMetadata(folder / "config.json").value();
    for (const auto& [key, stored] : keys.entries()) {
      for (const char* value : {"-1", "0", "1", "2147483647", "1e38", "[0.5, 1]"}) {
        folder.Write("config.json", original);
        folder.Set("config.json", absl::StrFormat(R"("%s": %s)", key, value));
        EXPECT_THAT(
            Load(folder.path()).code(),
            ::testing::AnyOf(StatusCode::kOk, StatusCode::kDataLoss, StatusCode::kInvalidArgument,
                             StatusCode::kNotFound, StatusCode::kUnimplemented))
            << name << ": " << key << " = " << value;
      }
      mock_->ClearLog();
    }
  }
}

TEST_F(Folders, AnAdapterMustFitAndBePlainLora) {
  const std::string peft = Fixture("models/llama_lora");
  EXPECT_THAT(Load(Fixture("models/gemma4_per_layer"), peft),
              StatusIs(StatusCode::kDataLoss, "lora_"));
  EXPECT_THAT(Load(Fixture("models/mixtral"), peft),
              StatusIs(StatusCode::kUnimplemented, "lora_A", "no place"));
  EXPECT_THAT(Load(Fixture("models/gemma3"), peft + ".gguf"),
              StatusIs(StatusCode::kInvalidArgument, "llama", "gemma3"));
  EXPECT_THAT(Load(Fixture("models/llama"), Fixture("models/llama.gguf")),
              StatusIs(StatusCode::kInvalidArgument, "not a LoRA"));
  EXPECT_THAT(Load(Fixture("models/llama"), Fixture("models/llama")),
              StatusIs(StatusCode::kNotFound, "adapter_config.json"));
  for (const auto& [members, named] : {std::pair(R"("use_dora": true)", "use_dora"),
                                       {R"("peft_type": "IA3")", "IA3"},
                                       {R"("init_lora_weights": "pissa")", "pissa"},
                                       {R"("alpha_pattern": {"q_proj": 2})", "alpha_pattern"}}) {
    const CopiedFolder adapter("models/llama_lora");
    adapter.Set("adapter_config.json", members);
    EXPECT_THAT(Load(Fixture("models/llama"), adapter.path()),
                StatusIs(StatusCode::kUnimplemented, named));
  }
}

}  // namespace
}  // namespace nybble::testing
