// What the conformance suite leaves to this backend: its threads, its choice of instructions, and
// the exactness of its integer kernels, which the bound for 8-bit activations would hide.

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <poll.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cmath>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <thread>

#include "absl/base/config.h"
#include "backends/cpu/host.h"
#include "backends/cpu/thread_pool.h"
#include "formats/blocks.h"
#include "formats/rows.h"
#include "nybble/extensions.h"
#include "nybble/layers.h"
#include "nybble/registry.h"
#include "nybble/testing/random_weights.h"
#include "ops/reference/reference.h"
#include "tests/support/status_matchers.h"

namespace nybble::cpu {
namespace {

using ::nybble::testing::RandomFloats;
using ::nybble::testing::RandomWeights;
using ::nybble::testing::StatusIs;

WeightsInfo InfoFor(Format format, std::int64_t outputs, std::int64_t inputs) {
  WeightsInfo info = {.format = format, .outputs = outputs, .inputs = inputs};
  if (IsGrouped(format)) info.grouping = {.size = 96, .zeros = Zeros::kInteger};
  return info;
}

// This device's memory is the host's, so views can borrow vectors.
absl::StatusOr<std::vector<float>> Multiply(ComputeBackend& backend, const WeightsSource& source,
                                            std::vector<float> x) {
  const WeightsInfo& info = source.info();
  const std::int64_t rows = std::ssize(x) / info.inputs;
  std::vector<float> y(rows * info.outputs);
  NYBBLE_ASSIGN_OR_RETURN(const Weights weights, backend.Pack(source));
  NYBBLE_ASSIGN_OR_RETURN(Stream stream, backend.CreateStream());
  NYBBLE_RETURN_IF_ERROR(stream.Run(Linear{.weights = weights,
                                           .x = {x.data(), DType::kF32, rows, info.inputs},
                                           .y = {y.data(), DType::kF32, rows, info.outputs}}));
  NYBBLE_RETURN_IF_ERROR(stream.Synchronize());
  return y;
}

// Whole numbers, with 127 among every 32, which 8 bits hold exactly.
std::vector<float> ExactActivations(std::int64_t count) {
  std::vector<float> x = RandomFloats(count, {.magnitude = 50});
  for (float& value : x) value = std::clamp(std::round(value), -127.0F, 127.0F);
  for (std::int64_t i = 0; i < count; i += kChunkValues) x[i + i / kChunkValues % 32] = 127;
  return x;
}

void ExpectExactOnEveryKernel(const WeightsSource& source, const std::vector<float>& x) {
  ASSERT_OK_AND_ASSIGN(const auto backend, CreateBackend("cpu"));
  ASSERT_OK_AND_ASSIGN(const reference::Product expected, reference::Multiply(source, x));
  auto* control = backend->FindExtension<KernelControl>();
  for (const std::string& kernel : control->KernelNames()) {
    if (kernel.ends_with("/words")) continue;
    const bool holds_floats =
        DenseType(source.info().format) || source.info().format == Format::kF8_E4M3;
    if (holds_floats && !kernel.ends_with("/float")) continue;
    ASSERT_OK(control->Force(kernel));
    ASSERT_OK_AND_ASSIGN(const std::vector<float> y, Multiply(*backend, source, x));
    EXPECT_LT(reference::Compare(y, expected).error, 1e-5)
        << FormatName(source.info().format) << " on " << kernel << ", rows: " << expected.rows();
  }
}

TEST(CpuKernels, AreExactForActivationsThatFitEightBits) {
  for (const Format format : AllFormats()) {
    ASSERT_OK_AND_ASSIGN(const WeightsSource source, RandomWeights(InfoFor(format, 83, 512)));
    for (const int rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 25}) {
      ExpectExactOnEveryKernel(source, ExactActivations(rows * 512));
    }
  }
}

TEST(CpuKernels, AreExactAcrossBlocksAndPassesOfRows) {
  ASSERT_OK_AND_ASSIGN(const WeightsSource source, RandomWeights(InfoFor(Format::kQ5_1, 35, 416)));
  for (const int rows : {144, 145, 576, 577, 1300}) {
    ExpectExactOnEveryKernel(source, ExactActivations(rows * 416));
  }
}

// With a codebook, the code chooses an entry, counted from either end, and one sign for all.
template <typename Block>
void WriteConstantCode(std::uint8_t* block, int i, int code) {
  using Low = typename Block::Low;
  if constexpr (!Block::kHasCodebook) {
    blocks::WriteCode<Block>(block, i, code % (1 << (Block::kLowBits + Block::kHighBits)));
  } else if (i % Low::Book::kEntryValues == 0) {
    const int index = code % 2 == 0 ? code / 4 : Low::kEntryCount - 1 - code / 4;
    Low::Write(block, i / Low::Book::kEntryValues, index);
    if constexpr (Block::kHighBits != 0) Block::High::Write(block, i / 8, code / 2 % 2 * 255);
  }
}

// Random weights in which all the codes of row r are one value, the extremes among them.
absl::StatusOr<WeightsSource> ConstantCodes(Format format) {
  const WeightsInfo info = InfoFor(format, 256, 256);
  NYBBLE_ASSIGN_OR_RETURN(const WeightsSource random, RandomWeights(info));
  std::vector<std::byte> bytes(info.outputs * RowBytes(info));
  NYBBLE_RETURN_IF_ERROR(random.ReadRows(0, bytes));
  for (int code = 0; code < info.outputs; ++code) {
    auto* row = reinterpret_cast<std::uint8_t*>(&bytes[code * RowBytes(info)]);
    if (IsGrouped(format)) std::memset(row, code, GroupedRow(info).ScaleAt(0));
    blocks::Visit(format, [&]<typename Block>(Block) {
      for (auto* at = row; at < row + RowBytes(info); at += Block::kBytes) {
        std::uint8_t scales[Block::kScaleBytes];
        blocks::ReadScales<Block>(at, scales);
        std::fill_n(at, Block::kBytes, 0);
        blocks::WriteScales<Block>(scales, at);
        for (int i = 0; i < Block::kValues; ++i) WriteConstantCode<Block>(at, i, code);
      }
    });
  }
  return WeightsSource::Own(info, std::move(bytes));
}

TEST(CpuKernels, DoNotSaturateAtTheLargestSums) {
  std::vector<float> x(512, 127.0F);
  std::fill(x.begin() + 256, x.end(), -127.0F);
  for (const Format format : AllFormats()) {
    ASSERT_OK_AND_ASSIGN(const WeightsSource source, ConstantCodes(format));
    ExpectExactOnEveryKernel(source, x);
  }
}

class CpuWords : public ::testing::Test {
 protected:
  void SetUp() override {
    std::erase_if(kernels_, [](const std::string& name) { return !name.ends_with("/words"); });
    if (kernels_.empty()) GTEST_SKIP() << "this processor has no kernel for 16-bit integers";
  }

  void ExpectErrorBelow(double bound, const WeightsSource& source, const std::vector<float>& x) {
    ASSERT_OK_AND_ASSIGN(const reference::Product expected, reference::Multiply(source, x));
    for (const std::string& kernel : kernels_) {
      ASSERT_OK(control_.Force(kernel));
      ASSERT_OK_AND_ASSIGN(const std::vector<float> y, Multiply(*backend_, source, x));
      EXPECT_LT(reference::Compare(y, expected).error, bound)
          << FormatName(source.info().format) << " on " << kernel << ", rows: " << expected.rows();
    }
  }

  const std::unique_ptr<ComputeBackend> backend_ = CreateBackend("cpu").value();
  KernelControl& control_ = *backend_->FindExtension<KernelControl>();
  std::vector<std::string> kernels_ = control_.KernelNames();
};

TEST_F(CpuWords, AreWithinAThousandth) {
  for (const Format format : {Format::kF16, Format::kBF16}) {
    // An odd number of columns leaves half a pair.
    ASSERT_OK_AND_ASSIGN(const WeightsSource source, RandomWeights(InfoFor(format, 83, 531)));
    for (const std::int64_t rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 150}) {
      ExpectErrorBelow(1e-3, source, RandomFloats(rows * 531));
    }
  }
  for (const float magnitude : {1e-25F, 1e25F}) {
    ASSERT_OK_AND_ASSIGN(const WeightsSource source,
                         RandomWeights(InfoFor(Format::kBF16, 83, 300), {.magnitude = magnitude}));
    ExpectErrorBelow(1e-3, source, RandomFloats(300, {.magnitude = 1 / magnitude}));
  }
}

TEST_F(CpuWords, DoNotOverflowAtTheLargestSums) {
  ASSERT_OK_AND_ASSIGN(const WeightsSource source,
                       WeightsSource::Own(InfoFor(Format::kF16, 1, 512),
                                          EncodeFloats(std::vector(512, 3.0F), DType::kF16)));
  for (const float value : {7.0F, -7.0F}) ExpectErrorBelow(1e-6, source, std::vector(512, value));
}

TEST_F(CpuWords, AreChosenOnlyForManyRowsThatMayDependOnTheirBatch) {
  const auto kernel_for = [&](Format format, std::int64_t rows, Linear linear) {
    std::vector<float> x(rows), y(rows);
    linear.weights = backend_->Pack(RandomWeights(InfoFor(format, 1, 1)).value()).value();
    linear.x = {x.data(), DType::kF32, rows, 1};
    linear.y = {y.data(), DType::kF32, rows, 1};
    return control_.KernelFor(linear).value();
  };
  using ::testing::EndsWith;
  EXPECT_THAT(kernel_for(Format::kBF16, 16, {}), EndsWith("/words"));
  EXPECT_THAT(kernel_for(Format::kBF16, 15, {}), EndsWith("/float"));
  EXPECT_THAT(kernel_for(Format::kF32, 16, {}), EndsWith("/float"));
  EXPECT_THAT(kernel_for(Format::kF16, 16, {.batch_invariant = true}), EndsWith("/float"));
  EXPECT_THAT(kernel_for(Format::kF16, 16, {.precision = Precision::kHigh}), EndsWith("/float"));
}

TEST(CpuKernels, ActivateLikeTheReference) {
  std::vector<float> inputs = {0, 1e-30F, -1e-30F, 88, -88, 1e4F, -1e4F, 3e38F, -3e38F};
  for (int i = 0; inputs.size() < 4096; ++i) inputs.push_back(static_cast<float>(i - 2000) / 97);
  for (const Isa& isa : SupportedIsas()) {
    for (const Activation activation :
         {Activation::kRelu, Activation::kSilu, Activation::kGelu, Activation::kGeluTanh}) {
      std::vector<float> values = inputs;
      isa.kernels->activate(activation, values.data(), 4096);
      for (std::size_t i = 0; i < values.size(); ++i) {
        ASSERT_NEAR(values[i], reference::Activate(activation, inputs[i]),
                    4e-7 * std::abs(inputs[i]))
            << isa.name << ", activation " << static_cast<int>(activation) << " of " << inputs[i];
      }
      values.assign(kPanelRows, NAN);
      isa.kernels->activate(activation, values.data(), kPanelRows);
      EXPECT_TRUE(std::isnan(values[0])) << isa.name;
    }
  }
}

TEST(CpuKernels, ReadDependsOnEveryByte) {
  for (const Isa& isa : SupportedIsas()) {
    std::vector<std::uint8_t> bytes(1111);
    for (std::uint8_t& byte : bytes) {
      byte = 1;
      ASSERT_NE(isa.kernels->read(bytes.data(), std::ssize(bytes)), 0U) << isa.name;
      byte = 0;
    }
  }
}

TEST(CpuPacking, AddsLittleOrNothingToWholePanels) {
  ASSERT_OK_AND_ASSIGN(const auto backend, CreateBackend("cpu"));
  for (const Format format : AllFormats()) {
    const WeightsInfo info = InfoFor(format, 4096, 4096);
    ASSERT_OK_AND_ASSIGN(const PackedLayout layout, backend->PackedLayoutOf(info));
    // These store signs that the file derives, whole bits for an index, or a scale for each row.
    double most = 1;
    blocks::Visit(format, [&]<typename Block>(Block) {
      if (Block::kHasCodebook || Block::kHasRowScale) most = 1.08;
    });
    EXPECT_LE(layout.expert_bytes, most * info.outputs * RowBytes(info)) << FormatName(format);
  }
}

TEST(CpuPacking, RoundTripsMoreThanOneBatch) {
  ASSERT_OK_AND_ASSIGN(const auto backend, CreateBackend("cpu", {.threads = 3}));
  const WeightsInfo info = InfoFor(Format::kQ8_0, 2003, 4096);
  ASSERT_OK_AND_ASSIGN(const WeightsSource source, RandomWeights(info));
  ASSERT_OK_AND_ASSIGN(const Weights weights, backend->Pack(source));
  ASSERT_OK_AND_ASSIGN(const WeightsSource unpacked, backend->Unpack(weights));
  std::vector<std::byte> before(info.outputs * RowBytes(info));
  std::vector<std::byte> after(before.size());
  ASSERT_OK(source.ReadRows(0, before));
  ASSERT_OK(unpacked.ReadRows(0, after));
  EXPECT_TRUE(before == after);
}

// Large enough to be shared among threads.
absl::StatusOr<std::vector<float>> LargeProduct(ComputeBackend& backend,
                                                Format format = Format::kQ4_K, int rows = 9) {
  NYBBLE_ASSIGN_OR_RETURN(const WeightsSource source, RandomWeights(InfoFor(format, 333, 1024)));
  return Multiply(backend, source, RandomFloats(rows * 1024));
}

TEST(CpuThreads, DoNotChangeTheBits) {
  ASSERT_OK_AND_ASSIGN(const auto one, CreateBackend("cpu", {.threads = 1}));
  for (const int threads : {2, 5}) {
    ASSERT_OK_AND_ASSIGN(const auto several, CreateBackend("cpu", {.threads = threads}));
    EXPECT_EQ(several->Describe().host_threads, threads);
    for (const Format format : {Format::kQ4_K, Format::kF16}) {
      for (const int rows : {1, 150}) {
        ASSERT_OK_AND_ASSIGN(const auto expected, LargeProduct(*one, format, rows));
        ASSERT_OK_AND_ASSIGN(const auto y, LargeProduct(*several, format, rows));
        EXPECT_TRUE(y == expected) << threads << " threads, rows: " << rows;
      }
    }
  }
}

// A norm, an activation, a sum and a layer of experts, each large enough to be shared.
absl::StatusOr<std::vector<float>> LargeLayer(int threads) {
  constexpr std::int64_t kTokens = 300;
  constexpr std::int64_t kWidth = 512;
  NYBBLE_ASSIGN_OR_RETURN(const auto backend, CreateBackend("cpu", {.threads = threads}));
  NYBBLE_ASSIGN_OR_RETURN(Stream stream, backend->CreateStream());
  std::vector<float> x_values = RandomFloats(kTokens * kWidth, {.seed = 1});
  std::vector<float> y_values = RandomFloats(kTokens * kWidth, {.seed = 2});
  std::vector<float> weight_values = RandomFloats(kWidth, {.seed = 3});
  const TensorView x = {x_values.data(), DType::kF32, kTokens, kWidth};
  const TensorView y = {y_values.data(), DType::kF32, kTokens, kWidth};
  const TensorView weight = {weight_values.data(), DType::kF32, 1, kWidth};
  const auto pack = [&](const WeightsInfo& info) {
    return backend->Pack(RandomWeights(info, {.magnitude = 0.05F}).value()).value();
  };
  // The second half of `up` starts inside a panel.
  const MixtureOfExperts layer = {.router = pack({Format::kF32, 16, kWidth}),
                                  .top = 2,
                                  .experts = {.up = pack({Format::kQ4_K, 200, kWidth, 16}),
                                              .down = pack({Format::kF16, kWidth, 100, 16}),
                                              .x = y,
                                              .y = y,
                                              .norm = Normalization{.weight = weight},
                                              .accumulate = true}};
  NYBBLE_ASSIGN_OR_RETURN(const Buffer workspace, backend->Allocate(WorkspaceBytes(layer).value()));
  NYBBLE_RETURN_IF_ERROR(stream.Run(RmsNorm{.x = x, .weight = weight, .y = x, .residual = y}));
  NYBBLE_RETURN_IF_ERROR(stream.Run(GatedActivation{.gate = x, .up = y, .y = x}));
  NYBBLE_RETURN_IF_ERROR(stream.Run(Add{.a = x, .b = y, .y = y}));
  NYBBLE_RETURN_IF_ERROR(RunLayer(stream, layer, workspace.bytes()));
  NYBBLE_RETURN_IF_ERROR(stream.Synchronize());
  return y_values;
}

void ExpectSameBitsOnMoreThreads(absl::StatusOr<std::vector<float>> (*compute)(int threads)) {
  ASSERT_OK_AND_ASSIGN(const std::vector<float> expected, compute(1));
  for (const int threads : {2, 5}) {
    ASSERT_OK_AND_ASSIGN(const std::vector<float> y, compute(threads));
    EXPECT_TRUE(y == expected) << threads << " threads";
  }
}

TEST(CpuThreads, DoNotChangeALayersBits) { ExpectSameBitsOnMoreThreads(LargeLayer); }

// A prompt and then one more token. Each row is q, k, v and y.
absl::StatusOr<std::vector<float>> LargeAttention(int threads) {
  constexpr std::int64_t kTokens = 300;
  NYBBLE_ASSIGN_OR_RETURN(const auto backend, CreateBackend("cpu", {.threads = threads}));
  NYBBLE_ASSIGN_OR_RETURN(Stream stream, backend->CreateStream());
  NYBBLE_ASSIGN_OR_RETURN(const Buffer cache, backend->Allocate(kTokens * 256 * 2));
  std::vector<float> values = RandomFloats(kTokens * 1024);
  std::int32_t start = 0;
  for (const std::int32_t tokens : {kTokens - 1, std::int64_t{1}}) {
    const TensorView rows = {values.data() + start * 1024, DType::kF32, tokens, 1024};
    const TensorView both = cache.View(DType::kF16, kTokens, 256);
    NYBBLE_RETURN_IF_ERROR(stream.Run(Attention{.q = rows.Columns(0, 384),
                                                .k = rows.Columns(384, 128),
                                                .v = rows.Columns(512, 128),
                                                .y = rows.Columns(640, 384),
                                                .start = {&start, DType::kI32, 1, 1},
                                                .key_cache = both.Columns(0, 128),
                                                .value_cache = both.Columns(128, 128),
                                                .head_size = 64}));
    NYBBLE_RETURN_IF_ERROR(stream.Synchronize());
    start += tokens;
  }
  return values;
}

TEST(CpuThreads, DoNotChangeAttentionsBits) { ExpectSameBitsOnMoreThreads(LargeAttention); }

TEST(CpuThreads, ServeSeveralCallersAtOnce) {
  ASSERT_OK_AND_ASSIGN(const auto backend, CreateBackend("cpu", {.threads = 2}));
  absl::StatusOr<std::vector<float>> results[3];
  {
    std::vector<std::jthread> callers;
    for (auto& result : results) callers.emplace_back([&] { result = LargeProduct(*backend); });
  }
  ASSERT_OK_AND_ASSIGN(const auto expected, LargeProduct(*backend));
  for (const auto& result : results) EXPECT_TRUE(result.ok() && *result == expected);
}

// Every worker is held in a signal handler, as if the system never ran it.
TEST(CpuThreads, NeverWaitForOneThatIsNotRunning) {
  static std::atomic<int> held;
  static std::atomic<bool> is_released;
  held = 0;
  is_released = false;
  std::signal(SIGUSR1, [](int /*signal*/) {
    for (++held; !is_released;) poll(nullptr, 0, 1);
  });
  ThreadPool pool(2);
  constexpr std::int64_t kLong = 1 << 30;
  const pthread_t caller = pthread_self();
  std::atomic<pthread_t> worker = caller;
  pool.ForEach(2, kLong, [&](std::int64_t /*task*/) {
    if (pthread_self() != caller) worker = pthread_self();
    while (worker == caller) std::this_thread::yield();
  });
  pthread_kill(worker, SIGUSR1);
  while (held == 0) std::this_thread::yield();
  std::vector<int> runs(100);
  pool.ForEach(100, kLong, [&](std::int64_t task) { ++runs[task]; });
  is_released = true;
  EXPECT_THAT(runs, ::testing::Each(1));
}

TEST(CpuThreads, IgnoreAndKeepTheCallersRounding) {
  ASSERT_OK_AND_ASSIGN(const auto backend, CreateBackend("cpu", {.threads = 2}));
  const std::vector<float> a = RandomFloats(128 * 128);
  std::fesetround(FE_UPWARD);
  const absl::StatusOr<std::vector<float>> upward = backend->Matmul(a, a, 128, 128, 128);
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  std::fesetround(FE_TONEAREST);
  ASSERT_OK_AND_ASSIGN(const auto nearest, backend->Matmul(a, a, 128, 128, 128));
  EXPECT_TRUE(upward.ok() && *upward == nearest);
}

TEST(CpuThreads, WorkAgainAfterAFork) {
#ifdef ABSL_HAVE_THREAD_SANITIZER
  GTEST_SKIP() << "ThreadSanitizer forbids new threads after a fork";
#endif
  ASSERT_OK_AND_ASSIGN(auto inherited, CreateBackend("cpu", {.threads = 3}));
  ASSERT_OK_AND_ASSIGN(const auto expected, LargeProduct(*inherited));
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    alarm(60);
    const bool refused = absl::IsFailedPrecondition(LargeProduct(*inherited).status());
    inherited.reset();
    auto fresh = CreateBackend("cpu", {.threads = 3});
    const bool works =
        fresh.ok() && LargeProduct(**fresh).value_or(std::vector<float>()) == expected;
    if (fresh.ok()) fresh->reset();
    _exit(refused && works ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

// The bytes of its stack that `work` wrote to.
std::int64_t StackUsedBy(std::function<void()> work) {
  constexpr char kUntouched = 0x5A;
  std::vector<char> stack(1 << 20, kUntouched);
  const char* top = nullptr;
  std::function<void()> marked = [&] {
    top = static_cast<const char*>(__builtin_frame_address(0));
    work();
  };
  const auto run = [](void* function) -> void* {
    (*static_cast<std::function<void()>*>(function))();
    return nullptr;
  };
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstack(&attributes, stack.data(), stack.size());
  pthread_t thread = {};
  if (pthread_create(&thread, &attributes, run, &marked) == 0) pthread_join(thread, nullptr);
  pthread_attr_destroy(&attributes);
  if (top == nullptr) return -1;
  return top - &*std::ranges::find_if(stack, [](char byte) { return byte != kUntouched; });
}

TEST(CpuThreads, AttentionKeepsToTheStackThatTheManualAllows) {
#if defined(ABSL_HAVE_ADDRESS_SANITIZER) || defined(ABSL_HAVE_THREAD_SANITIZER)
  GTEST_SKIP() << "a sanitizer enlarges the frames";
#endif
  constexpr int kTokens = 64;
  constexpr int kSize = Attention::kMaxHeadSize;
  ASSERT_OK_AND_ASSIGN(const auto backend, CreateBackend("cpu", {.threads = 1}));
  ASSERT_OK_AND_ASSIGN(Stream stream, backend->CreateStream());
  std::vector<std::uint16_t> halves(4UL * kTokens * kSize);
  const TensorView all = {halves.data(), DType::kF16, 4L * kTokens, kSize};
  const auto part = [&](std::int64_t index) { return all.Rows(index * kTokens, kTokens); };
  std::int32_t start = 0;
  const Attention op = {.q = part(0),
                        .k = part(0),
                        .v = part(0),
                        .y = part(1),
                        .start = {&start, DType::kI32, 1, 1},
                        .key_cache = part(2),
                        .value_cache = part(3),
                        .head_size = kSize};
  const std::int64_t used = StackUsedBy([&] { EXPECT_OK(stream.Run(op)); });
  EXPECT_GT(used, 16 << 10) << "the work did not run on that stack";
  EXPECT_LT(used, 130 << 10);
}

TEST(CpuThreads, RefuseAnAbsurdCount) {
  EXPECT_THAT(CreateBackend("cpu", {.threads = 100000}),
              StatusIs(absl::StatusCode::kInvalidArgument, "100000"));
}

TEST(CpuHost, TakesTheLeastQuotaOfItsControlGroups) {
  std::string root = ::testing::TempDir() + "cgroups-XXXXXX";
  ASSERT_NE(mkdtemp(root.data()), nullptr);
  const auto write = [&](const std::string& path, const char* text) {
    std::filesystem::create_directories(std::filesystem::path(root + path).parent_path());
    std::ofstream(root + path) << text;
  };
  EXPECT_EQ(QuotaCores(root), std::nullopt);
  write("/proc/self/cgroup", "0::/pod/app\n");
  write("/sys/fs/cgroup/pod/app/cpu.max", "max 100000\n");
  EXPECT_EQ(QuotaCores(root), std::nullopt);
  write("/sys/fs/cgroup/cpu.max", "850000 100000\n");
  EXPECT_EQ(QuotaCores(root), 8);
  write("/sys/fs/cgroup/pod/cpu.max", "50000 100000\n");
  EXPECT_EQ(QuotaCores(root), 1);

  write("/proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/job\n");
  write("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  write("/sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  write("/sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "300000\n");
  write("/sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(QuotaCores(root), 3);

  write("/proc/meminfo", "MemFree: 1 kB\nMemAvailable: 9 kB\n");
  EXPECT_EQ(AvailableBytes(root), 9 * 1024);
  write("/proc/self/cgroup", "0::/pod/app\n");
  write("/sys/fs/cgroup/pod/app/memory.max", "max\n");
  write("/sys/fs/cgroup/pod/memory.max", "5000\n");
  write("/sys/fs/cgroup/pod/memory.stat", "file 2000\nanon 1000\n");
  EXPECT_EQ(AvailableBytes(root), 4000);
  std::filesystem::remove_all(root);
}

absl::StatusOr<std::unique_ptr<ComputeBackend>> CreateWithIsa(const std::string& isa) {
  const char* set = std::getenv("NYBBLE_CPU_ISA");
  const std::string before = set != nullptr ? set : "";
  setenv("NYBBLE_CPU_ISA", isa.c_str(), 1);
  absl::StatusOr<std::unique_ptr<ComputeBackend>> backend = CreateBackend("cpu");
  setenv("NYBBLE_CPU_ISA", before.c_str(), 1);
  return backend;
}

TEST(CpuHost, TheEnvironmentForcesAnInstructionSet) {
  for (const Isa& isa : SupportedIsas()) {
    const std::string name(isa.name);
    ASSERT_OK_AND_ASSIGN(const auto backend, CreateWithIsa(name));
    EXPECT_THAT(backend->Describe().name, ::testing::HasSubstr(name));
    EXPECT_THAT(backend->FindExtension<KernelControl>()->KernelNames(),
                ::testing::Each(::testing::StartsWith(name + "/")));
  }
  EXPECT_THAT(CreateWithIsa("mmx"),
              StatusIs(absl::StatusCode::kUnavailable, "NYBBLE_CPU_ISA", "mmx", "scalar"));
}

TEST(CpuCapture, TakesOnlyHostMemoryWithinALivePinnedBuffer) {
  ASSERT_OK_AND_ASSIGN(const auto backend, CreateBackend("cpu"));
  ASSERT_OK_AND_ASSIGN(const Buffer device, backend->Allocate(128));
  ASSERT_OK_AND_ASSIGN(Buffer pinned, backend->Allocate(64, MemoryKind::kPinned));
  ASSERT_OK_AND_ASSIGN(Stream stream, backend->CreateStream());
  const auto upload = [&](std::span<const std::byte> from) {
    return stream.Run(Upload{.from = from, .to = device.data()});
  };
  const auto refused = StatusIs(absl::StatusCode::kFailedPrecondition, "pinned");
  const std::span<const std::byte> bytes = pinned.bytes();
  ASSERT_OK(stream.BeginCapture());
  EXPECT_OK(upload(bytes));
  EXPECT_OK(upload(bytes.last(1)));
  EXPECT_THAT(upload({bytes.data() + 1, bytes.size()}), refused);
  EXPECT_THAT(upload(device.bytes().last(8)), refused);
  pinned = {};
  EXPECT_THAT(upload(bytes), refused);
}

TEST(CpuReadProbe, RefusesAnotherBackendsStream) {
  ASSERT_OK_AND_ASSIGN(const auto backend, CreateBackend("cpu"));
  ASSERT_OK_AND_ASSIGN(const auto other, CreateBackend("cpu"));
  ASSERT_OK_AND_ASSIGN(Stream stream, backend->CreateStream());
  ASSERT_OK_AND_ASSIGN(const Buffer buffer, backend->Allocate(1'000'003));
  EXPECT_OK(backend->FindExtension<ReadProbe>()->Read(stream, buffer.bytes()));
  EXPECT_THAT(other->FindExtension<ReadProbe>()->Read(stream, buffer.bytes()),
              StatusIs(absl::StatusCode::kInvalidArgument, "another backend"));
}

}  // namespace
}  // namespace nybble::cpu
