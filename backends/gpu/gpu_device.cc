#include "backends/gpu/gpu_device.h"

#include <mutex>
#include <utility>
#include <vector>

#include "backends/gpu/dispatcher.h"
#include "backends/gpu/gpu_queue.h"
#include "backends/gpu/nccl_communicator.h"
#include "backends/gpu/packed_matrix.h"
#include "backends/gpu/weight_loader.h"
#include "base/status.h"
#include "nybble/extensions.h"

namespace nybble::gpu {
namespace {

class GpuDevice final : public Device, ReadProbe, MemoryGauge {
 public:
  explicit GpuDevice(std::shared_ptr<Vendor> vendor)
      : vendor_(std::move(vendor)),
        description_(CompleteDescription(vendor_->Describe())),
        dispatcher_(*vendor_) {}

  const DeviceDescription& Describe() const override { return description_; }

  absl::StatusOr<std::shared_ptr<std::byte>> Allocate(const AllocationRequest& request) override {
    auto memory =
        OnDevice(*vendor_, [&] { return vendor_->Allocate(request.bytes, request.kind); });
    if (memory.ok()) return memory;
    return WithContext(request.weights_name, memory.status());
  }

  absl::StatusOr<std::int64_t> PackedExpertBytes(const WeightsInfo& info) const override {
    return LayOut(info).expert_bytes;
  }

  absl::Status Pack(const WeightsSource& source, std::byte* experts,
                    std::int64_t expert_bytes) override {
    return WithLoader(
        [&](WeightLoader& loader) { return loader.Pack(source, experts, expert_bytes); });
  }

  absl::Status Unpack(const Weights& weights, std::span<std::byte> rows) override {
    return WithLoader([&](WeightLoader& loader) { return loader.Unpack(weights, rows); });
  }

  absl::StatusOr<std::int64_t> Plan(const Operation& operation) const override {
    if (const auto* op = operation.As<HostFunction>())
      NYBBLE_RETURN_IF_ERROR(CheckPinned(op->views));
    return dispatcher_.ScratchBytes(operation);
  }

  absl::StatusOr<std::unique_ptr<Queue>> CreateQueue(const StreamOptions& options) override {
    return CreateGpuQueue(*vendor_, dispatcher_, options);
  }

  Extension* FindExtension(std::string_view name) override {
    if (name == KernelControl::kName) return &dispatcher_;
    if (name == VendorCollectives::kName && collectives_.IsOffered()) return &collectives_;
    if (name == MemoryGauge::kName) return static_cast<MemoryGauge*>(this);
    return name == ReadProbe::kName ? static_cast<ReadProbe*>(this) : nullptr;
  }

 private:
  absl::StatusOr<std::int64_t> FreeBytes() const override {
    return OnDevice(*vendor_, [&] { return vendor_->FreeBytes(); });
  }

  absl::Status Read(Stream& stream, std::span<const std::byte> bytes) override {
    if (stream.queue() == nullptr) return InvalidArgument("the stream is an empty handle");
    if (reinterpret_cast<std::uintptr_t>(bytes.data()) % Buffer::kAlignment != 0) {
      return InvalidArgument("%p is not a multiple of %d", bytes.data(), Buffer::kAlignment);
    }
    return OnDevice(*vendor_, [&]() -> absl::Status {
      const std::lock_guard lock(mutex_);
      if (probe_sink_ == nullptr) {
        NYBBLE_ASSIGN_OR_RETURN(probe_sink_,
                                vendor_->Allocate(sizeof(std::uint32_t), MemoryKind::kDevice));
      }
      return dispatcher_.Read(bytes, reinterpret_cast<std::uint32_t*>(probe_sink_.get()),
                              StreamForLaunch(*stream.queue()));
    });
  }

  absl::Status CheckPinned(std::span<const TensorView> views) const {
    return OnDevice(*vendor_, [&] {
      for (const TensorView& view : views) {
        if (view.empty() || vendor_->IsPinned(view.data)) continue;
        return Unimplemented("on a GPU its views must be pinned memory, and %p is not", view.data);
      }
      return absl::OkStatus();
    });
  }

  static constexpr std::size_t kMaxIdleLoaders = 8;

  // Loaders are kept, because pinning their memory takes longer than loading a small tensor.
  template <typename Work>
  absl::Status WithLoader(const Work& work) {
    std::unique_ptr<WeightLoader> loader;
    if (const std::lock_guard lock(mutex_); !idle_loaders_.empty()) {
      loader = std::move(idle_loaders_.back());
      idle_loaders_.pop_back();
    }
    if (loader == nullptr) loader = std::make_unique<WeightLoader>(*vendor_);
    absl::Status status = OnDevice(*vendor_, [&] { return work(*loader); });
    const std::lock_guard lock(mutex_);
    if (idle_loaders_.size() < kMaxIdleLoaders) idle_loaders_.push_back(std::move(loader));
    return status;
  }

  const std::shared_ptr<Vendor> vendor_;
  const DeviceDescription description_;
  Dispatcher dispatcher_;
  NcclCollectives collectives_{*vendor_};

  std::mutex mutex_;  // Guards what follows.
  std::vector<std::unique_ptr<WeightLoader>> idle_loaders_;
  std::shared_ptr<std::byte> probe_sink_;
};

}  // namespace

std::shared_ptr<Device> MakeGpuDevice(std::shared_ptr<Vendor> vendor) {
  return std::make_shared<GpuDevice>(std::move(vendor));
}

DeviceDescription CompleteDescription(DeviceDescription description) {
  description.fields = {Field::kInputScale,   Field::kBias,         Field::kActivation,
                        Field::kAccumulate,   Field::kPrecision,    Field::kBatchInvariant,
                        Field::kRowIds,       Field::kNorm,         Field::kGating,
                        Field::kExpertPlaces, Field::kRequireFinite};
  description.packing_id = "tiles of 16 rows";
  return description;
}

}  // namespace nybble::gpu
