// The engine's batches, memory and failures.

#include <atomic>
#include <cmath>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "nybble/extensions.h"
#include "tests/models/on_the_mock.h"

namespace nybble::testing {
namespace {

using absl::StatusCode;

class Engines : public OnTheMock {
 protected:
  LoadedModel Start(const EngineOptions& options, const TestModel& model = RandomModel("llama")) {
    return LoadedModel::From(*backend_, model, options).value();
  }
  static Request Ask(Tokens prompt, int tokens) {
    return {.prompt = std::move(prompt), .most_tokens = tokens, .stop_at_end = false};
  }
};

TEST_F(Engines, AStepOfDecodingIsOneReplay) {
  LoadedModel loaded = Start({}, RandomModel("qwen3moe"));
  for (int i = 0; i < 11; ++i) ASSERT_OK(loaded.engine.Submit(Ask(SomeTokens(3, i), 9 + i % 2)));
  for (int step = 0; step < 3; ++step) ASSERT_OK(loaded.engine.Step());
  loaded.engine.Cancel(1);  // Ten are padded to twelve, as eleven were.
  mock_->ClearLog();
  for (int step = 0; step < 5; ++step) ASSERT_OK(loaded.engine.Step());
  EXPECT_EQ(Count(CallKind::kReplay), 5);
  EXPECT_EQ(Count(CallKind::kSynchronize), 5);
  EXPECT_EQ(mock_->Calls().size(), 20);  // And an Upload and a Sample.
}

TEST_F(Engines, ALoneRequestsNextTokenIsQueuedBeforeItWaits) {
  LoadedModel loaded = Start({});
  ASSERT_OK(loaded.engine.Submit(Ask({1, 2}, 9)));
  for (int step = 0; step < 4; ++step) ASSERT_OK(loaded.engine.Step());
  const auto calls_of_a_step = [&] {
    mock_->ClearLog();
    EXPECT_OK(loaded.engine.Step());
    std::vector<CallKind> kinds;
    for (const MockCall& call : mock_->Calls()) kinds.push_back(call.kind);
    return kinds;
  };
  using enum CallKind;
  for (int step = 4; step < 8; ++step) {
    EXPECT_THAT(calls_of_a_step(),
                ::testing::ElementsAre(kRun, kRecord, kRun, kReplay, kSynchronize));
  }
  EXPECT_THAT(calls_of_a_step(), ::testing::ElementsAre(kRun, kSynchronize));  // It is the last.
}

// The CPU backend never runs ahead, and has the mock's arithmetic.
TEST_F(Engines, RunningAheadChangesNoToken) {
  const EngineOptions options = {.batch_invariant = true};
  LoadedModel calm =
      LoadedModel::From(**CreateBackend("cpu"), RandomModel("llama"), options).value();
  Request request = Ask(SomeTokens(5), 50);
  request.sampling = {.temperature = 1, .seed = 1, .repeat_penalty = 2};
  const Tokens expected = calm.engine.Generate(request).value().tokens;

  LoadedModel loaded = Start(options);
  for (const bool is_cancelled : {false, true}) {
    for (int steps = 4; steps < 20; ++steps) {
      ASSERT_OK_AND_ASSIGN(const RequestId first, loaded.engine.Submit(request));
      Output whole;
      for (int step = 0; step < steps; ++step) whole.Append(loaded.engine.Step().value().front());
      if (is_cancelled) loaded.engine.Cancel(first);
      ASSERT_EQ(loaded.engine.Generate(request).value().tokens, expected);
      whole.Append(loaded.Drain().at(first));
      ASSERT_EQ(whole.tokens,
                Tokens(expected.begin(), expected.begin() + (is_cancelled ? steps : 50)));
    }
  }
}

TEST_F(Engines, AFaultWhileRunningAheadSpoilsNoTokenAndNoPage) {
  Request request = Ask(SomeTokens(8), 12);
  request.sampling = {.temperature = 1, .seed = 1};
  const LanguageModel model = Start({}).model;
  const EngineOptions options = {.sequences = 1, .batch_invariant = true};
  const Tokens expected = Engine::Create(model, options)->Generate(request).value().tokens;
  Request longer = Ask(request.prompt, 1);
  longer.prompt.insert(longer.prompt.end(), expected.begin(), expected.end());
  longer.logits = true;
  const auto logits_of = [&](Engine& engine) {
    return engine.Generate(longer).value().predictions.front().logits;
  };
  ASSERT_OK_AND_ASSIGN(Engine calm, Engine::Create(model, options));
  const std::vector<float> logits = logits_of(calm);

  using enum CallKind;
  for (const auto& [call, deferred] : {std::pair(kRun, false),
                                       {kRun, true},
                                       {kReplay, false},
                                       {kReplay, true},
                                       {kRecord, false},
                                       {kSynchronize, false}}) {
    for (int nth = 1; nth <= (call == kRun ? 14 : 6); ++nth) {
      ASSERT_OK_AND_ASSIGN(Engine engine, Engine::Create(model, options));
      ASSERT_OK(engine.Submit(request));
      Output whole;
      for (int step = 0; !whole.is_finished(); ++step) {
        if (step == 3) mock_->Inject({.call = call, .nth = nth, .deferred = deferred});
        whole.Append(engine.Step().value().front());
      }
      EXPECT_THAT(whole.status, StatusIs(StatusCode::kResourceExhausted)) << call << " " << nth;
      EXPECT_EQ(whole.tokens,
                Tokens(expected.begin(), expected.begin() + std::ssize(whole.tokens)));
      EXPECT_EQ(logits_of(engine), logits);
    }
  }
}

TEST_F(Engines, OnlyATokenThatIsReadCanFailARequestThatRunsAhead) {
  for (const float poison : {NAN, INFINITY}) {
    TestModel model = RecitingModel({10, 11, 12, 13, 14, 15, 2});
    model.tensors["token_embd.weight"].values[32 * 2 + 3] = poison;
    LoadedModel loaded = Start({}, model);
    EXPECT_THAT(loaded.engine.Generate(Ask({10}, 9)), StatusIs(StatusCode::kDataLoss, "finite"));
    mock_->ClearLog();  // The step that ran ahead had no token to read.
    for (int i = 0; i < 2; ++i) {
      EXPECT_EQ(loaded.engine.Generate({.prompt = {10}}).value().finish, Finish::kEnd);
    }
  }
}

TEST_F(Engines, ALayerIsSixFusedOperations) {
  LoadedModel loaded = Start({}, ModelVariants()["mixed_formats"]);
  mock_->ClearLog();
  ASSERT_OK(loaded.engine.Generate(Ask(SomeTokens(3), 1)));
  std::string names;
  for (const MockCall& call : mock_->Calls()) {
    if (!call.operation) continue;
    names.append(OperationName(call.operation->kind()));
    if (const auto* qkv = call.operation->As<MultiLinear>())
      names += std::to_string(qkv->projections.size());
    names += ' ';
  }
  const std::string rest = " Rope PagedAttention Linear Linear Linear ";
  EXPECT_EQ(names, "Fill Upload Dequantize MultiLinear2" + rest + "MultiLinear1" + rest +
                       "Linear Sample ");
}

TEST_F(Engines, ASharedPrefixIsNotReadAgain) {
  for (const bool reuses : {true, false}) {
    LoadedModel loaded = Start({.reuse_prefixes = reuses});
    Tokens prompt = SomeTokens(48);
    const auto reused = [&] {
      return loaded.engine.Generate(Ask(prompt, 1)).value().reused_tokens;
    };
    EXPECT_EQ(reused(), 0);
    EXPECT_EQ(reused(), reuses ? 32 : 0);  // The last token's logits are needed.
    prompt[31] = 1;
    EXPECT_EQ(reused(), reuses ? 16 : 0);
    prompt[0] = 1;
    EXPECT_EQ(reused(), 0);
  }
}

TEST_F(Engines, TheCacheIsSizedFromFreeMemory) {
  const LanguageModel model = Start({}).model;
  EXPECT_EQ(Engine::Create(model, {.sequences = 3})->options().cache_tokens, 3 * 64);
  mock_->SetMemoryLimit(mock_->Memory().live_bytes + (1 << 19));
  // A token takes 128 bytes in f16, and 96 in bytes with their scales.
  for (const auto& [type, token_bytes] : {std::pair(DType::kF16, 128), {DType::kU8, 96}}) {
    ASSERT_OK_AND_ASSIGN(const Engine engine,
                         Engine::Create(model, {.batch = 64, .cache_type = type}));
    const std::int64_t cache = engine.options().cache_tokens * token_bytes;
    const std::int64_t left = backend_->FindExtension<MemoryGauge>()->FreeBytes().value();
    EXPECT_THAT(100 * cache / (cache + left),
                ::testing::AllOf(::testing::Ge(88), ::testing::Le(93)));
  }
  EXPECT_EQ(Engine::Create(model, {.batch = 8, .cache_tokens = 20})->options().context, 32);
  EXPECT_THAT(Engine::Create(model, {.context = 33, .batch = 8, .cache_tokens = 32}),
              StatusIs(StatusCode::kInvalidArgument, "32", "33"));
  for (const EngineOptions& bad : std::vector<EngineOptions>{{.context = -1},
                                                             {.sequences = 0},
                                                             {.batch = 0},
                                                             {.cache_type = DType::kF32},
                                                             {.activations = DType::kU8}}) {
    EXPECT_THAT(Engine::Create(model, bad), StatusIs(StatusCode::kInvalidArgument));
  }
}

TEST_F(Engines, AFailureOfAnyCallIsReportedAndLeaksNothing) {
  const TempFolder folder;
  const std::string path = folder.Write("m.gguf", RandomModel("qwen2").Gguf());
  const auto run = [&]() -> absl::Status {
    NYBBLE_ASSIGN_OR_RETURN(LoadedModel loaded,
                            LoadedModel::From(*backend_, path, {.context = 8, .sequences = 1}));
    return loaded.engine
        .Generate({.prompt = {1, 5},
                   .most_tokens = 3,
                   .sampling = {.repeat_penalty = 2},
                   .logits = true,
                   .predict_from = 1})
        .status();
  };
  ASSERT_OK(run());
  std::map<CallKind, std::int64_t> counts;
  for (const MockCall& call : mock_->Calls()) ++counts[call.kind];
  counts[CallKind::kCreateStream] = 2;  // The backend keeps those that it made for packing.
  counts.erase(CallKind::kFree);
  counts.erase(CallKind::kSynchronize);  // A destructor's wait has nobody to tell.
  for (const auto& [kind, count] : counts) {
    for (std::int64_t nth = 1; nth <= count; ++nth) {
      mock_->Inject({.call = kind, .nth = nth});
      ASSERT_THAT(run(), StatusIs(StatusCode::kResourceExhausted)) << kind << " " << nth;
      ASSERT_EQ(mock_->Memory().live_bytes, 0);
      mock_->ClearFaults();
    }
  }
  mock_->Inject({.call = CallKind::kReplay, .deferred = true});
  EXPECT_THAT(run(), StatusIs(StatusCode::kResourceExhausted));
}

TEST_F(Engines, OneRequestsNaNEndsOnlyThatRequest) {
  TestModel model = RandomModel("qwen3moe");
  model.tensors["token_embd.weight"].values[32 * 7 + 3] = NAN;
  LoadedModel loaded = Start({.batch = 20, .batch_invariant = true}, model);
  const Tokens alone = loaded.engine.Generate(Ask({1, 2}, 6)).value().tokens;
  ASSERT_OK_AND_ASSIGN(const RequestId sound, loaded.engine.Submit(Ask({1, 2}, 6)));
  Tokens poisoned(30, 1);
  poisoned[17] = 7;
  ASSERT_OK_AND_ASSIGN(const RequestId spoiled, loaded.engine.Submit(Ask(poisoned, 6)));
  std::map<RequestId, Output> outputs = loaded.Drain();
  EXPECT_EQ(outputs[sound].tokens, alone);
  EXPECT_THAT(outputs[spoiled].status, StatusIs(StatusCode::kDataLoss, "not finite"));
  EXPECT_EQ(loaded.engine.Generate(Ask(Tokens(30, 1), 1)).value().reused_tokens, 0);
}

TEST_F(Engines, ALostDeviceEndsEveryRequest) {
  LoadedModel loaded = Start({.sequences = 2});
  for (int i = 0; i < 5; ++i) ASSERT_OK(loaded.engine.Submit(Ask({i}, 9)));
  ASSERT_OK(loaded.engine.Step());
  mock_->LoseDevice();
  ASSERT_OK_AND_ASSIGN(const std::vector<Output> outputs, loaded.engine.Step());
  EXPECT_THAT(outputs, ::testing::AllOf(::testing::SizeIs(5),
                                        ::testing::Each(::testing::Field(
                                            &Output::status, StatusIs(StatusCode::kInternal)))));
  EXPECT_TRUE(loaded.engine.IsIdle());
  EXPECT_THAT(loaded.engine.Submit(Ask({1}, 1)), StatusIs(StatusCode::kInternal));
}

TEST_F(Engines, GenerateKeepsTheOutputsOfOtherRequests) {
  LoadedModel loaded = Start({.batch_invariant = true});
  ASSERT_OK_AND_ASSIGN(const RequestId other, loaded.engine.Submit(Ask({1}, 3)));
  ASSERT_OK_AND_ASSIGN(const Output own, loaded.engine.Generate(Ask({1}, 5)));
  EXPECT_EQ(loaded.Drain().at(other).tokens, Tokens(own.tokens.begin(), own.tokens.begin() + 3));
}

TEST_F(Engines, AnyThreadMaySubmitCancelAndGenerate) {
  LoadedModel loaded = Start({.sequences = 3, .batch_invariant = true});
  const Tokens alone = loaded.engine.Generate(Ask({1}, 4)).value().tokens;
  std::atomic<int> callers = 3;
  std::vector<std::jthread> threads;
  threads.reserve(3);
  for (int i = 0; i < 3; ++i) {
    threads.emplace_back([&] {
      for (int round = 0; round < 5; ++round) {
        loaded.engine.Cancel(loaded.engine.Submit(Ask({2}, 50)).value());
        EXPECT_EQ(loaded.engine.Generate(Ask({1}, 4)).value().tokens, alone);
      }
      --callers;
    });
  }
  int finished = 0;
  while (callers != 0 || !loaded.engine.IsIdle()) {
    ASSERT_OK_AND_ASSIGN(const std::vector<Output> outputs, loaded.engine.Step());
    for (const Output& output : outputs) finished += output.is_finished() ? 1 : 0;
    std::this_thread::yield();
  }
  EXPECT_EQ(finished, 15);
}

TEST(LanguageModels, OutliveTheirBackendsAndServeSeveralEngines) {
  LoadedModel loaded = LoadedModel::From(**CreateBackend("cpu"), RandomModel("llama")).value();
  LoadedModel second = {loaded.model, Engine::Create(loaded.model).value()};
  EXPECT_EQ(loaded.LogitsAfter(SomeTokens(5)).value(), second.LogitsAfter(SomeTokens(5)).value());
}

}  // namespace
}  // namespace nybble::testing
