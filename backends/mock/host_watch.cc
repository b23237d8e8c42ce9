#include "backends/mock/host_watch.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <optional>
#include <string_view>
#include <vector>

#include "backend/overlap.h"
#include "backends/mock/lock.h"
#include "backends/mock/view_index.h"

// Null unless the program has AddressSanitizer.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" __attribute__((weak)) void* __asan_region_is_poisoned(void* start, std::size_t bytes);

namespace nybble::mock {
namespace {

// False for memory that has gone back to the system, or that a sanitizer knows to be freed.
bool IsReadable(const Access& access) {
  if (access.allocation != nullptr) return !access.allocation->freed();
  const auto [start, end] = ExtentOf(access.view);
  const std::int64_t page = start - start % sysconf(_SC_PAGESIZE);
  if (msync(reinterpret_cast<void*>(page), end - page, MS_ASYNC) != 0) return false;
  return __asan_region_is_poisoned == nullptr ||
         __asan_region_is_poisoned(reinterpret_cast<void*>(start), end - start) == nullptr;
}

std::optional<std::size_t> HashOf(const Access& access) {
  if (!IsReadable(access)) return std::nullopt;
  const TensorView& view = access.view;
  const std::int64_t run = view.column_stride == 1 ? view.columns : 1;
  std::size_t hash = 0;
  for (std::int64_t row = 0; row < view.rows; ++row) {
    for (std::int64_t column = 0; column < view.columns; column += run) {
      const std::string_view bytes(static_cast<const char*>(view.Address(row, column)),
                                   run * SizeOf(view.dtype));
      hash = hash * 31 + std::hash<std::string_view>()(bytes);
    }
  }
  return hash;
}

}  // namespace

class HostWatch::Contents {
 public:
  static ViewIndex<std::weak_ptr<Contents>>& All() {
    static auto* const all = new ViewIndex<std::weak_ptr<Contents>>();
    return *all;
  }

  static std::shared_ptr<Contents> Of(const Access& access) {
    std::weak_ptr<Contents>& known = All()[access.view];
    std::shared_ptr<Contents> contents = known.lock();
    if (contents == nullptr) known = contents = std::make_shared<Contents>(access);
    contents->access_ = access;  // The address may have a new owner.
    return contents;
  }

  explicit Contents(const Access& access) : access_(access), hash_(HashOf(access)) {}
  Contents(const Contents&) = delete;
  Contents& operator=(const Contents&) = delete;
  ~Contents() {
    const auto lock = Lock();
    All().Erase(access_.view);
  }

  // How often it has been found changed by the host.
  std::int64_t CountChanges() {
    const std::optional<std::size_t> earlier = hash_;
    AcceptChange();
    if (hash_ != earlier) ++changes_;
    return changes_;
  }
  void AcceptChange() { hash_ = HashOf(access_); }

 private:
  Access access_;
  std::optional<std::size_t> hash_;
  std::int64_t changes_ = 0;
};

HostWatch::HostWatch(const Access& access)
    : access_(access),
      contents_(Contents::Of(access)),
      earlier_changes_(contents_->CountChanges()) {}

bool HostWatch::HostInterfered() const { return contents_->CountChanges() != earlier_changes_; }

void HostWatch::AllowWrites(const std::vector<Access>& accesses,
                            const std::function<void()>& work) {
  std::vector<std::shared_ptr<Contents>> written;
  for (const Access& access : accesses) {
    if (!access.written || !access.is_host_memory()) continue;
    Contents::All().ForEachOverlapping(access.view, [&](const std::weak_ptr<Contents>& known) {
      if (auto contents = known.lock()) written.push_back(std::move(contents));
    });
  }
  for (const auto& contents : written) contents->CountChanges();
  work();
  for (const auto& contents : written) contents->AcceptChange();
}

}  // namespace nybble::mock
