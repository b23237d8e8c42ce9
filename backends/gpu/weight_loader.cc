#include "backends/gpu/weight_loader.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "backends/gpu/packed_matrix.h"
#include "base/arithmetic.h"
#include "base/status.h"

namespace nybble::gpu {
namespace {

// Large enough to hide the cost of a launch, and small enough that the last piece ends soon.
constexpr std::int64_t kPieceBytes = std::int64_t{4} << 20;

// Sources that transpose their rows, as GPTQ's does, are fastest in runs of this many.
constexpr std::int64_t kPreferredRows = 128;

}  // namespace

absl::Status WeightLoader::Reserve(std::int64_t piece_bytes) {
  if (stream_ == nullptr) {
    NYBBLE_ASSIGN_OR_RETURN(stream_, vendor_.CreateStream());
  }
  if (piece_bytes <= piece_bytes_) return absl::OkStatus();
  NYBBLE_ASSIGN_OR_RETURN(device_piece_, vendor_.Allocate(piece_bytes, MemoryKind::kDevice));
  for (HostPiece& piece : host_pieces_) {
    NYBBLE_ASSIGN_OR_RETURN(piece.memory, vendor_.Allocate(piece_bytes, MemoryKind::kPinned));
  }
  piece_bytes_ = piece_bytes;
  return absl::OkStatus();
}

absl::Status WeightLoader::PackExpert(const WeightsSource& source, const PackedMatrix& matrix,
                                      int expert, std::byte* packed) {
  const std::int64_t outputs = matrix.info.outputs;
  const std::int64_t row_bytes = RowBytes(matrix.info);
  const std::int64_t rows_that_fit = piece_bytes_ / row_bytes;
  const std::int64_t multiple = rows_that_fit >= kPreferredRows ? kPreferredRows : kStripRows;
  const std::int64_t piece_rows = rows_that_fit / multiple * multiple;
  NYBBLE_RETURN_IF_ERROR(vendor_.SetBytes(packed, 0, kExpertHeaderBytes, stream_.get()));
  for (std::int64_t first = 0; first < outputs; first += piece_rows) {
    std::swap(host_pieces_[0], host_pieces_[1]);
    HostPiece& piece = host_pieces_[0];
    if (piece.copied != nullptr)
      NYBBLE_RETURN_IF_ERROR(vendor_.SynchronizeEvent(piece.copied.get()));
    const std::int64_t rows = std::min(piece_rows, outputs - first);
    NYBBLE_RETURN_IF_ERROR(
        source.ReadRows(expert * outputs + first, std::span(piece.memory.get(), rows * row_bytes)));
    NYBBLE_RETURN_IF_ERROR(vendor_.CopyBytes(device_piece_.get(), piece.memory.get(),
                                             rows * row_bytes, stream_.get()));
    NYBBLE_ASSIGN_OR_RETURN(piece.copied, vendor_.RecordEvent(/*timed=*/false, stream_.get()));
    const PackArguments arguments = {.matrix = matrix,
                                     .expert = reinterpret_cast<std::uint8_t*>(packed),
                                     .rows = reinterpret_cast<std::uint8_t*>(device_piece_.get()),
                                     .row_bytes = row_bytes,
                                     .first_strip = static_cast<int>(first / kStripRows),
                                     .row_count = static_cast<int>(rows)};
    const Launch launch = {.blocks = CeilDiv(rows, kStripRows) * matrix.tiles_per_strip};
    NYBBLE_RETURN_IF_ERROR(vendor_.LaunchKernel(
        {vendor_.format_kernels(matrix.info.format).pack, arguments}, launch, stream_.get()));
  }
  return absl::OkStatus();
}

absl::Status WeightLoader::Pack(const WeightsSource& source, std::byte* experts,
                                std::int64_t expert_bytes) {
  const PackedMatrix matrix = LayOut(source.info());
  NYBBLE_RETURN_IF_ERROR(Reserve(std::max(kPieceBytes, kStripRows * RowBytes(matrix.info))));
  absl::Status status;
  for (int expert = 0; expert < matrix.info.experts && status.ok(); ++expert) {
    status = PackExpert(source, matrix, expert, experts + expert * expert_bytes);
  }
  // Even after a failure, nothing may still be writing to the caller's memory.
  status.Update(vendor_.SynchronizeStream(stream_.get()));
  return status;
}

absl::Status WeightLoader::Unpack(const Weights& weights, std::span<std::byte> rows) {
  NYBBLE_RETURN_IF_ERROR(Reserve(0));
  const PackedMatrix matrix = MatrixOf(weights);
  const std::int64_t expert_row_bytes = matrix.info.outputs * RowBytes(matrix.info);
  std::vector<std::uint8_t> packed(matrix.TileOffset(matrix.strips, 0));
  for (int expert = 0; expert < matrix.info.experts; ++expert) {
    NYBBLE_RETURN_IF_ERROR(
        vendor_.CopyBytes(packed.data(), matrix.Expert(expert), std::ssize(packed), stream_.get()));
    NYBBLE_RETURN_IF_ERROR(vendor_.SynchronizeStream(stream_.get()));
    UnpackExpert(matrix, packed.data(),
                 reinterpret_cast<std::uint8_t*>(&rows[expert * expert_row_bytes]));
  }
  return absl::OkStatus();
}

}  // namespace nybble::gpu
