// The shared tests on real GPUs, with a rank on each of up to four. As an application would, it
// loads NCCL or RCCL and makes the communicators itself.

#include <dlfcn.h>

#include <cstdlib>
#include <string>

#include "absl/strings/match.h"
#include "nybble/registry.h"
#include "tests/sharding/ranks.h"

namespace nybble::testing::conformance {
namespace {

constexpr int kMostRanks = 4;

// Made once, because that takes seconds, and never destroyed.
struct Clique {
  std::string kind;
  std::vector<void*> communicators;
};

absl::StatusOr<Clique> MakeClique(const std::string& kind, const char* library_name) {
  NYBBLE_RETURN_IF_ERROR(CreateBackend(kind).status());
  int ranks = 1;
  while (ranks < kMostRanks && CreateBackend(kind + ":" + std::to_string(ranks)).ok()) ++ranks;
  void* library = dlopen(library_name, RTLD_NOW);
  if (library == nullptr) return Unavailable("%s", dlerror());
  const auto init_all =
      reinterpret_cast<int (*)(void**, int, const int*)>(dlsym(library, "ncclCommInitAll"));
  Clique clique = {kind, std::vector<void*>(ranks)};
  const int result = init_all(clique.communicators.data(), ranks, nullptr);
  if (result != 0) return Internal("ncclCommInitAll gave %d", result);
  return clique;
}

// HIP is also present when it is built for NVIDIA, where there is no RCCL.
absl::StatusOr<Clique> MakeAnyClique() {
  absl::StatusOr<Clique> hip = MakeClique("hip", "librccl.so.1");
  if (hip.ok() || (CreateBackend("hip").ok() && !CreateBackend("cuda").ok())) return hip;
  return MakeClique("cuda", "libnccl.so.2");
}

}  // namespace

void OnEveryRank(const RankBody& body) {
  static const auto* const clique = new absl::StatusOr<Clique>(MakeAnyClique());
  const char* required = std::getenv("NYBBLE_REQUIRE");
  if (absl::IsUnavailable(clique->status()) &&
      (required == nullptr || !absl::StrContains(required, "cuda"))) {
    GTEST_SKIP() << clique->status();
  }
  ASSERT_OK(*clique);
  std::vector<std::shared_ptr<ComputeBackend>> backends;
  std::vector<Communicator> communicators;
  for (void* communicator : (*clique)->communicators) {
    backends.push_back(
        Must(CreateBackend((*clique)->kind + ":" + std::to_string(backends.size()))));
    communicators.push_back(Must(AdoptNcclCommunicator(*backends.back(), communicator)));
  }
  RunRanks(backends, std::move(communicators), body);
}

}  // namespace nybble::testing::conformance
