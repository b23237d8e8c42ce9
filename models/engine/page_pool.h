#ifndef NYBBLE_MODELS_ENGINE_PAGE_POOL_H_
#define NYBBLE_MODELS_ENGINE_PAGE_POOL_H_

#include <array>
#include <cstdint>
#include <list>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "models/blocks/kv_cache.h"
#include "nybble/token.h"

namespace nybble::models {

using Page = std::int32_t;

// Who holds each page of the cache, and which full pages can be found by their tokens. One that
// nobody holds can still be found, until it is taken for something else.
class PagePool {
 public:
  using Tokens = std::span<const Token, kPageTokens>;
  // The previous page's serial, and the tokens themselves, so that no two texts are ever confused.
  using Key = std::pair<std::int64_t, std::array<Token, kPageTokens>>;

  explicit PagePool(std::int64_t size) : size_(size) {}

  std::int64_t held() const { return held_; }
  std::int64_t available() const { return size_ - held_; }
  bool IsHeld(Page page) const { return entries_[page].holders != 0; }

  // One must be available. Pages that can be found go last, those released longest ago first.
  Page Take();
  void Hold(Page page);
  void Release(Page page);

  // That of the page with those tokens, after all that led to `previous`.
  Key KeyOf(std::optional<Page> previous, Tokens tokens) const;
  // A key for another pool's page, which has the same text as this pool's `page`.
  Key KeyBeside(Page page) const { return {entries_[page].serial, {}}; }
  std::optional<Page> Find(const Key& key) const;
  // Lets a full page be found. If another can be already, the caller is given that one for its own.
  Page Publish(Page page, const Key& key);
  // A held page can no longer be found, nor can those after it.
  void Forget(Page page);

 private:
  struct Entry {
    std::int64_t holders = 0;
    std::int64_t serial = 0;  // New each time that the page is taken.
    std::optional<Key> key = {};
    std::list<Page>::iterator place = {};  // Among the idle, while it is there.
  };

  std::int64_t size_;
  std::int64_t held_ = 0;
  std::int64_t serials_ = 0;
  std::vector<Entry> entries_;  // Of the pages that have ever been taken.
  std::vector<Page> free_;
  std::list<Page> idle_;  // Not held, but with a key.
  absl::flat_hash_map<Key, Page> by_key_;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ENGINE_PAGE_POOL_H_
