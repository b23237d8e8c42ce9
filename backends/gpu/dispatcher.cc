#include "backends/gpu/dispatcher.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "absl/strings/str_join.h"
#include "backend/contiguous.h"
#include "backends/gpu/attention_operations.h"
#include "backends/gpu/layer_operations.h"
#include "backends/gpu/packed_matrix.h"
#include "backends/gpu/product_steps.h"
#include "backends/gpu/recurrent_operations.h"
#include "base/arithmetic.h"
#include "base/half.h"
#include "base/status.h"

namespace nybble::gpu {
namespace {

std::vector<std::string> WithPortable(std::vector<std::string> names) {
  names.emplace_back(kPortableKernel);
  return names;
}

std::vector<std::string> WithFamilies(const std::vector<std::string>& names) {
  std::vector<std::string> choices = {""};
  for (const std::string& name : names) {
    choices.push_back(name);
    choices.push_back(name.substr(0, name.find('/')));
  }
  return choices;
}

std::int64_t ByteCount(const TensorView& view) {
  return view.rows * view.columns * SizeOf(view.dtype);
}

std::uint32_t BitsOf(double value, DType dtype) {
  if (!IsFloat(dtype)) return static_cast<std::uint32_t>(static_cast<std::int32_t>(value));
  const auto single = static_cast<float>(value);
  if (dtype == DType::kF32) return std::bit_cast<std::uint32_t>(single);
  return dtype == DType::kF16 ? FloatToF16(single) : FloatToBF16(single);
}

}  // namespace

Dispatcher::Dispatcher(Vendor& vendor)
    : vendor_(vendor),
      names_(WithPortable(vendor.TunedKernelNames())),
      choices_(WithFamilies(names_)) {}

std::vector<std::string> Dispatcher::KernelNames() const { return names_; }

absl::Status Dispatcher::Force(std::string_view name) {
  const auto found = std::ranges::find(choices_, name);
  if (found == choices_.end()) {
    return NotFound("there is no kernel named \"%s\"; there are %s", name,
                    absl::StrJoin(names_, ", "));
  }
  forced_ = found - choices_.begin();
  return absl::OkStatus();
}

absl::StatusOr<std::string> Dispatcher::KernelFor(const Operation& operation) const {
  if (!IsProduct(operation)) {
    return InvalidArgument("%s has no choice of kernels", OperationName(operation.kind()));
  }
  NYBBLE_ASSIGN_OR_RETURN(const auto steps,
                          ProductSteps::Plan(vendor_, operation, choices_[forced_]));
  return std::string(steps.first_kernel());
}

absl::StatusOr<std::int64_t> Dispatcher::ScratchBytes(const Operation& operation) const {
  if (IsProduct(operation)) {
    NYBBLE_ASSIGN_OR_RETURN(const auto steps,
                            ProductSteps::Plan(vendor_, operation, choices_[forced_]));
    return steps.scratch_bytes();
  }

  if (const auto* op = operation.As<Gemm>()) {
    return vendor_.LibraryGemmScratch({op->a, op->b, op->c, op->accumulate}).value_or(0);
  }
  if (const auto call = AttentionCall::Of(operation)) return AttentionScratchBytes(vendor_, *call);
  if (const auto* op = operation.As<Sample>()) return SampleCall::ScratchBytes(*op);
  return LayerScratchBytes(operation);
}

absl::Status Dispatcher::Run(const Operation& operation, const Target& target) const {
  if (IsProduct(operation)) return RunProduct(operation, target);
  if (const auto* op = operation.As<Gemm>()) return RunGemm(*op, target);
  if (const auto* op = operation.As<Dequantize>()) return RunDequantize(*op, target);
  if (const auto* op = operation.As<Copy>()) return RunCopy(*op, target.stream);
  if (const auto* op = operation.As<Fill>()) return RunFill(*op, target.stream);
  if (const auto* op = operation.As<Rope>()) return RunRope(vendor_, *op, target);
  if (const auto call = AttentionCall::Of(operation)) return RunAttention(vendor_, *call, target);
  if (const auto* op = operation.As<Sample>()) return RunSample(vendor_, *op, target);
  if (const auto* op = operation.As<ArgMax>()) return RunArgMax(vendor_, *op, target.stream);
  if (const auto* op = operation.As<CausalConvolution>())
    return RunConvolution(vendor_, *op, target);
  if (const auto* op = operation.As<GatedDeltaRule>()) return RunDeltaRule(vendor_, *op, target);
  if (const auto* op = operation.As<SigmoidGate>())
    return RunSigmoidGate(vendor_, *op, target.stream);
  return RunLayerOperation(vendor_, operation, target);
}

absl::Status Dispatcher::RunProduct(const Operation& product, const Target& target) const {
  NYBBLE_ASSIGN_OR_RETURN(const auto steps, ProductSteps::Plan(vendor_, product, target.forced));
  if (steps.scratch_bytes() > std::ssize(target.scratch)) {
    return FailedPrecondition("another thread forced a kernel while this product was being queued");
  }
  return steps.Run(vendor_, target);
}

absl::Status Dispatcher::RunGemm(const Gemm& op, const Target& target) const {
  const GemmArguments arguments = {op.a, op.b, op.c, op.accumulate};
  if (vendor_.LibraryGemmScratch(arguments)) return vendor_.RunLibraryGemm(arguments, target);
  return LaunchLooping(vendor_, {vendor_.common_kernels().gemm, arguments},
                       {.blocks = CeilDiv(op.c.rows, kGemmTile) * CeilDiv(op.c.columns, kGemmTile)},
                       target.stream);
}

absl::Status Dispatcher::RunDequantize(const Dequantize& op, const Target& target) const {
  const DequantizeArguments arguments = {.weights = MatrixOf(op.weights),
                                         .input_order = op.weights.storage().input_order,
                                         .rows = Ids(op.rows),
                                         .faults = target.faults,
                                         .y = op.y};
  // Where the rows fill the chip, a thread takes more of its row for the cost of finding it.
  const bool fills_chip = op.y.rows >= std::int64_t{16} * vendor_.multiprocessors();
  return LaunchLooping(
      vendor_, {vendor_.format_kernels(op.weights.info().format).dequantize, arguments},
      {.blocks = op.y.rows, .threads = fills_chip ? 2 * kLanes : kBlockThreads}, target.stream);
}

absl::Status Dispatcher::RunCopy(const Copy& op, void* stream) const {
  CopyArguments arguments = {op.from, op.to};
  if (IsBetterTransposed(op.to)) arguments = {op.from.Transposed(), op.to.Transposed()};
  const auto& [from, to] = arguments;
  if (from.dtype == to.dtype && IsContiguous(from) && IsContiguous(to)) {
    return vendor_.CopyBytes(to.data, from.data, ByteCount(to), stream);
  }
  return LaunchLooping(vendor_, {vendor_.common_kernels().copy, arguments},
                       {.blocks = CeilDiv(to.rows * to.columns, kBlockThreads)}, stream);
}

absl::Status Dispatcher::RunFill(const Fill& op, void* stream) const {
  const FillArguments arguments = {IsBetterTransposed(op.to) ? op.to.Transposed() : op.to,
                                   BitsOf(op.value, op.to.dtype)};
  if (IsContiguous(arguments.to) && (arguments.bits == 0 || op.to.dtype == DType::kU8)) {
    return vendor_.SetBytes(op.to.data, static_cast<std::uint8_t>(arguments.bits), ByteCount(op.to),
                            stream);
  }
  return LaunchLooping(vendor_, {vendor_.common_kernels().fill, arguments},
                       {.blocks = CeilDiv(op.to.rows * op.to.columns, kBlockThreads)}, stream);
}

absl::Status Dispatcher::Read(std::span<const std::byte> bytes, std::uint32_t* sink,
                              void* stream) const {
  const ReadArguments arguments = {bytes.data(), std::ssize(bytes), sink};
  // Half of a multiprocessor's threads, so that the next kernel has room to start.
  const Launch launch = {.blocks = std::int64_t{4} * vendor_.multiprocessors(),
                         .is_dependent = true};
  return vendor_.LaunchKernel({vendor_.common_kernels().read, arguments}, launch, stream);
}

}  // namespace nybble::gpu
