#ifndef NYBBLE_MODELS_ENGINE_REPLY_H_
#define NYBBLE_MODELS_ENGINE_REPLY_H_

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "models/engine/draw.h"
#include "models/engine/repeats.h"
#include "models/language_model.h"
#include "models/text/stop_finder.h"
#include "models/text/utf8_stream.h"

namespace nybble::models {

absl::Status CheckRequest(const Request& request, const Model& model, std::int64_t context);

// One request's side of generation: how each token is drawn, its text, and when it ends.
class Reply {
 public:
  // The request has passed `CheckRequest`, and has a seed. The model must outlive it.
  Reply(RequestId id, Request request, const LanguageModel::State& model, std::int64_t context);

  // What the scheduler is given. If there are no such tokens, it has finished already.
  std::vector<Token> TokensToRead() const;
  std::int64_t FirstWanted() const;

  // For the logits of the token at `position`. It may be asked again, if computing them failed.
  // `guesses` count as generated, and end at that position.
  absl::StatusOr<Draw> DrawAfter(std::int64_t position, std::span<const Token> guesses = {});
  // How many more tokens it may read after the one at `position`, if nothing ends it early. Zero
  // while it predicts its prompt.
  std::int64_t RoomAfter(std::int64_t position) const;
  // A mask is called once for each token and cannot be taken back, and forced tokens need no guess.
  bool TakesGuesses() const {
    return !request_.mask && generated_.size() >= request_.forced.size();
  }
  // Up to `most` next tokens, if its text is repeating itself.
  std::vector<Token> GuessFromText(std::int64_t most);
  // Returns the token to read next, if this one was generated and there is more to come.
  std::optional<Token> Accept(std::int64_t position, Prediction result);
  // The cache now holds its tokens up to `end`, of which this step read those from `start` on.
  void NoteRead(std::int64_t start, std::int64_t end);
  void NoteGuesses(std::int64_t drafted, std::int64_t accepted);
  void End(Finish finish, absl::Status status = {});

  const Output& output() const { return output_; }
  // What is new since it was last taken.
  Output TakeOutput();

 private:
  // What a token's penalties and bias come from.
  struct Edited {
    bool was_seen = false;
    int times_generated = 0;
    float bias = 0;
  };
  using EditedTokens = std::map<Token, Edited>;

  bool IsInPrompt(std::int64_t position) const { return position < std::ssize(request_.prompt); }
  bool PredictsGenerated() const;
  void Penalize(Token generated, EditedTokens& edited) const;
  std::vector<LogitEdit> EditsOf(const EditedTokens& tokens) const;
  std::vector<LogitEdit> EditsAfter(std::span<const Token> guesses) const;
  absl::Status UpdateMask();
  void Generate(Token token);

  Request request_;
  const LanguageModel::State& model_;
  std::int64_t context_;
  std::vector<Token> generated_;
  EditedTokens edited_;              // Only those that have a penalty or a bias.
  Repeats repeats_;                  // It catches up with the text when it is asked.
  std::vector<std::uint32_t> mask_;  // Empty until it is made for the next token.
  Utf8Stream characters_;
  StopFinder stops_;
  Output output_;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ENGINE_REPLY_H_
