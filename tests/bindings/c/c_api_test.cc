// The C API's own rules. tests/compatibility/c_client.c calls all of it from C.

// Padding would make a struct's size ambiguous between releases.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"
#include "nybble/c_api.h"
#pragma GCC diagnostic pop

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cstddef>
#include <cstdlib>
#include <limits>
#include <map>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "nybble/nybble.h"
#include "nybble/testing/mock_control.h"
#include "tests/bindings/c/take_status.h"
#include "tests/support/status_matchers.h"

namespace nybble::testing {
namespace {

using ::testing::ElementsAre;
using enum absl::StatusCode;

template <typename Enum>
std::vector<int> Numbers(std::initializer_list<Enum> values) {
  std::vector<int> numbers;
  for (const Enum value : values) numbers.push_back(static_cast<int>(value));
  return numbers;
}

TEST(CApi, ConstantsAreThoseOfCpp) {
  EXPECT_THAT(
      Numbers({kOk, kCancelled, kInvalidArgument, kNotFound, kResourceExhausted,
               kFailedPrecondition, kUnimplemented, kInternal, kUnavailable, kDataLoss}),
      ElementsAre(NYBBLE_OK, NYBBLE_CANCELLED, NYBBLE_INVALID_ARGUMENT, NYBBLE_NOT_FOUND,
                  NYBBLE_RESOURCE_EXHAUSTED, NYBBLE_FAILED_PRECONDITION, NYBBLE_UNIMPLEMENTED,
                  NYBBLE_INTERNAL, NYBBLE_UNAVAILABLE, NYBBLE_DATA_LOSS));
  EXPECT_THAT(Numbers({DType::kF32, DType::kF16, DType::kBF16, DType::kI32, DType::kU8}),
              ElementsAre(NYBBLE_F32, NYBBLE_F16, NYBBLE_BF16, NYBBLE_I32, NYBBLE_U8));
  EXPECT_THAT(Numbers({Zeros::kNone, Zeros::kInteger, Zeros::kReal}),
              ElementsAre(NYBBLE_ZEROS_NONE, NYBBLE_ZEROS_INTEGER, NYBBLE_ZEROS_REAL));
  EXPECT_THAT(Numbers({Activation::kNone, Activation::kRelu, Activation::kSilu, Activation::kGelu,
                       Activation::kGeluTanh}),
              ElementsAre(NYBBLE_ACTIVATION_NONE, NYBBLE_ACTIVATION_RELU, NYBBLE_ACTIVATION_SILU,
                          NYBBLE_ACTIVATION_GELU, NYBBLE_ACTIVATION_GELU_TANH));
  EXPECT_EQ(NYBBLE_ALIGNMENT, Buffer::kAlignment);

#define NAMED(name) {#name, NYBBLE_FORMAT_##name}
  const std::map<std::string_view, int> in_c = {
      NAMED(F32),    NAMED(F16),    NAMED(Q4_0),    NAMED(Q4_1),   NAMED(Q5_0),  NAMED(Q5_1),
      NAMED(Q8_0),   NAMED(Q2_K),   NAMED(Q3_K),    NAMED(Q4_K),   NAMED(Q5_K),  NAMED(Q6_K),
      NAMED(IQ4_NL), NAMED(IQ4_XS), NAMED(BF16),    NAMED(MXFP4),  NAMED(INT4),  NAMED(INT8),
      NAMED(IQ1_S),  NAMED(IQ1_M),  NAMED(IQ2_XXS), NAMED(IQ2_XS), NAMED(IQ2_S), NAMED(IQ3_XXS),
      NAMED(IQ3_S),  NAMED(TQ1_0),  NAMED(TQ2_0),   NAMED(Q1_0),   NAMED(Q2_0),  NAMED(NVFP4),
      NAMED(F8_E4M3)};
  std::map<std::string_view, int> in_cpp;
  for (const Format format : AllFormats()) in_cpp[FormatName(format)] = static_cast<int>(format);
  EXPECT_EQ(in_c, in_cpp);
}

TEST(CApi, NullIsRefusedByNameOrIgnored) {
  NybbleBackend* backend = nullptr;
  EXPECT_THAT(Take(nybble_backend_create(nullptr, nullptr, &backend)),
              StatusIs(kInvalidArgument, "name is null"));
  EXPECT_THAT(Take(nybble_backend_create("cpu", nullptr, nullptr)),
              StatusIs(kInvalidArgument, "backend is null"));
  EXPECT_THAT(Take(nybble_stream_synchronize(nullptr)), StatusIs(kInvalidArgument, "stream"));
  EXPECT_EQ(backend, nullptr);
  EXPECT_EQ(nybble_model_tensor_count(nullptr), 0U);
  EXPECT_EQ(nybble_has_weights(nullptr, "w"), 0);
  EXPECT_EQ(nybble_buffer_data(nullptr), nullptr);
  nybble_clear_weights(nullptr);
  nybble_backend_destroy(nullptr);
}

TEST(CApi, ListsWhyABackendIsUnavailable) {
  NybbleDeviceList* list = nullptr;
  ASSERT_OK(Take(nybble_device_list_create(&list)));
  std::size_t index = 0;
  NybbleDeviceInfo info = {.struct_size = sizeof(info)};
  for (const BackendInfo& backend : ListBackends()) {
    ASSERT_OK(Take(nybble_device_list_get(list, index, &info)));
    EXPECT_EQ(info.backend, backend.name);
    EXPECT_EQ(info.unavailable != nullptr ? info.unavailable : "", backend.status.message());
    index += std::max<std::size_t>(backend.devices.size(), 1);
  }
  EXPECT_EQ(nybble_device_list_size(list), index);
  EXPECT_THAT(Take(nybble_device_list_get(list, index, &info)), StatusIs(kInvalidArgument));
  nybble_device_list_destroy(list);
}

MockControl* mock = nullptr;  // Of the last "watched" backend.

// A mock device behind the C API, with the identity matrix of 2 x 2 as its weights.
class CApiOnMock : public ::testing::Test {
 protected:
  static void SetUpTestSuite() {
    const auto create = [](int, const BackendOptions&) {
      auto backend = CreateBackend("mock");
      mock = (*backend)->FindExtension<MockControl>();
      return backend;
    };
    RegisterBackend("watched", {.create = create}).IgnoreError();
  }

  void SetUp() override {
    ASSERT_OK(Take(nybble_backend_create("watched", nullptr, &backend_)));
    ASSERT_OK(Take(nybble_stream_create(backend_, &stream_)));
    const float identity[] = {1, 0, 0, 1};
    const NybbleWeightsInfo info = {.struct_size = sizeof(info), .outputs = 2, .inputs = 2};
    NybbleSource* source = nullptr;
    ASSERT_OK(Take(nybble_source_borrow(&info, identity, sizeof(identity), nullptr, &source)));
    ASSERT_OK(Take(nybble_weights_pack(backend_, source, &weights_)));
    nybble_source_destroy(source);
    product_ = Product(1);
    Upload({3, 4});
  }

  void TearDown() override {
    nybble_stream_destroy(stream_);
    nybble_weights_destroy(weights_);
    for (NybbleBuffer* buffer : buffers_) nybble_buffer_destroy(buffer);
    EXPECT_THAT(mock->Mistakes(), ::testing::IsEmpty());
    EXPECT_EQ(mock->Memory().live_bytes, 0);
    nybble_backend_destroy(backend_);
  }

  NybbleTensor Floats(std::int64_t rows, std::int64_t columns) {
    EXPECT_OK(Take(nybble_buffer_create(backend_, rows * columns * sizeof(float),
                                        NYBBLE_MEMORY_DEVICE, &buffers_.emplace_back())));
    return {.data = nybble_buffer_data(buffers_.back()), .rows = rows, .columns = columns};
  }

  NybbleLinear Product(std::int64_t rows) {
    return {sizeof(NybbleLinear), NYBBLE_OP_LINEAR, weights_, Floats(rows, 2), Floats(rows, 2)};
  }

  template <typename Struct>
  absl::Status Run(const Struct& operation) {
    return Take(nybble_stream_run(stream_, &operation));
  }

  void Upload(std::array<float, 2> x) {
    EXPECT_OK(Run(NybbleTransfer{sizeof(NybbleTransfer), NYBBLE_OP_UPLOAD, x.data(),
                                 product_.x.data, sizeof(x)}));
  }

  std::vector<float> Download(const NybbleTensor& y) {
    std::vector<float> values(y.rows * y.columns);
    EXPECT_OK(Run(NybbleTransfer{sizeof(NybbleTransfer), NYBBLE_OP_DOWNLOAD, y.data, values.data(),
                                 values.size() * sizeof(float)}));
    EXPECT_OK(Take(nybble_stream_synchronize(stream_)));
    return values;
  }

  NybbleBackend* backend_ = nullptr;
  NybbleStream* stream_ = nullptr;
  NybbleWeights* weights_ = nullptr;
  std::vector<NybbleBuffer*> buffers_;
  NybbleLinear product_ = {};
};

TEST_F(CApiOnMock, RunsADeltaNet) {
  const auto filled = [&](std::int64_t rows, std::int64_t columns, double value) {
    const NybbleTensor tensor = Floats(rows, columns);
    EXPECT_OK(Run(NybbleFill{sizeof(NybbleFill), NYBBLE_OP_FILL, tensor, value}));
    return tensor;
  };
  const auto ids = [&](std::vector<std::int32_t> values) {
    NybbleTensor tensor = Floats(1, std::ssize(values));
    tensor.dtype = NYBBLE_I32;
    EXPECT_OK(Run(NybbleTransfer{sizeof(NybbleTransfer), NYBBLE_OP_UPLOAD, values.data(),
                                 tensor.data, values.size() * sizeof(std::int32_t)}));
    return tensor;
  };
  const NybbleTensor x = Floats(1, 8);
  const NybbleTensor y = Floats(1, 8);
  const NybbleTensor zero = filled(1, 1, 0);
  ASSERT_OK(Run(NybbleCausalConvolution{
      sizeof(NybbleCausalConvolution), NYBBLE_OP_CAUSAL_CONVOLUTION, filled(1, 8, 1),
      filled(2, 8, 2), x, ids({0, 1}), ids({1}), ids({0}), filled(2, 8, 3)}));
  EXPECT_THAT(Download(x), ::testing::Each(8));
  ASSERT_OK(Run(NybbleGatedDeltaRule{sizeof(NybbleGatedDeltaRule), NYBBLE_OP_GATED_DELTA_RULE, x, x,
                                     x, zero, zero, zero, zero, y, ids({0, 1}), ids({-1}), ids({0}),
                                     Floats(1, 64), 8}));
  ASSERT_OK(Run(NybbleSigmoidGate{sizeof(NybbleSigmoidGate), NYBBLE_OP_SIGMOID_GATE, zero, y, y}));
  EXPECT_THAT(Download(y),
              ::testing::Each(::testing::FloatNear(0.707107F, 1e-5F)));  // 8 / 2 / sqrt(8) / 2
  ASSERT_OK(
      Run(NybbleClampedGate{sizeof(NybbleClampedGate), NYBBLE_OP_CLAMPED_GATE, y, y, y, 0.5}));
  EXPECT_THAT(Download(y),
              ::testing::Each(::testing::FloatNear(0.525583F, 1e-5F)));  // 0.75 * sigmoid(0.851)
}

TEST_F(CApiOnMock, AnEarlierReleasesStructTakesTheDefaults) {
  product_.struct_size = offsetof(NybbleLinear, norm_weight);
  product_.activation = -1;  // Past its end, so never read.
  ASSERT_OK(Run(product_));
  EXPECT_THAT(Download(product_.y), ElementsAre(3, 4));

  NybbleWeightsInfo info = {.struct_size = offsetof(NybbleWeightsInfo, inputs), .inputs = -7};
  ASSERT_OK(Take(nybble_weights_info(weights_, &info)));
  EXPECT_EQ(info.outputs, 2);
  EXPECT_EQ(info.inputs, -7);
}

template <typename Struct>
struct Later {
  Struct known;
  std::int64_t added;
};

TEST_F(CApiOnMock, ALaterReleasesFieldIsRefusedOnlyIfItIsSet) {
  Later<NybbleLinear> later = {product_, 0};
  later.known.struct_size = sizeof(later);
  EXPECT_OK(Run(later));
  later.added = 1;
  EXPECT_THAT(Run(later), StatusIs(kUnimplemented, "at byte"));

  Later<NybbleWeightsInfo> info = {{.struct_size = sizeof(info)}, 5};
  ASSERT_OK(Take(nybble_weights_info(weights_, &info.known)));
  EXPECT_EQ(info.known.struct_size, sizeof(info));
  EXPECT_EQ(info.added, 0);

  const Later<NybbleProjection> projections[] = {
      {{sizeof(projections[0]), weights_, Floats(1, 2)}},
      {{sizeof(projections[0]), weights_, Floats(1, 2)}}};
  ASSERT_OK(Run(NybbleMultiLinear{sizeof(NybbleMultiLinear), NYBBLE_OP_MULTI_LINEAR, product_.x,
                                  &projections[0].known, 2}));
  EXPECT_THAT(Download(projections[1].known.y), ElementsAre(3, 4));
}

TEST_F(CApiOnMock, BadFieldsAreRefusedByName) {
  const auto with = [&](auto NybbleLinear::* field, auto value) {
    NybbleLinear changed = product_;
    changed.*field = value;
    return Run(changed);
  };
  for (const std::size_t size : {0, 12, 1 << 20}) {
    EXPECT_THAT(with(&NybbleLinear::struct_size, size), StatusIs(kInvalidArgument, "struct_size"));
  }
  EXPECT_THAT(with(&NybbleLinear::kind, 0), StatusIs(kInvalidArgument, "kind"));
  EXPECT_THAT(with(&NybbleLinear::kind, 999), StatusIs(kUnimplemented, "999"));
  EXPECT_THAT(with(&NybbleLinear::weights, nullptr), StatusIs(kInvalidArgument, "empty"));
  // 256 would be no activation if it were cut to a byte.
  for (const std::int64_t activation : {-1, 99, 256}) {
    EXPECT_THAT(with(&NybbleLinear::activation, activation),
                StatusIs(kInvalidArgument, "activation", std::to_string(activation)));
  }
  EXPECT_THAT(with(&NybbleLinear::bias, NybbleTensor{.rows = 1, .columns = 2}),
              StatusIs(kInvalidArgument, "bias", "null"));
  EXPECT_THAT(with(&NybbleLinear::x, NybbleTensor{product_.x.data, 256, 1, 2}),
              StatusIs(kInvalidArgument, "dtype"));
}

TEST_F(CApiOnMock, SizesCannotOverflow) {
  float c = 5;
  constexpr std::int64_t kHuge = std::int64_t{1} << 40;
  EXPECT_THAT(Take(nybble_matmul(backend_, &c, &c, kHuge, kHuge, 1, &c)),
              StatusIs(kInvalidArgument, "a cannot be"));
  EXPECT_THAT(Take(nybble_matmul(backend_, &c, &c, -1, 1, 1, &c)), StatusIs(kInvalidArgument));
  EXPECT_THAT(Take(nybble_matmul(backend_, &c, &c, 1, 1, 1, nullptr)),
              StatusIs(kInvalidArgument, "c is null"));
  EXPECT_THAT(Take(nybble_load_weights(backend_, "w", &c, std::numeric_limits<std::size_t>::max())),
              StatusIs(kInvalidArgument, "more than any memory"));
  EXPECT_EQ(c, 5);
}

TEST_F(CApiOnMock, NoExceptionReachesC) {
  mock->Intercept([](const Operation&) -> absl::Status { throw std::runtime_error("no"); });
  EXPECT_THAT(Run(product_), StatusIs(kInternal, "exception"));
}

TEST_F(CApiOnMock, AProductWorksAfterScratchRanOut) {
  const NybbleLinear large = Product(4096);
  mock->SetMemoryLimit(mock->Memory().live_bytes + 1024);
  EXPECT_THAT(Run(large), StatusIs(kResourceExhausted, "scratch"));
  ASSERT_OK(Run(product_));
  EXPECT_THAT(Download(product_.y), ElementsAre(3, 4));
}

// With the identity for every matrix, it adds relu(x) * x to y. One expert takes all the weight.
TEST_F(CApiOnMock, RunsWholeLayers) {
  Upload({3, -4});
  for (const NybbleWeights* router : std::array<NybbleWeights*, 2>{nullptr, weights_}) {
    NybbleFeedForward layer = {
        sizeof(layer),         weights_, weights_, weights_, product_.x, product_.y,
        NYBBLE_ACTIVATION_RELU};
    if (router != nullptr) {
      layer.router = router;
      layer.expert_places = Floats(1, 2);
      layer.expert_places.dtype = NYBBLE_I32;
      ASSERT_OK(Run(NybbleFill{sizeof(NybbleFill), NYBBLE_OP_FILL, layer.expert_places, 0}));
      layer.accumulate = 1;
    }
    std::size_t size = 0;
    ASSERT_OK(Take(nybble_layer_workspace_bytes(&layer, &size)));
    void* workspace = Floats(1, static_cast<std::int64_t>(size)).data;
    ASSERT_OK(Take(nybble_stream_reserve_layer(stream_, &layer, workspace, size)));
    EXPECT_THAT(Take(nybble_stream_run_layer(stream_, &layer, workspace, size - 1)),
                StatusIs(kInvalidArgument, "workspace"));
    ASSERT_OK(Take(nybble_stream_run_layer(stream_, &layer, workspace, size)));
    EXPECT_THAT(Download(product_.y), ElementsAre(router != nullptr ? 18 : 9, 0));
    layer.router = nullptr;
    layer.top = 2;
    EXPECT_THAT(Take(nybble_layer_workspace_bytes(&layer, &size)),
                StatusIs(kInvalidArgument, "need a router"));
  }
}

TEST_F(CApiOnMock, ConstantWeightsAreTheSameMatrix) {
  NybbleWeights* constant = nullptr;
  ASSERT_OK(Take(nybble_weights_as_constant(weights_, &constant)));
  product_.weights = constant;
  ASSERT_OK(Run(product_));
  EXPECT_THAT(Download(product_.y), ElementsAre(3, 4));
  nybble_weights_destroy(constant);
}

TEST_F(CApiOnMock, TwoUploadsToOneBufferGiveTwoResults) {
  const NybbleTensor first = product_.y;
  ASSERT_OK(Run(product_));
  Upload({5, 6});
  product_.y = Floats(1, 2);
  ASSERT_OK(Run(product_));
  EXPECT_THAT(Download(first), ElementsAre(3, 4));
  EXPECT_THAT(Download(product_.y), ElementsAre(5, 6));
}

TEST_F(CApiOnMock, AProductJoinsTheApplicationsCaptureWhileAnotherThreadWorks) {
  NybbleStream* adopted = nullptr;
  NybbleGraph* graph = nullptr;
  ASSERT_OK(Take(nybble_stream_adopt(backend_, nybble_stream_native_handle(stream_), &adopted)));
  ASSERT_OK(Take(nybble_stream_reserve(adopted, &product_)));
  ASSERT_OK(Take(nybble_stream_begin_capture(stream_)));
  ASSERT_OK(Take(nybble_stream_run(adopted, &product_)));
  std::thread([&] {
    float value = 3;
    EXPECT_OK(Take(nybble_matmul(backend_, &value, &value, 1, 1, 1, &value)));
    EXPECT_EQ(value, 9);
  }).join();
  ASSERT_OK(Take(nybble_stream_end_capture(stream_, &graph)));
  Upload({7, 8});
  ASSERT_OK(Take(nybble_stream_replay(stream_, graph)));
  EXPECT_THAT(Download(product_.y), ElementsAre(7, 8));
  nybble_graph_destroy(graph);
  nybble_stream_destroy(adopted);
}

TEST_F(CApiOnMock, ReadsWhatTheCheckpointsOwnProjectsRead) {
  const std::string fixtures = std::getenv("NYBBLE_TEST_FIXTURES");
  for (const auto& [path, name] : std::vector<std::pair<std::string, std::string>>{
           {"/types.gguf", "Q4_K"}, {"/autogptq", "act_order"}, {"/awq", "layer"}}) {
    SCOPED_TRACE(path);
    NybbleModel* model = nullptr;
    NybbleWeights* weights = nullptr;
    NybbleSource* source = nullptr;
    NybbleWeightsInfo info = {.struct_size = sizeof(info)};
    ASSERT_OK(Take(nybble_model_open((fixtures + path).c_str(), &model)));
    ASSERT_OK(Take(nybble_load_model(backend_, model, nullptr)));
    ASSERT_OK(Take(nybble_weights_find(backend_, name.c_str(), &weights)));
    ASSERT_OK(Take(nybble_weights_info(weights, &info)));
    ASSERT_OK(Take(nybble_source_from_model(model, (name + ".expected").c_str(), &source)));
    std::vector<float> expected(info.outputs * info.inputs);
    ASSERT_OK(Take(nybble_source_decode(source, 0, expected.data(), expected.size())));

    const NybbleDequantize decode = {sizeof(decode), NYBBLE_OP_DEQUANTIZE, weights,
                                     Floats(info.outputs, info.inputs)};
    ASSERT_OK(Run(decode));
    EXPECT_EQ(Download(decode.y), expected);
    nybble_source_destroy(source);
    nybble_weights_destroy(weights);
    nybble_model_destroy(model);
    nybble_clear_weights(backend_);
  }
}

}  // namespace
}  // namespace nybble::testing
