#ifndef NYBBLE_TESTS_BACKENDS_GPU_MOCK_VENDOR_H_
#define NYBBLE_TESTS_BACKENDS_GPU_MOCK_VENDOR_H_

#include <gmock/gmock.h>

#include <cstdlib>
#include <cstring>
#include <memory>

#include "backends/gpu/vendor.h"
#include "base/arithmetic.h"

namespace nybble::gpu {

// By default its memory is the host's, copies happen at once, and kernels do nothing. The calls
// that no test has expectations for are plain functions, which compile much faster.
class MockVendor : public Vendor {
 public:
  // Kernels that differ only in their addresses.
  template <int kNumber, typename Arguments>
  static void StandIn(Arguments /*arguments*/) {}

  MockVendor() {
    ON_CALL(*this, Allocate).WillByDefault([](std::int64_t bytes, MemoryKind /*kind*/) {
      void* memory = std::aligned_alloc(Buffer::kAlignment, RoundUp(bytes, Buffer::kAlignment));
      return std::shared_ptr<std::byte>(static_cast<std::byte*>(memory), std::free);
    });
    ON_CALL(*this, CopyBytes)
        .WillByDefault([this](void* to, const void* from, std::int64_t bytes, void* /*stream*/) {
          std::memcpy(to, from, bytes);
          return Done();
        });
    ON_CALL(*this, LaunchKernel).WillByDefault([this] { return Done(); });
    ON_CALL(*this, SynchronizeStream).WillByDefault([this] { return Done(); });
  }

  MOCK_METHOD(absl::StatusOr<std::shared_ptr<std::byte>>, Allocate, (std::int64_t, MemoryKind),
              (override));
  MOCK_METHOD(absl::Status, CopyBytes, (void*, const void*, std::int64_t, void*), (override));
  MOCK_METHOD(absl::Status, SetBytes, (void*, std::uint8_t, std::int64_t, void*), (override));
  MOCK_METHOD(absl::Status, SynchronizeStream, (void*), (override));
  MOCK_METHOD(absl::Status, CallOnHost, (void (*)(void*), void*, void*), (override));
  MOCK_METHOD(absl::Status, LaunchKernel, (const KernelCall&, const Launch&, void*), (override));
  MOCK_METHOD(absl::Status, RunTunedKernel, (const ProductRequest&, std::span<std::byte>, void*),
              (override));

  absl::StatusOr<ThreadState> Enter() override {
    ++depth;
    return ThreadState{};
  }
  void Leave(const ThreadState& /*earlier*/) override { --depth; }

  DeviceDescription Describe() const override { return {.backend = "fake", .name = "Fake GPU"}; }
  int multiprocessors() const override { return 2; }
  std::vector<std::string> TunedKernelNames() const override {
    return {"tuned/small", "tuned/large"};
  }
  bool IsPinned(const void* address) override { return address == pinned; }
  absl::StatusOr<Handle> CreateStream() override {
    Handle stream = std::make_shared<int>();
    streams.emplace_back(stream);
    return stream;
  }
  bool EventsDependOnStreams() const override { return events_depend_on_streams; }
  absl::StatusOr<Handle> RecordEvent(bool /*timed*/, void* stream) override {
    last_recorded = stream;
    return std::make_shared<int>();
  }
  absl::Status WaitForEvent(void* /*event*/, void* /*stream*/) override { return Done(); }
  absl::Status SynchronizeEvent(void* /*event*/) override { return Done(); }
  absl::StatusOr<double> SecondsBetween(void* earlier, void* later) override {
    return earlier == later ? 0 : 1;
  }
  bool IsCapturing(void* stream) override { return capturing == stream; }
  absl::Status BeginCapture(void* stream) override {
    capturing = stream;
    return Done();
  }
  absl::StatusOr<Handle> EndCapture(void* /*stream*/) override {
    capturing = std::nullopt;
    return std::make_shared<int>();
  }
  absl::Status LaunchGraph(void* /*graph*/, void* /*stream*/) override { return Done(); }
  CommonKernels common_kernels() const override {
    return {StandIn<0>, StandIn<0>, StandIn<0>, StandIn<0>, StandIn<0>, StandIn<0>, StandIn<1>,
            StandIn<2>, StandIn<0>, StandIn<1>, StandIn<0>, StandIn<0>, StandIn<1>, StandIn<2>};
  }
  FormatKernels format_kernels(Format /*format*/) const override {
    return {StandIn<0>, StandIn<0>, StandIn<0>};
  }
  AttentionKernels attention_kernels() const override { return {}; }
  RecurrentKernels recurrent_kernels() const override { return {}; }
  absl::StatusOr<std::int64_t> FreeBytes() override { return 0; }
  std::optional<ProductChoice> ChooseTunedKernel(const ProductRequest& request) const override {
    if (request.precision != Precision::kDefault) return std::nullopt;
    return tuned && Allows(request.forced, tuned->kernel) ? tuned : std::nullopt;
  }
  std::optional<std::int64_t> LibraryGemmScratch(const GemmArguments& /*gemm*/) const override {
    return library_scratch;
  }
  absl::Status RunLibraryGemm(const GemmArguments& /*gemm*/, const Target& /*target*/) override {
    return Done();
  }

  int depth = 0;  // Of `Enter`.
  const void* pinned = nullptr;
  std::optional<void*> capturing;
  std::optional<ProductChoice> tuned;
  std::optional<std::int64_t> library_scratch;
  bool events_depend_on_streams = false;
  std::vector<std::weak_ptr<void>> streams;  // Every one that was created.
  void* last_recorded = nullptr;

 private:
  absl::Status Done() const {
    return depth > 0 ? absl::OkStatus() : absl::InternalError("the device is not current");
  }
};

}  // namespace nybble::gpu

#endif  // NYBBLE_TESTS_BACKENDS_GPU_MOCK_VENDOR_H_
