#include "backends/gpu/footprint.h"

#include <algorithm>
#include <string_view>

#include "backend/overlap.h"
#include "backend/visit.h"

namespace nybble::gpu {

Footprint::Footprint(const Operation& operation, std::span<std::byte> scratch)
    : written{{scratch.data(), DType::kU8, 1, std::ssize(scratch)}} {
  Visit(operation, [&](const auto& op) {
    ForEachView(op, [&](std::string_view /*name*/, const TensorView& view, Role role) {
      (IsWritten(role) ? written : read).push_back(view);
    });
  });
  for (const Weights& weights : operation.weights()) {
    const auto& storage = weights.storage();
    if (storage.is_constant) continue;
    read.push_back({const_cast<std::byte*>(storage.experts), DType::kU8, 1,
                    storage.expert_bytes * weights.info().experts});
  }
}

bool Footprint::IsApartFrom(const Footprint& later, std::span<const TensorView> handed) const {
  // A view that `later` has twice is still read in its other role.
  std::vector<TensorView> still_read = later.read;
  for (const TensorView& view : handed) {
    const auto found = std::ranges::find(still_read, view);
    if (found != still_read.end()) still_read.erase(found);
  }
  return !Writes(still_read) && !Writes(later.written) && !later.Writes(read);
}

bool Footprint::Writes(std::span<const TensorView> views) const {
  return std::ranges::any_of(views, [&](const TensorView& view) {
    return std::ranges::any_of(written,
                               [&](const TensorView& own) { return MayOverlap(own, view); });
  });
}

void Extents::Add(const TensorView& view) {
  if (view.empty()) return;
  auto [start, end] = ExtentOf(view);
  auto next = starts_.lower_bound(start);
  for (; next != starts_.end() && next->second <= end; next = starts_.erase(next)) {
    start = std::min(start, next->second);
    end = std::max(end, next->first);
  }
  starts_.emplace_hint(next, end, start);
}

bool Extents::Meets(const TensorView& view) const {
  if (view.empty()) return false;
  const auto [start, end] = ExtentOf(view);
  const auto next = starts_.upper_bound(start);
  return next != starts_.end() && next->second < end;
}

}  // namespace nybble::gpu
