// Order, events, scratch, graphs and lifetimes.

#include <array>
#include <thread>
#include <vector>

#include "nybble/testing/random_weights.h"
#include "tests/conformance/product.h"

namespace nybble::testing::conformance {
namespace {

using ::testing::Each;
using ::testing::IsNan;

// Many rows of f32, which most backends convert into scratch.
Product ProductWithScratch(Harness& harness, std::int64_t rows = 40) {
  return {
      harness, MakeWeights(harness, kQ4K.Shape(32, 512)), {.rows = rows, .x_type = DType::kF32}};
}

Graph Capture(Stream& stream, const Operation& operation) {
  Must(stream.Reserve(operation));
  Must(stream.BeginCapture());
  Must(stream.Run(operation));
  return Must(stream.EndCapture());
}

CONFORMANCE_TEST(Streams, UploadsToOneBufferKeepTheirOrder) {
  const TestWeights weights = MakeWeights(harness, kQ4K.Shape(32, 256));
  for (const std::int64_t rows : {1, 40}) {
    Product a(harness, weights, {.rows = rows, .seed = 1});
    Product b(harness, weights, {.rows = rows, .seed = 2});
    Tensor x(harness, DType::kF16, rows, 256);
    const std::vector<std::byte> a_bytes = a.x().ReadBytes();
    const std::vector<std::byte> b_bytes = b.x().ReadBytes();
    std::vector<std::byte> host;
    for (const auto& [product, bytes] : {std::pair{&a, &a_bytes}, {&b, &b_bytes}}) {
      // Memory that is not pinned may change as soon as `Run` returns.
      host = *bytes;
      Must(harness.stream().Run(Upload{.from = host, .to = x.view().data}));
      Must(harness.stream().Run(
          Linear{.weights = weights.packed, .x = x.view(), .y = product->y().view()}));
    }
    a.ExpectRight();
    b.ExpectRight();
  }
}

CONFORMANCE_TEST(Streams, EveryKindOfWaitFinishesTheWork) {
  Tensor device(harness, DType::kF32, 1, 100);
  std::vector<float> host(100);
  const auto queue = [&](Stream& stream, float value) {
    Must(stream.Run(Fill{.to = device.view(), .value = value}));
    Must(stream.Run(
        Download{.from = device.view().data, .to = std::as_writable_bytes(std::span(host))}));
  };
  queue(harness.stream(), 1);
  Must(harness.backend().Synchronize());
  EXPECT_THAT(host, Each(1));
  {
    Stream destroyed = Must(harness.backend().CreateStream());
    queue(destroyed, 2);
  }
  EXPECT_THAT(host, Each(2));
  queue(harness.stream(), 3);
  const absl::StatusOr<Event> event = harness.stream().Record();
  if (!event.ok()) Must(harness.stream().Synchronize());
  Must(Must(event).Synchronize());
  EXPECT_THAT(host, Each(3));
}

// Nothing waits between the write and the product, and the write is long enough to be overtaken.
CONFORMANCE_TEST(Streams, AProductFollowsAWriteOfItsBorrowedWeights) {
  ComputeBackend& backend = harness.backend();
  const WeightsInfo info = kQ4K.Shape(harness.target().large_cases ? 4096 : 32, 2048);
  const std::int64_t bytes = Must(backend.PackedLayoutOf(info)).total_bytes;
  const Buffer versions[] = {Must(backend.Allocate(bytes)), Must(backend.Allocate(bytes))};
  const Buffer lent = Must(backend.Allocate(bytes));
  for (const int i : {0, 1}) {
    Must(backend.PackInto(Must(RandomWeights(info, {.seed = i + 1U})), versions[i].bytes()));
  }
  Must(backend.PackInto(Must(RandomWeights(info)), lent.bytes()));
  // Rows with a stride, so that a kernel copies them.
  const auto halves = [&](const Buffer& buffer) { return buffer.View(DType::kU8, bytes / 2, 2); };
  for (const int rows : {1, 16}) {
    Tensor x(harness, DType::kF16, rows, info.inputs), y(harness, DType::kF32, rows, info.outputs);
    x.WriteRandom(1);
    const auto product_of = [&](const Buffer& packed) {
      return Linear{Must(backend.BorrowPacked(info, packed.bytes())), x.view(), y.view()};
    };
    const Linear product = product_of(lent);
    for (int turn = 1; turn <= 4; ++turn) {
      const Buffer& version = versions[turn % 2];
      Must(harness.stream().Run(product_of(version)));
      const std::vector<float> expected = y.Read();
      for (const int column : {0, 1}) {
        Must(harness.stream().Run(
            Copy{halves(version).Columns(column, 1), halves(lent).Columns(column, 1)}));
      }
      Must(harness.stream().Run(product));
      ASSERT_TRUE(SameValues(y.Read(), expected)) << rows << " rows";
    }
  }
}

CONFORMANCE_TEST(Streams, AFailureOutlivesItsStream) {
  const Tensor ids = Tensor::OfIds(harness, std::array{32});
  const Tensor y(harness, DType::kF32, 1, 256);
  const Dequantize past_the_end = {.weights = MakeWeights(harness, kQ4K.Shape(32, 256)).packed,
                                   .y = y.view(),
                                   .rows = ids.view()};
  Must(Must(harness.backend().CreateStream()).Run(past_the_end));
  EXPECT_THAT(harness.backend().Synchronize(), StatusIs(Code::kInvalidArgument));
  EXPECT_OK(harness.backend().Synchronize());

  Stream stream = Must(harness.backend().CreateStream());
  Must(stream.Run(past_the_end));
  const Event event = Must(stream.Record());
  stream = {};
  EXPECT_THAT(event.Synchronize(), StatusIs(Code::kInvalidArgument));
}

CONFORMANCE_TEST(Events, OrderTwoStreams) {
  Product product = ProductWithScratch(harness);
  Tensor result(harness, DType::kF32, 40, 32);
  Stream producer = Must(harness.backend().CreateStream());
  Must(producer.Run(product.operation()));
  Must(harness.stream().Wait(Must(producer.Record())));
  Must(harness.stream().Run(Copy{.from = product.y().view(), .to = result.view()}));
  const std::vector<float> copied = result.Read();
  product.ExpectRight();
  EXPECT_TRUE(SameValues(copied, product.y().Read()));
}

CONFORMANCE_TEST(Events, MeasureTime) {
  Product product = ProductWithScratch(harness);
  const Event untimed = Must(harness.stream().Record());
  const Event start = Must(harness.stream().Record({.timed = true}));
  Must(harness.stream().Run(product.operation()));
  const Event end = Must(harness.stream().Record({.timed = true}));
  EXPECT_GT(Must(end.SecondsSince(start)), 0);
  EXPECT_THAT(end.SecondsSince(untimed), StatusIs(Code::kInvalidArgument));
}

// Whatever the scratch held before, and within its stated size.
CONFORMANCE_TEST(Scratch, TheApplicationCanLendIt) {
  const TestWeights weights = MakeWeights(harness, kActOrderGptq.Shape(33, 2100, 2));
  const TestWeights matrix = MakeWeights(harness, kQ4K.Shape(33, 2304));
  for (const std::int32_t rows : {1, 9, 70}) {
    Product dense(harness, matrix, {.rows = rows, .x_type = DType::kF32});
    Product grouped(harness, weights, {.rows = rows, .routing = Shuffled({2, rows}, rows)});
    harness.ForEachKernel([&] {
      for (Product* product : {&dense, &grouped}) {
        if (harness.ForcedKernelRefuses(product->operation())) continue;
        const std::int64_t size = Must(harness.backend().ScratchBytes(product->operation()));
        Tensor scratch(harness, DType::kU8, 1, size);
        const std::span bytes(static_cast<std::byte*>(scratch.view().data), size);
        product->y().Restore();
        Must(harness.stream().Run(product->operation(), bytes));
        product->ExpectRight();
        scratch.ReadBytes();
        if (size == 0) continue;
        EXPECT_THAT(harness.stream().Run(product->operation(), bytes.first(size - 1)),
                    StatusIs(Code::kInvalidArgument));
      }
    });
  }
}

CONFORMANCE_TEST(Scratch, GrowsUnderQueuedWork) {
  Product small = ProductWithScratch(harness, 33);
  Product large = ProductWithScratch(harness, 600);
  Must(harness.stream().Run(small.operation()));
  Must(harness.stream().Run(large.operation()));
  small.ExpectRight();
  large.ExpectRight();
}

CONFORMANCE_TEST(OutOfMemory, LeavesTheBackendWorking) {
  constexpr std::int64_t kPetabyte = std::int64_t{1} << 50;
  Product product = ProductWithScratch(harness);
  product.Check();
  EXPECT_THAT(harness.backend().Allocate(kPetabyte), StatusIs(Code::kResourceExhausted));
  EXPECT_THAT(harness.stream().Reserve(kPetabyte), StatusIs(Code::kResourceExhausted));
  product.Check();
}

// Every row of x is the same row, so that x costs no memory.
CONFORMANCE_TEST(OutOfMemory, InsideAProduct) {
  constexpr std::int64_t kRows = 1 << 22;
  constexpr std::int64_t kInputs = 1 << 19;
  const Buffer x = Must(harness.backend().Allocate(kInputs * sizeof(float)));
  const Buffer y = Must(harness.backend().Allocate(kRows * 2));
  const Linear huge = {.weights = MakeWeights(harness, kQ80.Shape(1, kInputs)).packed,
                       .x = {x.data(), DType::kF32, kRows, kInputs, /*row_stride=*/0},
                       .y = y.View(DType::kF16, kRows, 1)};
  if (Must(harness.backend().ScratchBytes(huge)) <= harness.backend().Describe().memory_bytes) {
    GTEST_SKIP() << "this backend's scratch does not outgrow its memory";
  }
  EXPECT_THAT(harness.stream().Run(huge), StatusIs(Code::kResourceExhausted));
  ProductWithScratch(harness).Check();
}

CONFORMANCE_TEST(Graphs, ReplayReadsNewInputsAndRouting) {
  const TestWeights matrix = MakeWeights(harness, kQ4K.Shape(33, 2304));
  const TestWeights experts = MakeWeights(harness, kQ4K.Shape(33, 256, 3));
  for (const std::int32_t rows : {2, 40}) {
    Product dense(harness, matrix, {.rows = rows, .x_type = DType::kF32});
    Product grouped(harness, experts, {.rows = rows, .routing = Shuffled({rows, 0, 1}, rows)});
    std::int32_t turn = 0;
    harness.ForEachKernel([&] {
      for (Product* product : {&dense, &grouped}) {
        if (harness.ForcedKernelRefuses(product->operation())) continue;
        product->y().Restore();
        const Graph graph = Capture(harness.stream(), product->operation());
        EXPECT_THAT(product->y().Read(), Each(IsNan())) << "capturing ran the product";
        Must(harness.stream().Replay(graph));
        product->ExpectRight();
        product->ChangeInput(++turn);
        if (product == &grouped) {
          product->ChangeRouting(Shuffled({turn % 3, rows - turn % 3, 1}, rows));
        }
        Must(harness.stream().Replay(graph));
        product->ExpectRight();
      }
    });
  }
}

CONFORMANCE_TEST(Graphs, HoldEveryOperation) {
  const TestWeights weights = MakeWeights(harness, kQ80.Shape(2, 32));
  const Buffer pinned = Must(harness.backend().Allocate(sizeof(float), MemoryKind::kPinned));
  float& number = *reinterpret_cast<float*>(pinned.data());
  Tensor a(harness, DType::kF32, 1, 1), b(harness, DType::kF32, 1, 1),
      c(harness, DType::kF32, 1, 1);
  Tensor decoded(harness, DType::kF32, 2, 32);
  const Gemm gemm = {.a = a.view(), .b = b.view(), .c = c.view()};
  Stream& stream = harness.stream();
  Must(stream.Reserve(gemm));
  Must(stream.BeginCapture());
  Must(stream.Run(Upload{.from = pinned.bytes(), .to = a.view().data}));
  Must(stream.Run(Fill{.to = b.view(), .value = 3}));
  Must(stream.Run(gemm));
  Must(stream.Run(Copy{.from = c.view(), .to = a.view()}));
  Must(stream.Run(Download{.from = a.view().data, .to = pinned.bytes()}));
  Must(stream.Run(HostFunction{
      .function = [](std::span<const TensorView> views) { ++*static_cast<float*>(views[0].data); },
      .views = {pinned.View(DType::kF32, 1, 1)}}));
  Must(stream.Run(Dequantize{.weights = weights.packed, .y = decoded.view()}));
  Graph graph = Must(stream.EndCapture());
  number = 2;
  Must(stream.Replay(graph));
  Must(stream.Replay(graph));
  graph = {};
  Must(stream.Synchronize());
  EXPECT_EQ(number, (2 * 3 + 1) * 3 + 1);
  std::vector<float> expected(64);
  Must(weights.source.DecodeRows(0, expected));
  EXPECT_TRUE(SameValues(decoded.Read(), expected));
}

CONFORMANCE_TEST(Graphs, RefusedCallsLeaveTheCaptureWhole) {
  Product product = ProductWithScratch(harness);
  Stream& stream = harness.stream();
  const WeightsSource source = Must(RandomWeights(kQ4K.Shape(16, 256)));
  const std::vector<float> floats = {1};
  const Graph empty = Capture(stream, Fill{});
  const auto not_now = StatusIs(Code::kFailedPrecondition);
  EXPECT_THAT(stream.EndCapture(), not_now);
  Must(stream.Reserve(product.operation()));
  Must(stream.BeginCapture());
  EXPECT_THAT(stream.BeginCapture(), not_now);
  EXPECT_THAT(stream.Synchronize(), not_now);
  EXPECT_THAT(stream.Record(), not_now);
  EXPECT_THAT(stream.Replay(empty), not_now);
  EXPECT_THAT(stream.Reserve(std::int64_t{1} << 29), not_now);
  EXPECT_THAT(harness.backend().Pack(source), not_now);
  EXPECT_THAT(harness.backend().LoadWeights("w", floats), not_now);
  EXPECT_THAT(harness.backend().Matmul(floats, floats, 1, 1, 1), not_now);
  std::array<std::byte, 4> not_pinned = {};
  EXPECT_THAT(stream.Run(Upload{.from = not_pinned, .to = product.x().view().data}), not_now);
  EXPECT_THAT(stream.Run(Download{.from = product.x().view().data, .to = not_pinned}), not_now);
  Must(stream.Run(product.operation()));
  Must(stream.Replay(Must(stream.EndCapture())));
  Must(stream.Replay(empty));
  product.ExpectRight();
}

// A second `Stream` plays the application, and lends its native handle.
CONFORMANCE_TEST(Graphs, InsideTheApplicationsCapture) {
  Stream& application = harness.stream();
  if (application.native_handle() == nullptr) GTEST_SKIP() << "streams have no native handle";
  Stream adopted = Must(harness.backend().CreateStream({.adopt = application.native_handle()}));
  EXPECT_EQ(adopted.native_handle(), application.native_handle());
  for (const std::int64_t rows : {1, 40}) {
    Product product = ProductWithScratch(harness, rows);
    Must(adopted.Reserve(product.operation()));
    Must(application.BeginCapture());
    Must(adopted.Run(product.operation()));
    EXPECT_THAT(adopted.Synchronize(), StatusIs(Code::kFailedPrecondition));
    const Graph graph = Must(application.EndCapture());
    // The captured scratch must outlast this.
    Must(adopted.Reserve(rows << 18));
    product.ChangeInput(7);
    Must(application.Replay(graph));
    const std::vector<float> replayed = product.y().Read();
    product.Check();
    EXPECT_TRUE(SameValues(replayed, product.y().Read()));
  }
}

CONFORMANCE_TEST(Threads, OneWorksWhileAnotherCaptures) {
  Product product = ProductWithScratch(harness);
  Must(harness.stream().Reserve(product.operation()));
  Must(harness.stream().BeginCapture());
  Must(harness.stream().Run(product.operation()));
  std::thread([&] {
    harness.Contain([&] {
      Harness other = harness.WithNewStream();
      ProductWithScratch(other).Check();
      Must(other.backend().LoadWeights("w", std::vector<float>{2}));
      EXPECT_THAT(Must(other.backend().MatmulCached("w", std::vector<float>{3}, 1, 1, 1)), Each(6));
      Must(other.backend().Synchronize());
    });
  }).join();
  Must(harness.stream().Replay(Must(harness.stream().EndCapture())));
  product.ExpectRight();
}

CONFORMANCE_TEST(Threads, ShareWeightsWithAStreamEach) {
  const TestWeights weights = MakeWeights(harness, kQ4K.Shape(64, 512));
  const auto work = [&](int thread) {
    Harness own = harness.WithNewStream();
    for (std::uint64_t round = 0; round < 8; ++round) {
      Product product(own, weights, {.rows = 1 + 13 * thread, .seed = round});
      Must(thread % 2 == 0 ? own.stream().Run(product.operation())
                           : own.stream().Replay(Capture(own.stream(), product.operation())));
      product.ExpectRight();
    }
  };
  std::vector<std::jthread> threads(4);
  for (int i = 0; i < std::ssize(threads); ++i) {
    threads[i] = std::jthread([&, i] { harness.Contain([&] { work(i); }); });
  }
}

// A product whose weights no handle holds once `queue` returns. Other weights then get the chance
// to take their memory.
void ExpectWeightsKeptAlive(Harness& harness, const std::function<void(const Linear&)>& queue,
                            const std::function<void()>& finish) {
  const TestWeights weights = MakeWeights(harness, kQ4K.Shape(32, 512));
  Product product(harness, weights, {.rows = 40, .x_type = DType::kF32});
  queue({.weights = Must(harness.backend().Pack(weights.source)),
         .x = product.x().view(),
         .y = product.y().view()});
  const TestWeights other = MakeWeights(harness, weights.source.info(), 100);
  finish();
  product.ExpectRight();
}

CONFORMANCE_TEST(Lifetimes, QueuedWorkKeepsItsWeights) {
  ExpectWeightsKeptAlive(
      harness, [&](const Linear& linear) { Must(harness.stream().Run(linear)); }, [] {});
}

CONFORMANCE_TEST(Lifetimes, GraphKeepsItsWeightsAndScratch) {
  Graph graph;
  ExpectWeightsKeptAlive(
      harness,
      [&](const Linear& linear) {
        Stream capturer = Must(harness.backend().CreateStream());
        graph = Capture(capturer, linear);
        Must(capturer.Reserve(1 << 22));
      },
      [&] { Must(harness.stream().Replay(std::exchange(graph, {}))); });
}

CONFORMANCE_TEST(Lifetimes, HandlesOutliveTheBackend) {
  Product product = ProductWithScratch(harness);
  product.Check();
  const std::vector<float> expected = product.y().Read();
  product.y().Restore();
  harness.DestroyBackend();
  Must(harness.stream().Run(product.operation()));
  EXPECT_TRUE(SameValues(product.y().Read(), expected));
}

CONFORMANCE_TEST(Lifetimes, AnyHandleCanBeTheLast) {
  for (int last = 0; last < 4; ++last) {
    std::unique_ptr<ComputeBackend> backend = Must(harness.target().create());
    Stream stream = Must(backend->CreateStream());
    Buffer buffer =
        Must(backend->Allocate(64, last % 2 == 0 ? MemoryKind::kDevice : MemoryKind::kPinned));
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(buffer.data()) % Buffer::kAlignment, 0U);
    Weights weights = Must(backend->Pack(Must(RandomWeights(kQ80.Shape(1, 32)))));
    Graph graph = Capture(stream, Fill{.to = buffer.View(DType::kF32, 1, 16)});
    Event event = Must(stream.Record());
    backend.reset();
    stream = {};
    EXPECT_OK(event.Synchronize());
    if (last != 0) buffer = {};
    if (last != 1) weights = {};
    if (last != 2) graph = {};
    if (last != 3) event = {};
  }
}

}  // namespace
}  // namespace nybble::testing::conformance
