#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

#include "nybble/nybble.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::HasSubstr;

std::string Outcome(std::string_view name) {
  const auto backend = CreateBackend(name);
  return backend.ok() ? (*backend)->Describe().backend : backend.status().ToString();
}

class RegistryTest : public ::testing::Test {
 protected:
  void SetUp() override {
    unsetenv("NYBBLE_BACKEND");
    unsetenv("NYBBLE_BACKEND_PATH");
    // A machine that has a GPU then behaves like one that has none.
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    setenv("HIP_VISIBLE_DEVICES", "", 1);
    fs::create_directory(folder_);
  }
  void TearDown() override { fs::remove_all(folder_); }

  const fs::path folder_ =
      fs::temp_directory_path() / ("nybble-registry-" + std::to_string(getpid()));
  const fs::path plugin_ = folder_ / "libnybble-cuda.so";
};

TEST_F(RegistryTest, WithoutAGpuAutoIsTheCpuAndCudaSaysWhy) {
  EXPECT_EQ(Outcome("auto"), "cpu");
  EXPECT_THAT(
      Outcome("cuda"),
      AllOf(HasSubstr("UNAVAILABLE"),
            ::testing::ContainsRegex(NYBBLE_HAS_CUDA ? "driver|device" : "no cuda plug-in")));
  const std::vector<BackendInfo> backends = ListBackends();
  const auto cuda = std::ranges::find(backends, "cuda", &BackendInfo::name);
  ASSERT_NE(cuda, backends.end());
  EXPECT_EQ(cuda->status.ToString(), Outcome("cuda"));
  EXPECT_EQ(std::ranges::find(backends, "cpu", &BackendInfo::name)->devices.size(), 1);
}

TEST_F(RegistryTest, TheEnvironmentDecidesOnlyAutoAndNeverFallsBack) {
  setenv("NYBBLE_BACKEND", "mock:42", 1);
  EXPECT_EQ(CreateBackend().value()->DeviceName(), "MockDevice:42");
  EXPECT_EQ(Outcome("cpu"), "cpu");
  setenv("NYBBLE_BACKEND", "cuda", 1);
  EXPECT_THAT(Outcome("auto"), HasSubstr("UNAVAILABLE: NYBBLE_BACKEND=cuda"));
  setenv("NYBBLE_BACKEND", "", 1);
  EXPECT_EQ(Outcome("auto"), "cpu");
}

TEST_F(RegistryTest, NamesWhatIsWrongWithAName) {
  EXPECT_THAT(Outcome("tpu"),
              AllOf(HasSubstr("NOT_FOUND"), HasSubstr("\"tpu\""), HasSubstr("cpu, mock")));
  for (const char* name : {"mock:", "mock:-1", "mock:1x", "mock:99999999999"}) {
    EXPECT_THAT(Outcome(name), HasSubstr("is not a device number")) << name;
  }
}

TEST_F(RegistryTest, AnApplicationAddsItsOwnBackend) {
  const BackendFactory factory = {.create = [](int index, const BackendOptions& /*options*/) {
    return CreateBackend("mock:" + std::to_string(index + 100));
  }};
  ASSERT_EQ(RegisterBackend("my-own", factory), absl::OkStatus());
  EXPECT_EQ(CreateBackend("my-own:7").value()->DeviceName(), "MockDevice:107");
  EXPECT_EQ(ListBackends().back().devices.at(0).name, "MockDevice:100");
  for (const char* name : {"my-own", "cpu", "auto", "", "a:b"}) {
    EXPECT_TRUE(absl::IsInvalidArgument(RegisterBackend(name, factory))) << name;
  }
  EXPECT_TRUE(absl::IsInvalidArgument(RegisterBackend("empty", {})));
}

TEST_F(RegistryTest, RefusesPluginsThatAreDamagedOrOfAnotherBuild) {
  setenv("NYBBLE_BACKEND_PATH", folder_.c_str(), 1);
  std::ofstream(plugin_) << "not a library";
  EXPECT_THAT(Outcome("cuda"), HasSubstr("cannot load " + plugin_.string()));
  fs::copy_file(NYBBLE_FOREIGN_PLUGIN, plugin_, fs::copy_options::overwrite_existing);
  EXPECT_THAT(Outcome("cuda"), HasSubstr("another build (Nybble 0.0.0)"));
}

TEST_F(RegistryTest, AutoSaysWhatItPassesOverUnlessThatIsAbsent) {
  std::vector<std::string> reasons;
  const BackendOptions options = {
      .on_fallback = [&](const absl::Status& reason) { reasons.emplace_back(reason.message()); }};
  EXPECT_EQ(CreateBackend("auto", options).value()->Describe().backend, "cpu");
  EXPECT_THAT(reasons, ::testing::IsEmpty());

  // A folder of its own, since a library stays loaded under its path.
  const fs::path folder = folder_ / "two devices";
  fs::create_directory(folder);
  fs::copy_file(NYBBLE_STAND_IN_PLUGIN, folder / plugin_.filename());
  setenv("NYBBLE_BACKEND_PATH", folder.c_str(), 1);
  EXPECT_EQ(CreateBackend("auto", options).value()->DeviceName(), "MockDevice:1");
  EXPECT_THAT(reasons, ::testing::ElementsAre("cuda:0: no code for it"));
  const BackendInfo cuda = ListBackends().front();
  EXPECT_EQ(cuda.devices.at(0).name, "new");
  EXPECT_EQ(cuda.unusable_devices.at(0).name, "old");
}

TEST_F(RegistryTest, APluginOnThePathHasTheNameOfItsFile) {
  for (const char* name : {"libnybble-theirs.so", "libnybble-cpu.so", "libnybble-mpi.so"}) {
    fs::copy_file(NYBBLE_STAND_IN_PLUGIN, folder_ / name);
  }
  EXPECT_THAT(Outcome("theirs"), HasSubstr("NOT_FOUND"));
  setenv("NYBBLE_BACKEND_PATH", folder_.c_str(), 1);
  EXPECT_EQ(CreateBackend("theirs:1").value()->DeviceName(), "MockDevice:1");
  EXPECT_EQ(ListBackends().back().name, "theirs");
  EXPECT_EQ(Outcome("cpu"), "cpu");
  EXPECT_EQ(Outcome("auto"), "cpu");
  EXPECT_THAT(Outcome("mpi"), HasSubstr("NOT_FOUND"));
}

TEST_F(RegistryTest, WithoutAGpuAutoLoadsNoVendorsMathLibrary) {
  ASSERT_EQ(Outcome("auto"), "cpu");
  std::ifstream maps("/proc/self/maps");
  const std::string loaded(std::istreambuf_iterator<char>(maps), {});
  EXPECT_THAT(loaded, AllOf(HasSubstr("libnybble"), ::testing::Not(HasSubstr("libcublas"))));
}

TEST_F(RegistryTest, NeverLoadsFromTheWorkingDirectory) {
  fs::copy_file(NYBBLE_FOREIGN_PLUGIN, plugin_);
  const fs::path earlier = fs::current_path();
  fs::current_path(folder_);
  setenv("NYBBLE_BACKEND_PATH", ".::", 1);
  EXPECT_THAT(Outcome("cuda"), ::testing::Not(HasSubstr("another build")));
  fs::current_path(earlier);
}

TEST_F(RegistryTest, AForkedChildIsRefusedItsParentsBackendAndMakesItsOwn) {
  auto backend = CreateBackend("cpu").value();
  Stream stream = backend->CreateStream().value();
  const float one[] = {1};
  const pid_t child = fork();
  if (child == 0) {
    const bool is_refused = absl::IsFailedPrecondition(stream.Synchronize()) &&
                            absl::IsFailedPrecondition(backend->Matmul(one, one, 1, 1, 1).status());
    stream = {};
    backend = CreateBackend("cpu").value();
    _exit(is_refused && backend->Matmul(one, one, 1, 1, 1).ok() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(stream.Synchronize(), absl::OkStatus());
}

}  // namespace
}  // namespace nybble
