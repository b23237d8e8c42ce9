#include "tests/conformance/harness.h"

#include <iostream>
#include <vector>

#include "absl/strings/str_format.h"
#include "nybble/extensions.h"

namespace nybble::testing {
namespace conformance {
namespace {

// Thrown by `Must`, and caught before the test returns.
struct FailedCall {
  absl::Status status;
  const char* file;
  int line;
};

std::vector<Declaration>& Declarations() {
  static std::vector<Declaration> declarations;
  return declarations;
}

void ReportFailedCalls(const ConformanceTarget& target, const std::function<void()>& body) {
  try {
    body();
  } catch (const FailedCall& call) {
    if (target.allow_unimplemented && absl::IsUnimplemented(call.status)) {
      GTEST_SKIP() << call.status;
    }
    ADD_FAILURE_AT(call.file, call.line) << call.status;
  }
}

class ConformanceTest : public ::testing::Test {
 public:
  ConformanceTest(ConformanceTarget target, std::function<void(Harness&)> body)
      : target_(std::move(target)), body_(std::move(body)) {}

  void TestBody() override {
    ReportFailedCalls(target_, [&] {
      Harness harness(target_, Must(target_.create()));
      body_(harness);
      harness.ReportRefusals();
      Must(harness.stream().Synchronize());
    });
  }

 private:
  ConformanceTarget target_;
  std::function<void(Harness&)> body_;
};

void Register(const ConformanceTarget& target, const Declaration& declaration,
              const std::string& suffix, const std::function<void(Harness&)>& body) {
  ::testing::RegisterTest((target.name + "/" + declaration.group).c_str(),
                          (declaration.name + suffix).c_str(), nullptr, nullptr, declaration.file,
                          declaration.line, [=] { return new ConformanceTest(target, body); });
}

}  // namespace

void Must(const absl::Status& status, const char* file, int line) {
  if (!status.ok()) throw FailedCall{status, file, line};
}

bool Declare(const Declaration& declaration) {
  Declarations().push_back(declaration);
  return true;
}

Harness::Harness(const ConformanceTarget& target, std::shared_ptr<ComputeBackend> backend)
    : target_(target), backend_(std::move(backend)), stream_(Must(backend_->CreateStream())) {}

void Harness::Contain(const std::function<void()>& body) const { ReportFailedCalls(target_, body); }

void Harness::ForEachKernel(const std::function<void()>& body) {
  body();
  auto* control = backend_->FindExtension<KernelControl>();
  if (control == nullptr) return;
  for (const std::string& name : control->KernelNames()) {
    SCOPED_TRACE("kernel " + name);
    Must(control->Force(name));
    forced_kernel_ = name;
    Contain(body);
  }
  forced_kernel_.clear();
  Must(control->Force(""));
}

bool Harness::ForcedKernelRefuses(const Operation& product) {
  if (forced_kernel_.empty()) return false;
  ++offered_[forced_kernel_];
  const absl::Status status = backend_->Supports(product);
  if (!absl::IsUnimplemented(status)) return false;
  ++refused_[forced_kernel_];
  first_refusal_.Update(status);
  return true;
}

void Harness::ReportRefusals() const {
  if (refused_.empty()) return;
  std::string text;
  for (const auto& [kernel, count] : refused_) {
    absl::StrAppendFormat(&text, "%s %d of %d, ", kernel, count, offered_.at(kernel));
  }
  absl::StrAppendFormat(&text, "first with: %s", first_refusal_.message());
  ::testing::Test::RecordProperty("refused", text);
  std::cout << "[  REFUSED ] " << text << "\n";
}

}  // namespace conformance

void RegisterConformanceTests(const ConformanceTarget& target) {
  for (const conformance::Declaration& declaration : conformance::Declarations()) {
    if (declaration.body != nullptr) {
      conformance::Register(target, declaration, "", declaration.body);
      continue;
    }
    for (const conformance::TestFormat& format : conformance::TestFormats()) {
      conformance::Register(target, declaration, "/" + format.Name(),
                            [body = declaration.format_body,
                             format](conformance::Harness& harness) { body(harness, format); });
    }
  }
}

}  // namespace nybble::testing
