// What the backend finds out about its machine, and how it treats host memory.

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "absl/cleanup/cleanup.h"
#include "backends/cpu/host.h"
#include "backends/cpu/nodes.h"
#include "nybble/extensions.h"
#include "nybble/registry.h"
#include "tests/support/status_matchers.h"

namespace nybble::cpu {
namespace {

using ::nybble::testing::StatusIs;

// A folder in place of the system's files.
class CpuHostFiles : public ::testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(mkdtemp(root_.data()), nullptr); }
  void TearDown() override { std::filesystem::remove_all(root_); }

  void Write(const std::string& path, const char* text) const {
    std::filesystem::create_directories(std::filesystem::path(root_ + path).parent_path());
    std::ofstream(root_ + path) << text;
  }

  std::string root_ = ::testing::TempDir() + "host-XXXXXX";
};

TEST_F(CpuHostFiles, GiveTheLeastQuotaOfTheControlGroups) {
  EXPECT_EQ(QuotaCores(root_), std::nullopt);
  Write("/proc/self/cgroup", "0::/pod/app\n");
  Write("/sys/fs/cgroup/pod/app/cpu.max", "max 100000\n");
  EXPECT_EQ(QuotaCores(root_), std::nullopt);
  Write("/sys/fs/cgroup/cpu.max", "850000 100000\n");
  EXPECT_EQ(QuotaCores(root_), 8);
  Write("/sys/fs/cgroup/pod/cpu.max", "50000 100000\n");
  EXPECT_EQ(QuotaCores(root_), 1);

  Write("/proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/job\n");
  Write("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  Write("/sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  Write("/sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "300000\n");
  Write("/sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(QuotaCores(root_), 3);

  Write("/proc/meminfo", "MemFree: 1 kB\nMemAvailable: 9 kB\n");
  EXPECT_EQ(AvailableBytes(root_), 9 * 1024);
  Write("/proc/self/cgroup", "0::/pod/app\n");
  Write("/sys/fs/cgroup/pod/app/memory.max", "max\n");
  Write("/sys/fs/cgroup/pod/memory.max", "5000\n");
  Write("/sys/fs/cgroup/pod/memory.stat", "file 2000\nanon 1000\n");
  EXPECT_EQ(AvailableBytes(root_), 4000);
}

TEST_F(CpuHostFiles, GiveTheNodesOfSomeCores) {
  const auto nodes_of = [&](std::initializer_list<int> numbers) {
    cpu_set_t cores = {};
    for (const int number : numbers) CPU_SET(number, &cores);
    return NodesOf(cores, root_);
  };
  EXPECT_EQ(nodes_of({0}), 0);
  Write("/sys/devices/system/node/node0/cpulist", "0-3,8-11\n");
  Write("/sys/devices/system/node/node1/cpulist", "\n");  // It has only memory.
  Write("/sys/devices/system/node/node3/cpulist", "4,6-7,12\n");
  EXPECT_EQ(nodes_of({0, 11}), 0b1);
  EXPECT_EQ(nodes_of({5, 13}), 0);
  EXPECT_EQ(nodes_of({12}), 0b1000);
  EXPECT_EQ(nodes_of({3, 7}), 0b1001);
}

TEST(CpuHost, SpreadPagesAlternateBetweenTheNodes) {
  constexpr std::size_t kBytes = 1 << 20;
  void* pages = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const absl::Cleanup unmap = [&] { munmap(pages, kBytes); };
  int policy = -1;
  std::uint64_t nodes[16] = {};
  const auto ask = [&] {
    return syscall(SYS_get_mempolicy, &policy, nodes, 8 * sizeof(nodes), pages,
                   std::int64_t{MPOL_F_ADDR}) == 0;
  };
  if (!ask()) GTEST_SKIP() << "this system has no memory policies, or does not allow them";
  ASSERT_TRUE(Spread({static_cast<std::byte*>(pages), kBytes}, ~std::uint64_t{0}));
  ASSERT_TRUE(ask());
  EXPECT_EQ(policy, MPOL_INTERLEAVE);
  EXPECT_NE(nodes[0], 0);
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
