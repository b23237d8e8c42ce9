#include "models/engine/repeats.h"

#include <algorithm>

namespace nybble::models {
namespace {

constexpr int kMostPlacesTried = 32;
constexpr std::int64_t kLongestMatch = 32;

}  // namespace

void Repeats::Add(Token token) {
  const Token previous = text_.empty() ? -1 : text_.back();
  text_.push_back(token);
  earlier_.push_back(std::exchange(latest_[{previous, token}], static_cast<std::int32_t>(size())));
}

std::int64_t Repeats::SharedBefore(std::int64_t end) const {
  std::int64_t shared = 0;
  while (shared < std::min(end, kLongestMatch) &&
         text_[end - 1 - shared] == text_[size() - 1 - shared]) {
    ++shared;
  }
  return shared;
}

std::vector<Token> Repeats::Guess(std::int64_t most) {
  // A passage that is being copied comes first, since its last pair may be too common to lead to
  // it.
  std::int64_t shared = distance_ != 0 ? SharedBefore(size() - distance_) : 0;
  std::int64_t place = text_.empty() ? 0 : earlier_.back();
  for (int tried = 0; place != 0 && tried < kMostPlacesTried; ++tried) {
    if (const std::int64_t here = SharedBefore(place); here > shared) {
      shared = here;
      distance_ = size() - place;
    }
    place = earlier_[place - 1];
  }
  std::vector<Token> guess(shared < 2 ? 0 : std::min(most, shared));
  // Where the copy catches up with the text's end, it goes round again.
  for (std::int64_t i = 0; i < std::ssize(guess); ++i)
    guess[i] = text_[size() - distance_ + i % distance_];
  return guess;
}

}  // namespace nybble::models
