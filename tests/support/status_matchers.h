// Assertions on absl::Status and absl::StatusOr.

#ifndef NYBBLE_TESTS_SUPPORT_STATUS_MATCHERS_H_
#define NYBBLE_TESTS_SUPPORT_STATUS_MATCHERS_H_

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <ostream>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/status.h"

namespace nybble::testing {

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

inline ::testing::AssertionResult Succeeded(const absl::Status& status) {
  return status.ok() ? ::testing::AssertionSuccess() : ::testing::AssertionFailure() << status;
}

class StatusMatcher {
 public:
  using is_gtest_matcher = void;

  StatusMatcher(absl::StatusCode code, std::vector<std::string> parts)
      : code_(code), parts_(std::move(parts)) {}

  template <typename T>
  bool MatchAndExplain(const T& result, std::ostream* out) const {
    const absl::Status status = StatusOf(result);
    if (out != nullptr) *out << "whose status is " << status;
    const std::string message(status.message());
    for (const std::string& part : parts_) {
      if (message.find(part) == std::string::npos) return false;
    }
    return status.code() == code_;
  }
  void DescribeTo(std::ostream* out) const {
    *out << "is " << code_;
    for (const std::string& part : parts_) *out << ", naming \"" << part << '"';
  }
  void DescribeNegationTo(std::ostream* out) const { DescribeTo(&(*out << "never ")); }

 private:
  absl::StatusCode code_;
  std::vector<std::string> parts_;
};

// Matches a Status or StatusOr with `code`, whose message contains every one of `parts`:
// `EXPECT_THAT(result, StatusIs(absl::StatusCode::kNotFound, "ffn"))`.
template <typename... Parts>
StatusMatcher StatusIs(absl::StatusCode code, const Parts&... parts) {
  return {code, {std::string(parts)...}};
}

}  // namespace nybble::testing

#define EXPECT_OK(result) \
  EXPECT_TRUE(::nybble::testing::Succeeded(::nybble::testing::StatusOf(result)))
#define ASSERT_OK(result) \
  ASSERT_TRUE(::nybble::testing::Succeeded(::nybble::testing::StatusOf(result)))

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define ASSERT_OK_AND_ASSIGN(target, expression)             \
  auto NYBBLE_JOIN(nybble_result_, __LINE__) = (expression); \
  ASSERT_OK(NYBBLE_JOIN(nybble_result_, __LINE__));          \
  target = *std::move(NYBBLE_JOIN(nybble_result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

#endif  // NYBBLE_TESTS_SUPPORT_STATUS_MATCHERS_H_
