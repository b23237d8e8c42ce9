#include "models/engine/window_pages.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"

namespace nybble::models {

std::int64_t WindowPages::FirstSeenFrom(std::int64_t position) const {
  return std::max<std::int64_t>(0, position - window_ + 1) / kPageTokens;
}

std::int64_t WindowPages::Resumable(std::span<const Page> global) const {
  std::int64_t best = 0;
  std::int64_t first_found = 0;  // Of the unbroken run that ends at `count`.
  for (std::int64_t count = 1; count <= std::ssize(global); ++count) {
    if (!pool_.Find(global_->KeyBeside(global[count - 1]))) first_found = count;
    if (first_found <= FirstSeenFrom(count * kPageTokens)) best = count;
  }
  return best;
}

bool WindowPages::Admit(std::span<const Page> global, std::int64_t length, std::int64_t spare,
                        Table& table) {
  Table found = {.first = FirstSeenFrom(std::ssize(global) * kPageTokens)};
  found.pages.resize(found.first, kGone);
  std::int64_t needed =
      spare + std::min(CeilDiv(length, kPageTokens), CeilDiv(window_, kPageTokens) + 1);
  for (const Page beside : global.subspan(found.first)) {
    found.pages.push_back(*pool_.Find(global_->KeyBeside(beside)));
    if (pool_.IsHeld(found.pages.back())) --needed;
  }
  if (needed > pool_.available()) return false;
  for (const Page page : std::span(found.pages).subspan(found.first)) pool_.Hold(page);
  table = std::move(found);
  return true;
}

std::int64_t WindowPages::Extend(std::int64_t length, Table& table) {
  while (std::ssize(table.pages) * kPageTokens < length && pool_.available() != 0) {
    table.pages.push_back(pool_.Take());
  }
  return std::min(length, std::ssize(table.pages) * kPageTokens);
}

void WindowPages::Trim(std::int64_t pages, Table& table) {
  for (; std::ssize(table.pages) > pages; table.pages.pop_back()) pool_.Release(table.pages.back());
}

void WindowPages::Publish(std::int64_t index, Page global, Table& table) {
  table.pages[index] = pool_.Publish(table.pages[index], global_->KeyBeside(global));
}

void WindowPages::Slide(std::int64_t position, Table& table) {
  for (; table.first < FirstSeenFrom(position); ++table.first) {
    pool_.Release(std::exchange(table.pages[table.first], kGone));
  }
}

void WindowPages::Release(Table& table, bool spoiled) {
  for (const Page page : std::span(table.pages).subspan(table.first)) {
    if (spoiled) pool_.Forget(page);
    pool_.Release(page);
  }
  table = {};
}

}  // namespace nybble::models
