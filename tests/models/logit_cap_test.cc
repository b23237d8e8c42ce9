#include "models/engine/logit_cap.h"

#include <gtest/gtest.h>

#include <cmath>
#include <span>
#include <vector>

#include "tests/formats/every_backend.h"
#include "tests/support/status_matchers.h"

namespace nybble::testing {
namespace {

class LogitCaps : public OnEveryBackend {};

TEST_P(LogitCaps, AreTanhForTheDrawsThatNeedItAndHideNoInfinity) {
  constexpr int kRows = 40;
  constexpr int kGreedyRow = 3;
  const std::vector<float> row = {-3e38F, -200, -30, -1e-3F, 0, 0.5F, 17, 3e38F, INFINITY, NAN};
  std::vector<float> values;
  for (int i = 0; i < kRows; ++i) values.insert(values.end(), row.begin(), row.end());
  std::vector<models::Draw> draws(kRows, {.settings = {.temperature = 1}});
  draws[kGreedyRow] = {};

  const std::span bytes = std::as_writable_bytes(std::span(values));
  ASSERT_OK_AND_ASSIGN(const Buffer logits, backend_->Allocate(std::ssize(bytes)));
  models::LogitCap cap;
  ASSERT_OK_AND_ASSIGN(Stream stream, backend_->CreateStream());
  ASSERT_OK(cap.Prepare(*backend_, stream, 30, std::ssize(row)));
  ASSERT_OK(stream.Run(Upload{bytes, logits.data()}));
  ASSERT_OK(cap.Queue(stream, draws, logits.View(DType::kF32, kRows, std::ssize(row))));
  ASSERT_OK(stream.Run(Download{logits.data(), bytes}));
  ASSERT_OK(stream.Synchronize());
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double given = row[i % row.size()];
    const double expected = i / row.size() == kGreedyRow ? given : 30 * std::tanh(given / 30);
    if (std::isfinite(given)) {
      EXPECT_NEAR(values[i], expected, 1e-4) << i;
    } else {
      EXPECT_FALSE(std::isfinite(values[i])) << i;
    }
  }
}

INSTANTIATE_ON_EVERY_BACKEND(LogitCaps);

}  // namespace
}  // namespace nybble::testing
