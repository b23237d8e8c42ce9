#include "ops/steps.h"

#include "backend/validate.h"
#include "base/arithmetic.h"
#include "base/status.h"
#include "nybble/buffer.h"

namespace nybble {

absl::StatusOr<TensorView> Steps::NewMatrix(DType dtype, std::int64_t rows, std::int64_t columns) {
  // No memory is as large, and a few such sizes have a sum.
  constexpr std::int64_t kTooLarge = std::int64_t{1} << 58;
  const std::int64_t size = CheckedProduct({rows, columns, SizeOf(dtype)}).value_or(kTooLarge);
  if (size >= kTooLarge) {
    return InvalidArgument("%d x %d values are more than any memory holds", rows, columns);
  }
  const std::int64_t start = bytes_;
  bytes_ += RoundUp(size, Buffer::kAlignment);
  return TensorView{bytes_ <= std::ssize(workspace_) ? workspace_.data() + start : nullptr, dtype,
                    rows, columns};
}

void Steps::Add(std::string_view name, const Operation& operation) {
  steps_.push_back({name, operation.Retain()});
}

void Steps::Add(std::string_view name, const Collective& collective) {
  steps_.push_back({name, collective});
}

absl::Status Steps::Reserve(Stream& stream) const {
  NYBBLE_RETURN_IF_ERROR(ValidateLentMemory("the workspace", workspace_, bytes_));
  for (const auto& [name, work] : steps_) {
    // A collective of no values checks the stream and the link, and queues nothing.
    const auto* collective = std::get_if<Collective>(&work);
    NYBBLE_RETURN_IF_ERROR(WithContext(
        name, collective != nullptr ? (collective->communicator->*collective->call)(stream, {}, {})
                                    : stream.Reserve(std::get<Operation>(work))));
  }
  return absl::OkStatus();
}

absl::Status Steps::Run(Stream& stream) const {
  NYBBLE_RETURN_IF_ERROR(Reserve(stream));
  for (const auto& [name, work] : steps_) {
    const auto* collective = std::get_if<Collective>(&work);
    NYBBLE_RETURN_IF_ERROR(WithContext(name, collective != nullptr
                                                 ? (collective->communicator->*collective->call)(
                                                       stream, collective->from, collective->to)
                                                 : stream.Run(std::get<Operation>(work))));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::int64_t> Measure(const StepList& list) {
  return CatchOutOfMemory([&]() -> absl::StatusOr<std::int64_t> {
    Steps steps({});
    NYBBLE_RETURN_IF_ERROR(list(steps));
    return steps.bytes();
  });
}

absl::Status Apply(absl::Status (Steps::*action)(Stream&) const, Stream& stream,
                   std::span<std::byte> workspace, const StepList& list) {
  return CatchOutOfMemory([&] {
    Steps steps(workspace);
    NYBBLE_RETURN_IF_ERROR(list(steps));
    return (steps.*action)(stream);
  });
}

}  // namespace nybble
