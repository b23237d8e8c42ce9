#include "models/engine/sampler.h"

#include <algorithm>
#include <cstring>
#include <iterator>

#include "base/status.h"

namespace nybble::models {

absl::StatusOr<Sampler> Sampler::Create(ComputeBackend& backend, std::int64_t most_draws) {
  Sampler sampler(backend);
  const auto pinned = [&](DType dtype, std::int64_t rows, std::int64_t columns) {
    return sampler.memory_.New(dtype, rows, columns, MemoryKind::kPinned);
  };
  Sample& all = sampler.all_;
  NYBBLE_ASSIGN_OR_RETURN(all.settings, pinned(DType::kI32, most_draws, SampleSettings::kWords));
  NYBBLE_ASSIGN_OR_RETURN(sampler.own_ids_, pinned(DType::kI32, 1, most_draws));
  NYBBLE_ASSIGN_OR_RETURN(all.scores, pinned(DType::kF32, most_draws, 1 + Sample::kMostLikeliest));
  NYBBLE_ASSIGN_OR_RETURN(all.likeliest, pinned(DType::kI32, most_draws, Sample::kMostLikeliest));
  return sampler;
}

absl::Status Sampler::Stage(Stream& stream, std::span<const Draw> draws) {
  std::int64_t edit_count = 0;
  std::int64_t mask_count = 0;
  std::int64_t mask_words = 0;
  for (const Draw& draw : draws) {
    edit_count += std::ssize(draw.edits);
    mask_count += draw.mask.empty() ? 0 : 1;
    mask_words = std::max(mask_words, std::ssize(draw.mask));
  }
  NYBBLE_RETURN_IF_ERROR(
      edits_.Reset(*backend_, edit_count * LogitEdit::kWords + mask_count * mask_words));
  const Staging::Place edits = edits_.Add(edit_count, LogitEdit::kWords);
  const Staging::Place masks = edits_.Add(mask_count, mask_words);
  all_.ids = own_ids_;
  all_.edits = edit_count != 0 ? std::optional(edits.view) : std::nullopt;
  all_.masks = mask_count != 0 ? std::optional(masks.view) : std::nullopt;

  auto* row = static_cast<SampleSettings*>(all_.settings.data);
  std::int32_t next_edit = 0;
  std::int32_t next_mask = 0;
  for (const Draw& draw : draws) {
    *row = draw.settings;
    row->first_edit = next_edit;
    row->edit_count = static_cast<std::int32_t>(draw.edits.size());
    std::ranges::copy(draw.edits, reinterpret_cast<LogitEdit*>(edits.words.data()) + next_edit);
    next_edit += row->edit_count;
    if (!draw.mask.empty()) {
      row->mask = next_mask++;
      std::ranges::copy(draw.mask, &masks.words[row->mask * mask_words]);
    }
    ++row;
  }
  return edit_count + mask_count != 0 ? edits_.Send(stream) : absl::OkStatus();
}

absl::Status Sampler::Queue(Stream& stream, std::span<Draw> draws, std::int64_t first,
                            const TensorView& logits) const {
  Sample some = all_;
  some.logits = logits;
  some.settings = all_.settings.Rows(first, logits.rows);
  some.ids = all_.ids.Columns(first, logits.rows);
  some.scores = all_.scores->Rows(first, logits.rows);
  some.likeliest = all_.likeliest->Rows(first, logits.rows);
  NYBBLE_RETURN_IF_ERROR(stream.Run(some));
  for (std::int64_t row = 0; row < logits.rows; ++row) {
    Draw& draw = draws[first + row];
    if (!draw.keeps_logits) continue;
    draw.result.logits.resize(logits.columns);
    NYBBLE_RETURN_IF_ERROR(
        stream.Run(Download{.from = logits.Address(row, 0),
                            .to = std::as_writable_bytes(std::span(draw.result.logits))}));
  }
  return absl::OkStatus();
}

void Sampler::Collect(std::span<Draw> draws) const {
  for (std::int64_t row = 0; row < std::ssize(draws); ++row) {
    Prediction& result = draws[row].result;
    result.actual.token = *static_cast<const Token*>(all_.ids.Address(0, row));
    const int listed = draws[row].settings.likeliest;
    if (result.actual.token < 0 || listed == SampleSettings::kNone) continue;
    const auto* scores = static_cast<const float*>(all_.scores->Address(row, 0));
    const auto* likeliest = static_cast<const Token*>(all_.likeliest->Address(row, 0));
    result.actual.log_probability = scores[0];
    for (int rank = 0; rank < listed && likeliest[rank] >= 0; ++rank) {
      result.likeliest.push_back({likeliest[rank], scores[1 + rank]});
    }
  }
}

}  // namespace nybble::models
