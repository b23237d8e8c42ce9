// The pool of threads, and that results do not depend on it.

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <poll.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <csignal>
#include <functional>
#include <thread>

#include "absl/base/config.h"
#include "backends/cpu/thread_pool.h"
#include "nybble/layers.h"
#include "nybble/registry.h"
#include "nybble/testing/random_weights.h"
#include "tests/backends/cpu/products.h"
#include "tests/support/status_matchers.h"

namespace nybble::cpu {
namespace {

using ::nybble::testing::RandomFloats;
using ::nybble::testing::RandomWeights;
using ::nybble::testing::StatusIs;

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

TEST(CpuThreads, ProductsKeepToTheStackThatTheManualAllows) {
#if defined(ABSL_HAVE_ADDRESS_SANITIZER) || defined(ABSL_HAVE_THREAD_SANITIZER)
  GTEST_SKIP() << "a sanitizer enlarges the frames";
#endif
  ASSERT_OK_AND_ASSIGN(const auto backend, CreateBackend("cpu", {.threads = 1}));
  for (const Format format : {Format::kQ6_K, Format::kF16, Format::kF8_E4M3}) {
    for (const int rows : {9, 150}) {
      const std::int64_t used =
          StackUsedBy([&] { EXPECT_OK(LargeProduct(*backend, format, rows).status()); });
      EXPECT_GT(used, 16 << 10) << "the work did not run on that stack";
      EXPECT_LT(used, 80 << 10) << FormatName(format) << ", rows: " << rows;
    }
  }
}

TEST(CpuThreads, RefuseAnAbsurdCount) {
  EXPECT_THAT(CreateBackend("cpu", {.threads = 100000}),
              StatusIs(absl::StatusCode::kInvalidArgument, "100000"));
}

}  // namespace
}  // namespace nybble::cpu
