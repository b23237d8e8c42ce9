// How a conformance test is declared, and what it runs on.

#ifndef NYBBLE_TESTS_CONFORMANCE_HARNESS_H_
#define NYBBLE_TESTS_CONFORMANCE_HARNESS_H_

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "nybble/compute_backend.h"
#include "nybble/testing/conformance.h"
#include "tests/conformance/test_formats.h"
#include "tests/support/status_matchers.h"

namespace nybble::testing::conformance {

using Code = absl::StatusCode;

// Ends the test unless the call succeeded. Unlike an ASSERT, it works inside any function.
void Must(const absl::Status& status, const char* file = __builtin_FILE(),
          int line = __builtin_LINE());
template <typename T>
T Must(absl::StatusOr<T> result, const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  Must(result.status(), file, line);
  return *std::move(result);
}

// A backend and one stream of it.
class Harness {
 public:
  Harness(const ConformanceTarget& target, std::shared_ptr<ComputeBackend> backend);

  const ConformanceTarget& target() const { return target_; }
  ComputeBackend& backend() { return *backend_; }
  Stream& stream() { return stream_; }

  Harness WithNewStream() { return {target_, backend_}; }
  void DestroyBackend() { backend_.reset(); }

  // Reports a failed `Must` inside `body`, which each new thread needs.
  void Contain(const std::function<void()>& body) const;

  // Calls `body` under the backend's own choice of kernel, and then with each kernel forced.
  void ForEachKernel(const std::function<void()>& body);
  const std::string& forced_kernel() const { return forced_kernel_; }
  // Whether a kernel is forced that cannot compute the product. The test's output then says so.
  bool ForcedKernelRefuses(const Operation& product);
  void ReportRefusals() const;

 private:
  const ConformanceTarget& target_;
  std::shared_ptr<ComputeBackend> backend_;
  Stream stream_;
  std::string forced_kernel_;
  std::map<std::string, int> offered_, refused_;  // Products, by kernel.
  absl::Status first_refusal_;
};

// Each call must be InvalidArgument, both to `Supports` and to `Run`.
template <typename Op>
void ExpectRefused(Harness& harness, const std::vector<Op>& calls) {
  for (std::size_t i = 0; i < calls.size(); ++i) {
    const auto refused = StatusIs(Code::kInvalidArgument);
    EXPECT_THAT(harness.backend().Supports(calls[i]), refused) << "call " << i;
    EXPECT_THAT(harness.stream().Run(calls[i]), refused) << "call " << i;
  }
}

struct Declaration {
  const char* group;
  const char* name;
  const char* file;
  int line;
  void (*body)(Harness&) = nullptr;
  void (*format_body)(Harness&, const TestFormat&) = nullptr;
};
bool Declare(const Declaration& declaration);

}  // namespace nybble::testing::conformance

// The body sees `Harness& harness`, on a new backend.
#define CONFORMANCE_TEST(group, name)                            \
  void group##name(Harness& harness);                            \
  [[maybe_unused]] const bool k##group##name =                   \
      Declare({#group, #name, __FILE__, __LINE__, group##name}); \
  void group##name(Harness& harness)

// One test for each of `TestFormats()`. The body also sees `const TestFormat& format`.
#define CONFORMANCE_FORMAT_TEST(group, name)                              \
  void group##name(Harness& harness, const TestFormat& format);           \
  [[maybe_unused]] const bool k##group##name =                            \
      Declare({#group, #name, __FILE__, __LINE__, nullptr, group##name}); \
  void group##name(Harness& harness, const TestFormat& format)

#endif  // NYBBLE_TESTS_CONFORMANCE_HARNESS_H_
