#include <cmath>
#include <cstdint>

#include "backend/shapes.h"
#include "backend/view_checks.h"
#include "base/status.h"

namespace nybble {
namespace {

constexpr int kCacheAlignment = 16;

absl::Status CheckWholeHeads(Operand operand, int head_size) {
  if (head_size > 0 && operand.view.columns > 0 && operand.view.columns % head_size == 0) {
    return absl::OkStatus();
  }
  return InvalidArgument("the %d columns of %s are not whole heads of %d", operand.view.columns,
                         operand.name, head_size);
}

absl::Status CheckCache(Operand cache, std::int64_t capacity, std::int64_t columns) {
  const TensorView& view = cache.view;
  NYBBLE_RETURN_IF_ERROR(CheckTyped(cache, DType::kF16, capacity, columns));
  const bool rows_are_aligned =
      reinterpret_cast<std::uintptr_t>(view.data) % kCacheAlignment == 0 &&
      (view.rows <= 1 || view.row_stride * SizeOf(view.dtype) % kCacheAlignment == 0);
  if (view.column_stride == 1 && rows_are_aligned) return absl::OkStatus();
  return InvalidArgument(
      "%s is at %p with strides %d and %d, but its rows must be contiguous and start at multiples "
      "of %d bytes",
      cache.name, view.data, view.row_stride, view.column_stride, kCacheAlignment);
}

}  // namespace

absl::StatusOr<bool> Check(const Rope& op) {
  const Operand x = {"x", op.x};
  NYBBLE_RETURN_IF_ERROR(CheckWholeHeads(x, op.head_size));
  NYBBLE_RETURN_IF_ERROR(CheckFloats({"y", op.y}, op.x.rows, op.x.columns));
  NYBBLE_RETURN_IF_ERROR(CheckFloats(x, op.y.rows, op.y.columns));
  NYBBLE_RETURN_IF_ERROR(CheckIds({"positions", op.positions}, op.x.rows));
  const int rotated = op.rotated_size != 0 ? op.rotated_size : op.head_size;
  if (rotated < 0 || rotated > op.head_size || rotated % 2 != 0) {
    return InvalidArgument("%d of a head's %d values cannot be rotated in pairs", rotated,
                           op.head_size);
  }
  if (op.pairs > RopePairs::kHalves) {
    return InvalidArgument("%d is not a kind of pairs", static_cast<int>(op.pairs));
  }
  if (!std::isnormal(op.base) || op.base < 0 || !std::isfinite(op.magnitude)) {
    return InvalidArgument("base is %g and magnitude %g, but must be positive and finite", op.base,
                           op.magnitude);
  }
  if (op.divisors) {
    NYBBLE_RETURN_IF_ERROR(CheckFloats({"divisors", *op.divisors}, 1, rotated / 2));
  }
  if (op.head_norm) {
    NYBBLE_RETURN_IF_ERROR(
        CheckFloats({"head_norm.weight", op.head_norm->weight}, 1, op.head_size));
    NYBBLE_RETURN_IF_ERROR(CheckEpsilon(op.head_norm->epsilon));
  }
  return !op.y.empty();
}

absl::StatusOr<bool> Check(const Attention& op) {
  if (op.head_size < 8 || op.head_size > Attention::kMaxHeadSize || op.head_size % 8 != 0) {
    return InvalidArgument("head_size is %d, but must be a multiple of 8 from 8 to %d",
                           op.head_size, Attention::kMaxHeadSize);
  }
  const Operand q = {"q", op.q};
  const Operand k = {"k", op.k};
  const Operand v = {"v", op.v};
  const Operand y = {"y", op.y};
  const Operand start = {"start", op.start};
  const Operand keys = {"key_cache", op.key_cache};
  const Operand values = {"value_cache", op.value_cache};
  NYBBLE_RETURN_IF_ERROR(CheckWholeHeads(q, op.head_size));
  NYBBLE_RETURN_IF_ERROR(CheckWholeHeads(k, op.head_size));
  if (op.heads() % op.kv_heads() != 0) {
    return InvalidArgument("%d query heads cannot share %d key heads evenly", op.heads(),
                           op.kv_heads());
  }
  if (op.scale && !std::isfinite(*op.scale)) return InvalidArgument("scale is %g", *op.scale);

  const std::int64_t tokens = op.q.rows;
  const std::int64_t capacity = op.key_cache.rows;
  NYBBLE_RETURN_IF_ERROR(CheckFloats(y, tokens, op.q.columns));
  NYBBLE_RETURN_IF_ERROR(CheckFloats(q, tokens, op.q.columns));
  NYBBLE_RETURN_IF_ERROR(CheckFloats(k, tokens, op.k.columns));
  NYBBLE_RETURN_IF_ERROR(CheckFloats(v, tokens, op.k.columns));
  NYBBLE_RETURN_IF_ERROR(CheckIds(start, 1));
  NYBBLE_RETURN_IF_ERROR(CheckCache(keys, capacity, op.k.columns));
  NYBBLE_RETURN_IF_ERROR(CheckCache(values, capacity, op.k.columns));
  if (capacity < tokens || capacity > kMaxId) {
    return InvalidArgument("caches of %d rows cannot take %d tokens", capacity, tokens);
  }
  return tokens != 0;
}

absl::StatusOr<bool> Check(const ArgMax& op) {
  const Operand x = {"x", op.x};
  const Operand ids = {"ids", op.ids};
  NYBBLE_RETURN_IF_ERROR(CheckFloats(x, op.x.rows, op.x.columns));
  if (op.x.columns < 1 || op.x.columns > kMaxId) {
    return InvalidArgument("cannot choose one of %d columns", op.x.columns);
  }
  NYBBLE_RETURN_IF_ERROR(CheckIds(ids, op.x.rows));
  return op.x.rows != 0;
}

}  // namespace nybble
