#include "models/engine/page_pool.h"

#include <algorithm>

namespace nybble::models {

Page PagePool::Take() {
  Page page = 0;
  if (!free_.empty()) {
    page = free_.back();
    free_.pop_back();
  } else if (std::ssize(entries_) < size_) {
    page = static_cast<Page>(entries_.size());
    entries_.emplace_back();
  } else {
    page = idle_.front();
    idle_.pop_front();
    Forget(page);
  }
  entries_[page] = {.holders = 1, .serial = ++serials_};
  ++held_;
  return page;
}

void PagePool::Hold(Page page) {
  Entry& entry = entries_[page];
  if (entry.holders++ != 0) return;
  ++held_;
  idle_.erase(entry.place);
}

void PagePool::Release(Page page) {
  Entry& entry = entries_[page];
  if (--entry.holders != 0) return;
  --held_;
  if (entry.key) {
    entry.place = idle_.insert(idle_.end(), page);
  } else {
    free_.push_back(page);
  }
}

PagePool::Key PagePool::KeyOf(std::optional<Page> previous, Tokens tokens) const {
  Key key = {previous ? entries_[*previous].serial : 0, {}};
  std::ranges::copy(tokens, key.second.begin());
  return key;
}

std::optional<Page> PagePool::Find(const Key& key) const {
  const auto found = by_key_.find(key);
  return found != by_key_.end() ? std::optional(found->second) : std::nullopt;
}

Page PagePool::Publish(Page page, const Key& key) {
  const auto [found, is_new] = by_key_.emplace(key, page);
  if (is_new) {
    entries_[page].key = found->first;
  } else {
    Hold(found->second);
    Release(page);
  }
  return found->second;
}

void PagePool::Forget(Page page) {
  if (const auto key = std::exchange(entries_[page].key, std::nullopt)) by_key_.erase(*key);
}

}  // namespace nybble::models
