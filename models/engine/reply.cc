#include "models/engine/reply.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "base/arithmetic.h"
#include "base/status.h"

namespace nybble::models {
namespace {

constexpr float kLargest = std::numeric_limits<float>::max();
constexpr float kLargestPenalty = Sampling::kLargestPenalty;

absl::Status CheckWithin(std::string_view name, double value, double least, double most) {
  if (value >= least && value <= most) return absl::OkStatus();
  return InvalidArgument("%s is %g, but must be from %g to %g", name, value, least, most);
}

absl::Status CheckSampling(const Sampling& sampling, const Model& model) {
  absl::Status status = CheckWithin("temperature", sampling.temperature, 0, kLargest);
  status.Update(CheckWithin("top_k", sampling.top_k, 0, std::numeric_limits<int>::max()));
  status.Update(CheckWithin("top_p", sampling.top_p, 0, 1));
  status.Update(CheckWithin("min_p", sampling.min_p, 0, 1));
  status.Update(
      CheckWithin("repeat_penalty", sampling.repeat_penalty, 1 / kLargestPenalty, kLargestPenalty));
  for (const auto& [name, penalty] : {std::pair("frequency_penalty", sampling.frequency_penalty),
                                      {"presence_penalty", sampling.presence_penalty}}) {
    status.Update(CheckWithin(name, penalty, -kLargestPenalty, kLargestPenalty));
  }
  for (const auto& [token, bias] : sampling.bias) {
    status.Update(WithContext("bias", model.CheckTokens({&token, 1})));
    status.Update(CheckWithin("a bias", bias, -INFINITY, kLargestPenalty));
  }
  return status;
}

}  // namespace

absl::Status CheckRequest(const Request& request, const Model& model, std::int64_t context) {
  if (request.prompt.empty()) return InvalidArgument("the prompt has no tokens");
  if (std::ssize(request.prompt) > context) {
    return ResourceExhausted("the prompt has %d tokens, but the context holds %d",
                             request.prompt.size(), context);
  }
  if (request.most_tokens < 0) return InvalidArgument("most_tokens is %d", request.most_tokens);
  if (request.predict_from.value_or(1) < 1) {
    return InvalidArgument("predict_from is %d, but the first token that is predicted is at 1",
                           request.predict_from.value_or(1));
  }
  for (const std::string& stop : request.stop) {
    if (stop.empty()) return InvalidArgument("a stop string is empty");
    if (Utf8Stream().Push(stop) != stop) return InvalidArgument("a stop string is not UTF-8");
  }
  NYBBLE_RETURN_IF_ERROR(model.CheckTokens(request.prompt));
  NYBBLE_RETURN_IF_ERROR(WithContext("forced", model.CheckTokens(request.forced)));
  NYBBLE_RETURN_IF_ERROR(WithContext("spelled", model.CheckTokens(request.spelled)));
  NYBBLE_RETURN_IF_ERROR(CheckWithin("likeliest", request.likeliest, 0, Sample::kMostLikeliest));
  return CheckSampling(request.sampling, model);
}

Reply::Reply(RequestId id, Request request, const LanguageModel::State& model, std::int64_t context)
    : request_(std::move(request)),
      model_(model),
      context_(context),
      stops_(request_.stop),
      output_{.id = id} {
  for (const auto& [token, bias] : request_.sampling.bias) edited_[token].bias = bias;
  if (request_.sampling.repeat_penalty != 1) {
    for (const Token token : request_.prompt) edited_[token].was_seen = true;
  }
  if (request_.most_tokens == 0 && !IsInPrompt(FirstWanted() + 1)) End(Finish::kLength);
}

std::vector<Token> Reply::TokensToRead() const {
  return {request_.prompt.begin(), request_.prompt.end() - (request_.most_tokens == 0 ? 1 : 0)};
}

std::int64_t Reply::FirstWanted() const {
  const std::int64_t size = std::ssize(request_.prompt);
  return std::min(size, request_.predict_from.value_or(size)) - 1;
}

bool Reply::PredictsGenerated() const {
  return request_.log_probabilities || request_.likeliest != 0 || request_.logits;
}

absl::StatusOr<Draw> Reply::DrawAfter(std::int64_t position, std::span<const Token> guesses) {
  Draw draw = {.keeps_logits = request_.logits};
  SampleSettings& settings = draw.settings;
  if (IsInPrompt(position + 1) || PredictsGenerated()) settings.likeliest = request_.likeliest;
  if (IsInPrompt(position + 1)) {
    settings.forced = request_.prompt[position + 1];
  } else if (generated_.size() < request_.forced.size()) {
    settings.forced = request_.forced[generated_.size()];
  } else {
    const Sampling& sampling = request_.sampling;
    settings.temperature = sampling.temperature;
    settings.top_k = sampling.top_k;
    settings.top_p = sampling.top_p;
    settings.min_p = sampling.min_p;
    settings.seed_low = static_cast<std::uint32_t>(sampling.seed.value_or(0));
    settings.seed_high = static_cast<std::uint32_t>(sampling.seed.value_or(0) >> 32);
    settings.step = static_cast<std::uint32_t>(generated_.size() + guesses.size());
    NYBBLE_RETURN_IF_ERROR(UpdateMask());
    draw.edits = EditsAfter(guesses);
    draw.mask = mask_;
  }
  return draw;
}

std::int64_t Reply::RoomAfter(std::int64_t position) const {
  if (IsInPrompt(position + 1)) return 0;
  return std::min(request_.most_tokens - std::ssize(generated_), context_ - position) - 1;
}

std::vector<Token> Reply::GuessFromText(std::int64_t most) {
  const std::int64_t prompt = std::ssize(request_.prompt);
  for (std::int64_t at = repeats_.size(); at < prompt + std::ssize(generated_); ++at) {
    repeats_.Add(at < prompt ? request_.prompt[at] : generated_[at - prompt]);
  }
  return repeats_.Guess(most);
}

void Reply::Penalize(Token generated, EditedTokens& edited) const {
  const Sampling& sampling = request_.sampling;
  if (sampling.repeat_penalty != 1 || sampling.frequency_penalty != 0 ||
      sampling.presence_penalty != 0) {
    edited[generated].was_seen = true;
    ++edited[generated].times_generated;
  }
}

std::vector<LogitEdit> Reply::EditsAfter(std::span<const Token> guesses) const {
  if (guesses.empty()) return EditsOf(edited_);
  EditedTokens edited = edited_;
  for (const Token guess : guesses) Penalize(guess, edited);
  return EditsOf(edited);
}

std::vector<LogitEdit> Reply::EditsOf(const EditedTokens& tokens) const {
  const Sampling& sampling = request_.sampling;
  std::vector<LogitEdit> edits;
  edits.reserve(tokens.size());
  for (const auto& [token, edited] : tokens) {
    const float penalty = static_cast<float>(edited.times_generated) * sampling.frequency_penalty +
                          (edited.times_generated != 0 ? sampling.presence_penalty : 0);
    edits.push_back({token, edited.was_seen ? sampling.repeat_penalty : 1, edited.bias - penalty});
  }
  return edits;
}

absl::Status Reply::UpdateMask() {
  if (!request_.mask || !mask_.empty()) return absl::OkStatus();
  mask_.assign(CeilDiv(model_.model.vocabulary_size(), 32), ~std::uint32_t{0});
  return request_.mask(generated_, mask_);
}

std::optional<Token> Reply::Accept(std::int64_t position, Prediction result) {
  const Token token = result.actual.token;
  if (token < 0) {
    End(Finish::kFailed,
        token == Sample::kNoneAllowed
            ? InvalidArgument("the mask and the bias rule out every token")
            : DataLoss("the model's logits are not finite: its weights are damaged, or its "
                       "activations overflow"));
    return std::nullopt;
  }
  result.position = position + 1;
  if (IsInPrompt(position + 1) || PredictsGenerated()) {
    output_.predictions.push_back(std::move(result));
  }
  if (IsInPrompt(position + 1)) {
    if (request_.most_tokens == 0 && !IsInPrompt(position + 2)) End(Finish::kLength);
    return std::nullopt;
  }
  Generate(token);
  return output_.is_finished() ? std::nullopt : std::optional(token);
}

void Reply::Generate(Token token) {
  generated_.push_back(token);
  output_.tokens.push_back(token);
  mask_.clear();
  Penalize(token, edited_);
  if (const Tokenizer* tokenizer = model_.tokenizer.get()) {
    if (request_.stop_at_end && tokenizer->IsEnd(token)) return End(Finish::kEnd);
    const bool is_spelled = std::ranges::count(request_.spelled, token) != 0;
    output_.text += stops_.Push(
        characters_.Push(is_spelled ? tokenizer->Spelling(token) : tokenizer->Decode(token)));
  }
  if (stops_.has_stopped()) return End(Finish::kStop);
  if (std::ssize(generated_) == request_.most_tokens) return End(Finish::kLength);
  // The last token is never read, so it needs no room.
  if (std::ssize(request_.prompt) + std::ssize(generated_) > context_) End(Finish::kContext);
}

void Reply::NoteRead(std::int64_t start, std::int64_t end) {
  if (output_.read_tokens == 0) output_.reused_tokens = start;
  output_.read_tokens = std::clamp(end, output_.read_tokens, std::ssize(request_.prompt));
}

void Reply::NoteGuesses(std::int64_t drafted, std::int64_t accepted) {
  output_.drafted_tokens += drafted;
  output_.accepted_tokens += accepted;
}

void Reply::End(Finish finish, absl::Status status) {
  // What was held back may be the start of a stop string that would have come.
  if (status.ok()) {
    output_.text += stops_.Push(characters_.Finish());
    output_.text += stops_.Finish();
  }
  output_.finish = finish;
  output_.status = std::move(status);
}

Output Reply::TakeOutput() {
  return std::exchange(output_, {.id = output_.id,
                                 .read_tokens = output_.read_tokens,
                                 .reused_tokens = output_.reused_tokens,
                                 .drafted_tokens = output_.drafted_tokens,
                                 .accepted_tokens = output_.accepted_tokens});
}

}  // namespace nybble::models
