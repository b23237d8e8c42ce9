#include "models/text/merging.h"

#include <cstddef>
#include <numeric>
#include <queue>
#include <tuple>

#include "base/status.h"

namespace nybble::models {
namespace {

struct Candidate {
  Merge merge;
  std::ptrdiff_t left;
  std::ptrdiff_t right;
  std::size_t bytes;  // Of both. If either has changed since, they no longer add up to this.

  bool operator<(const Candidate& other) const {
    return std::tie(merge.priority, other.left) < std::tie(other.merge.priority, left);
  }
};

}  // namespace

absl::Status CheckWordLength(std::size_t bytes) {
  if (bytes <= 1 << 20) return absl::OkStatus();
  return InvalidArgument("the text runs on without a break between words, past the limit of 1 MiB");
}

void MergeSymbols(MergeRule rule, std::vector<Symbol>& symbols) {
  // A symbol that has joined the one before it stays in place, empty, and these links skip it.
  const std::ptrdiff_t count = std::ssize(symbols);
  std::vector<std::ptrdiff_t> previous(count);
  std::vector<std::ptrdiff_t> next(count);
  std::iota(previous.begin(), previous.end(), std::ptrdiff_t{-1});
  std::iota(next.begin(), next.end(), std::ptrdiff_t{1});

  std::priority_queue<Candidate> candidates;
  const auto consider = [&](std::ptrdiff_t left) {
    if (left < 0 || next[left] == count) return;
    const Symbol& right = symbols[next[left]];
    if (const std::optional<Merge> merge = rule(symbols[left], right)) {
      candidates.push({*merge, left, next[left], symbols[left].text.size() + right.text.size()});
    }
  };
  for (std::ptrdiff_t left = 0; left < count; ++left) consider(left);

  while (!candidates.empty()) {
    const Candidate best = candidates.top();
    candidates.pop();
    Symbol& left = symbols[best.left];
    Symbol& right = symbols[best.right];
    if (left.text.empty() || right.text.empty() ||
        left.text.size() + right.text.size() != best.bytes) {
      continue;
    }
    left = {{left.text.data(), left.text.size() + right.text.size()}, best.merge.token};
    right = {};
    next[best.left] = next[best.right];
    if (next[best.left] != count) previous[next[best.left]] = best.left;
    consider(previous[best.left]);
    consider(best.left);
  }
  std::erase_if(symbols, [](const Symbol& symbol) { return symbol.text.empty(); });
}

}  // namespace nybble::models
