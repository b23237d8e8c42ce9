#include "models/engine/draft_model.h"

#include <algorithm>
#include <string>
#include <vector>

#include "base/status.h"
#include "base/text.h"

namespace nybble::models {
namespace {

bool HasRecurrentStates(const Model& model) {
  return std::ranges::any_of(model.config.layers, KvCache::StateBytes);
}

// The sizes of one family differ in their padding, and in the control tokens that they have.
absl::Status CheckSameVocabulary(const Tokenizer& model, const Tokenizer& draft) {
  for (Token token = 0; token < std::min(model.size(), draft.size()); ++token) {
    if (model.IsSpecial(token) || draft.IsSpecial(token)) continue;
    const std::string ours = model.Decode(token);
    const std::string theirs = draft.Decode(token);
    if (ours == theirs || ours.empty() || theirs.empty()) continue;
    return InvalidArgument("the draft model has another vocabulary: its token %d is %s, and not %s",
                           token, Quoted(theirs), Quoted(ours));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckDrafting(const LanguageModel::State& model, const LanguageModel::State* draft,
                           const EngineOptions& options) {
  if (options.draft_tokens == 0) return absl::OkStatus();
  if (HasRecurrentStates(model.model) || (draft != nullptr && HasRecurrentStates(draft->model))) {
    return Unimplemented(
        "a model with recurrent states cannot take a token back, so it cannot go with draft tokens "
        "or a draft model");
  }
  if (draft != nullptr && draft->model.ranks.ranks() > 1) {
    return Unimplemented("a draft model cannot be split between ranks; load it whole on each");
  }
  if (draft == nullptr || !model.tokenizer || !draft->tokenizer) return absl::OkStatus();
  return CheckSameVocabulary(*model.tokenizer, *draft->tokenizer);
}

absl::StatusOr<DraftModel> DraftModel::Create(const LanguageModel::State& draft,
                                              const Runner& engine) {
  absl::StatusOr<Runner> runner =
      CatchOutOfMemory([&] { return Runner::CreateBeside(engine, *draft.backend, draft.model); });
  NYBBLE_RETURN_IF_ERROR(
      AgreeOn(engine.model().ranks, WithContext("the draft model", runner.status())));
  return DraftModel(*std::move(runner), engine.model());
}

absl::Status DraftModel::Agree(const absl::Status& status) const {
  return AgreeOn(engine_->ranks, WithContext("the draft model", status));
}

absl::Status DraftModel::Read(std::span<const Chunk> chunks) {
  // No logits are needed, but only a step that wants them all has a graph.
  const bool is_decoding = StepShape::Of(chunks).longest == 1;
  std::vector<Chunk> own(chunks.begin(), chunks.end());
  for (Chunk& chunk : own) chunk.wanted = is_decoding ? 1 : 0;
  std::vector<Draw> draws(is_decoding ? own.size() : 0);
  return Agree(Run(own, draws, /*goes_on=*/false));
}

absl::Status DraftModel::Guess(std::span<Draft> drafts) {
  const std::int64_t most = std::ranges::max_element(drafts, {}, &Draft::room)->room;
  absl::Status status;
  for (std::int64_t index = 0; index < most && status.ok(); ++index)
    status = GuessAfter(index, drafts);
  return Agree(status);
}

absl::Status DraftModel::GuessAfter(std::int64_t index, std::span<Draft> drafts) {
  std::vector<Draft*> going;
  std::vector<Chunk> chunks;
  std::vector<Draw> draws;
  for (Draft& draft : drafts) {
    if (draft.guesses() != index || (index == draft.room && index != 0)) continue;
    going.push_back(&draft);
    chunks.push_back(draft.ChunkOf(index, 1));
    Draw& draw = draws.emplace_back();
    if (draft.room == 0) continue;
    // With the engine's seed, two draws from like distributions mostly give the same token.
    NYBBLE_ASSIGN_OR_RETURN(draw, draft.DrawAfter(index));
    draw.settings.likeliest = SampleSettings::kNone;
    draw.keeps_logits = false;
    std::erase_if(draw.edits, [&](const LogitEdit& edit) {
      return edit.column >= runner_.model().vocabulary_size();
    });
  }
  if (going.empty()) return absl::OkStatus();
  NYBBLE_RETURN_IF_ERROR(Run(chunks, draws, going.size() == 1 && index + 1 < going.front()->room));
  for (std::size_t i = 0; i < going.size(); ++i) {
    const Token token = draws[i].result.actual.token;
    if (going[i]->room != 0 && token >= 0 && token < engine_->vocabulary_size())
      going[i]->tokens.push_back(token);
  }
  return absl::OkStatus();
}

absl::Status DraftModel::CatchUp(std::span<const Draft> drafts, std::span<const Draw> draws) {
  std::vector<Chunk> chunks;
  for (const Draft& draft : drafts) {
    const auto drawn = [](const Draw& draw) { return draw.result.actual.token; };
    if (draft.guesses() != 0 && std::ranges::equal(std::span(draft.tokens).subspan(1),
                                                   draws.first(draft.guesses()), {}, {}, drawn)) {
      chunks.push_back(draft.ChunkOf(draft.guesses(), 1));
    }
    draws = draws.subspan(draft.tokens.size());
  }
  return chunks.empty() ? absl::OkStatus() : Read(chunks);
}

// A token that it lacks is read as another, which can only spoil its guesses.
absl::Status DraftModel::Run(std::span<const Chunk> chunks, std::span<Draw> draws, bool goes_on) {
  std::vector<Chunk> own(chunks.begin(), chunks.end());
  std::vector<std::vector<Token>> texts;
  for (Chunk& chunk : own) {
    std::vector<Token>& text = texts.emplace_back(chunk.tokens.begin(), chunk.tokens.end());
    std::ranges::replace_if(
        text, [&](Token token) { return token >= runner_.model().vocabulary_size(); }, 0);
    chunk.tokens = text;
  }
  return runner_.Run(own, draws, goes_on);
}

}  // namespace nybble::models
