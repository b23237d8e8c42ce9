#ifndef NYBBLE_MODELS_ENGINE_WINDOW_PAGES_H_
#define NYBBLE_MODELS_ENGINE_WINDOW_PAGES_H_

#include <cstdint>
#include <span>
#include <vector>

#include "models/engine/page_pool.h"

namespace nybble::models {

// The pages of the layers with a window. A sequence holds only those that its next tokens see. A
// full one can be found through the global page that has the same tokens.
class WindowPages {
 public:
  static constexpr Page kGone = -1;

  // One sequence's, by position. Those before `first` are gone.
  struct Table {
    std::vector<Page> pages = {};
    std::int64_t first = 0;
  };

  // `global` must outlive it. There must be room for a window and two pages more.
  WindowPages(const PagePool& global, std::int64_t pages, std::int64_t window)
      : global_(&global), pool_(pages), window_(window) {}

  std::int64_t held() const { return pool_.held(); }

  // The most of a text's first global pages after which it can go on, because the pages that its
  // next token sees are still here.
  std::int64_t Resumable(std::span<const Page> global) const;
  // Holds those pages, if there is room for a text of `length` tokens to get on, with `spare` pages
  // left. The pages are resumable.
  bool Admit(std::span<const Page> global, std::int64_t length, std::int64_t spare, Table& table);
  // Takes pages for the first `length` tokens, and returns how many of those it has room for.
  std::int64_t Extend(std::int64_t length, Table& table);

  // Releases all but the first `pages`.
  void Trim(std::int64_t pages, Table& table);
  void Publish(std::int64_t index, Page global, Table& table);
  // Releases what no token from that position on sees.
  void Slide(std::int64_t position, Table& table);
  // Pages that are `spoiled` are not reused.
  void Release(Table& table, bool spoiled);

 private:
  std::int64_t FirstSeenFrom(std::int64_t position) const;

  const PagePool* global_;
  PagePool pool_;
  std::int64_t window_;
};

}  // namespace nybble::models

#endif  // NYBBLE_MODELS_ENGINE_WINDOW_PAGES_H_
