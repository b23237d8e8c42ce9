// Mistakes within one operation, which a real device would compute with.

#include <algorithm>
#include <cstdint>

#include "absl/container/flat_hash_map.h"
#include "backend/attention_call.h"
#include "backend/recurrent_batch.h"
#include "backend/view_checks.h"
#include "backends/cpu/views.h"
#include "backends/mock/operands.h"
#include "base/status.h"

namespace nybble::mock {
namespace {

absl::Status CheckStoredRowsDiffer(const AttentionCall& call) {
  absl::flat_hash_map<int, int> token_of_row;
  for (int token = 0; call.stores() && token < call.batch.rows; ++token) {
    const SequenceRows rows = call.batch.RowsAround(token);
    if (!rows.Has(token)) continue;
    const int page = call.pages.PageOf(rows.sequence, rows.PositionOf(token));
    if (!call.pages.Has(page)) continue;
    const int row = call.pages.RowIn(page, rows.PositionOf(token));
    if (const auto [earlier, is_new] = token_of_row.emplace(row, token); !is_new) {
      return InvalidArgument("tokens %d and %d are both stored in row %d of the caches",
                             earlier->second, token, row);
    }
  }
  return absl::OkStatus();
}

absl::Status CheckStatesDiffer(const RecurrentBatch& batch) {
  absl::flat_hash_map<int, int> writer_of;
  for (int sequence = 0; sequence < batch.sequences; ++sequence) {
    if (const RecurrentRows rows = batch.RowsOf(sequence); rows.count > 0)
      writer_of.emplace(rows.destination, sequence);
  }
  for (int sequence = 0; sequence < batch.sequences; ++sequence) {
    const RecurrentRows rows = batch.RowsOf(sequence);
    for (const int state : {rows.source, rows.destination}) {
      const auto writer = writer_of.find(state);
      if (rows.count <= 0 || writer == writer_of.end() || writer->second == sequence) continue;
      return InvalidArgument("sequence %d uses state %d, which sequence %d writes", sequence, state,
                             writer->second);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckRawBytesApart(const std::vector<Operand>& operands) {
  for (const Operand& raw : operands) {
    if (!raw.is_raw) continue;
    for (const Operand& other : operands) {
      if (&other == &raw || !(raw.written || other.written)) continue;
      NYBBLE_RETURN_IF_ERROR(CheckApart({raw.name, raw.view}, {other.name, other.view}));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckDestinationsDiffer(const Operation& operation) {
  if (const auto call = AttentionCall::Of(operation)) return CheckStoredRowsDiffer(*call);
  if (const auto* op = operation.As<CausalConvolution>())
    return CheckStatesDiffer(RecurrentBatch::Of(*op));
  if (const auto* op = operation.As<GatedDeltaRule>())
    return CheckStatesDiffer(RecurrentBatch::Of(*op));
  const auto* op = operation.As<GroupedLinear>();
  if (op == nullptr || !op->destination_rows) return absl::OkStatus();
  const auto offset = [&](std::int64_t expert) {
    return std::clamp<std::int64_t>(cpu::IdAt(op->offsets, expert), 0, op->slots());
  };
  absl::flat_hash_map<std::int64_t, std::int64_t> slot_of_row;
  for (std::int64_t expert = 0, slot = 0; expert < op->experts(); ++expert) {
    if (cpu::IdAt(op->expert_places, expert) == GroupedLinear::kAbsent) continue;
    for (slot = std::max(slot, offset(expert)); slot < offset(expert + 1); ++slot) {
      const std::int64_t row = cpu::IdAt(op->destination_rows, slot);
      if (!cpu::InRange(row, op->y.rows)) continue;
      if (const auto [earlier, is_new] = slot_of_row.emplace(row, slot); !is_new) {
        return InvalidArgument("slots %d and %d both have the destination row %d", earlier->second,
                               slot, row);
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace nybble::mock
