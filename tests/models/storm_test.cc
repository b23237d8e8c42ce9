// Thousands of arrivals, cancellations and faults, on a cache that is far too small.

#include <map>
#include <random>
#include <set>
#include <vector>

#include "tests/models/on_the_mock.h"

namespace nybble::testing {
namespace {

struct StormCase {
  const char* name;
  DType cache;
  std::int64_t cache_tokens;
  bool has_states = false;
  std::int64_t draft_tokens = 0;
  bool has_draft_model = false;

  // A larger cache has padded batches instead of preemptions.
  bool is_cramped() const { return cache_tokens < 400; }
};

class Storm : public OnTheMock, public ::testing::WithParamInterface<StormCase> {
 protected:
  absl::StatusOr<LoadedModel> Load(const EngineOptions& options) {
    if (!GetParam().has_states)
      return LoadedModel::From(*backend_, RandomModel("qwen3moe"), options);
    return LoadedModel::From(*backend_, Fixture("models/qwen35_experts"), options);
  }

  int Below(int end) { return static_cast<int>(random_() % end); }

  // Many share the start of their prompts.
  Request RandomRequest(std::int64_t vocabulary_size) {
    Request request = {.prompt = SomeTokens(1 + Below(40), 1 + Below(3)),
                       .most_tokens = Below(3) == 0 ? Below(60) : Below(6),
                       .sampling = {.temperature = static_cast<float>(Below(2)),
                                    .top_p = 0.9F,
                                    .seed = random_(),
                                    .presence_penalty = static_cast<float>(Below(2))},
                       .stop = {"a"},
                       .log_probabilities = true};
    request.prompt.back() = Below(269);
    for (Token& token : request.prompt) token = static_cast<Token>(token % vocabulary_size);
    // With so small a vocabulary, a text would end before it outgrew its pages.
    if (GetParam().has_states) {
      request.stop = {};
      request.stop_at_end = false;
    }
    // With few tokens to choose from, a text often repeats itself.
    for (Token token = 5; token < 8 && GetParam().draft_tokens != 0; ++token)
      request.sampling.bias[token] = 20;
    if (Below(8) == 0) request.predict_from = 1 + Below(40);
    return request;
  }

  void InjectAFault() {
    constexpr CallKind kCalls[] = {
        CallKind::kRun,      CallKind::kRun,          CallKind::kReplay,    CallKind::kSynchronize,
        CallKind::kAllocate, CallKind::kBeginCapture, CallKind::kEndCapture};
    const CallKind call = kCalls[Below(std::size(kCalls))];
    mock_->Inject(
        {.call = call,
         .nth = call == CallKind::kRun ? 1 + Below(20) : 1,
         .times = 1 + Below(3),
         .deferred = (call == CallKind::kRun || call == CallKind::kReplay) && Below(2) == 0});
  }

  std::mt19937 random_{static_cast<unsigned>(GetParam().cache)};
};

// It is all that the request gives alone, or its start if it was cut short.
void ExpectAsAlone(const Output& output, const Output& alone) {
  const bool is_whole = output.status.ok();
  ASSERT_LE(output.predictions.size(), alone.predictions.size());
  for (std::size_t i = 0; i < output.predictions.size(); ++i) {
    ASSERT_EQ(output.predictions[i].position, alone.predictions[i].position);
    ASSERT_EQ(output.predictions[i].actual.log_probability,
              alone.predictions[i].actual.log_probability);
  }
  Tokens tokens = alone.tokens;
  if (!is_whole) tokens.resize(output.tokens.size());
  ASSERT_EQ(output.tokens, tokens);
  ASSERT_EQ(output.text, is_whole ? alone.text : alone.text.substr(0, output.text.size()));
  if (!is_whole) return;
  ASSERT_EQ(output.finish, alone.finish);
  ASSERT_EQ(output.predictions.size(), alone.predictions.size());
}

TEST_P(Storm, EachRequestEndsAsItDoesAloneOrWithItsError) {
  constexpr int kArrivals = 2000;
  EngineOptions options = {.context = 64,
                           .sequences = 1,
                           .cache_type = GetParam().cache,
                           .reuse_prefixes = false,
                           .batch_invariant = true};
  ASSERT_OK_AND_ASSIGN(LoadedModel calm, Load(options));
  std::vector<std::pair<Request, Output>> cases(120);
  for (auto& [request, alone] : cases) {
    request = RandomRequest(calm.model.vocabulary_size());
    ASSERT_OK_AND_ASSIGN(alone, calm.engine.Generate(request));
  }

  options.sequences = 12;
  options.batch = 48;
  options.cache_tokens = GetParam().cache_tokens;
  options.reuse_prefixes = true;
  options.draft_tokens = GetParam().draft_tokens;
  if (GetParam().has_draft_model) {
    options.draft_model = LoadedModel::From(*backend_, RandomModel("llama")).value().model;
  }
  ASSERT_OK_AND_ASSIGN(Engine engine, Engine::Create(calm.model, options));
  std::map<RequestId, std::pair<int, Output>> open;  // Each one's case, and its output so far.
  std::set<RequestId> cancelled;
  std::map<Finish, int> finishes;
  std::int64_t reused = 0;
  for (int arrivals = 0; arrivals < kArrivals || !engine.IsIdle();) {
    for (int burst = open.size() < 20 ? Below(5) : 0; burst > 0 && arrivals < kArrivals;
         --burst, ++arrivals) {
      const int index = Below(static_cast<int>(cases.size()));
      ASSERT_OK_AND_ASSIGN(const RequestId id, engine.Submit(cases[index].first));
      open[id] = {index, {}};
    }
    if (Below(4) == 0) engine.Cancel(*cancelled.insert(arrivals - Below(30)).first);
    const bool has_fault = Below(5) == 0;
    if (has_fault) InjectAFault();
    ASSERT_OK_AND_ASSIGN(const std::vector<Output> outputs, engine.Step());
    mock_->ClearFaults();
    for (const Output& output : outputs) {
      auto& [index, whole] = open.at(output.id);
      whole.Append(output);
      if (!whole.is_finished()) continue;
      ASSERT_NO_FATAL_FAILURE(ExpectAsAlone(whole, cases[index].second)) << "request " << output.id;
      ASSERT_TRUE(whole.finish != Finish::kFailed ||
                  (has_fault && absl::IsResourceExhausted(whole.status)))
          << whole.status;
      ASSERT_TRUE(whole.finish != Finish::kCancelled || cancelled.contains(output.id));
      ++finishes[whole.finish];
      reused += whole.reused_tokens;
      open.erase(output.id);
    }
  }
  EXPECT_THAT(open, ::testing::IsEmpty());
  EXPECT_EQ(engine.Usage().held_tokens, 0);
  // The storm must have reached what it is meant to test.
  EXPECT_GT(finishes[Finish::kLength], kArrivals / 3);
  EXPECT_GT(finishes[Finish::kFailed], 10);
  EXPECT_GT(finishes[Finish::kCancelled], 10);
  EXPECT_GE(engine.Usage().preemptions, GetParam().is_cramped() ? 10 : 0);
  EXPECT_GT(reused, kArrivals);
  if (GetParam().draft_tokens == 0) return;
  EXPECT_GT(engine.Usage().accepted_tokens, 100);
  EXPECT_GT(engine.Usage().drafted_tokens, engine.Usage().accepted_tokens + 100);
}

INSTANTIATE_TEST_SUITE_P(
    , Storm,
    ::testing::Values(StormCase{"f16", DType::kF16, 400}, StormCase{"u8", DType::kU8, 80},
                      StormCase{"states", DType::kF16, 400, true},
                      StormCase{"cramped_states", DType::kF16, 96, true},
                      StormCase{"repeats", DType::kU8, 96, false, 7},
                      StormCase{"draft_model", DType::kF16, 96, false, 3, true}),
    [](const auto& each) { return std::string(each.param.name); });

}  // namespace
}  // namespace nybble::testing
