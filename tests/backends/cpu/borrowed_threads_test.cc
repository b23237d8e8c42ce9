#include "nybble/borrowed_threads.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <cfenv>
#include <latch>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "backends/cpu/thread_pool.h"
#include "nybble/registry.h"
#include "tests/support/status_matchers.h"

namespace nybble::cpu {
namespace {

using Member = absl::FunctionRef<void(int)>;
constexpr std::int64_t kWorthSharing = 1 << 20;

thread_local int team_number = -1;

// Its helpers round upwards, as an application's threads might.
auto TeamOf(int size) {
  return [size](Member member) {
    std::vector<std::jthread> helpers;
    for (int number = 1; number < size; ++number) {
      helpers.emplace_back([=] {
        team_number = number;
        std::fesetround(FE_UPWARD);
        member(number);
        EXPECT_EQ(std::fegetround(), FE_UPWARD);
      });
    }
    team_number = 0;
    member(0);
  };
}

TEST(BorrowedThreads, DoAllTheTasksInPlaceOfThePoolsOwn) {
  ThreadPool pool(2);
  std::mutex mutex;
  std::set<int> members;
  pool.RunOnTeam(4, TeamOf(4), [&] {
    EXPECT_EQ(pool.threads(), 4);
    std::latch together(4);
    pool.ForEach(4, kWorthSharing, [&](std::int64_t) {
      together.arrive_and_wait();
      EXPECT_EQ(std::fegetround(), FE_TONEAREST);
      const std::lock_guard lock(mutex);
      members.insert(team_number);
    });
  });
  EXPECT_THAT(members, ::testing::ElementsAre(0, 1, 2, 3));
  EXPECT_EQ(pool.threads(), 2);
}

TEST(BorrowedThreads, MayBeFewerOrMoreThanAskedForInSeveralTeamsAtOnce) {
  ThreadPool pool(2);
  std::vector<std::jthread> leaders;
  for (const int size : {1, 2, 5}) {
    leaders.emplace_back([&pool, size] {
      std::vector<int> visits(100);
      for (int time = 0; time < 10; ++time) {
        pool.RunOnTeam(3, TeamOf(size), [&] {
          for (int job = 0; job < time; ++job) {
            pool.ForEach(100, kWorthSharing, [&](std::int64_t task) { ++visits[task]; });
          }
        });
      }
      EXPECT_THAT(visits, ::testing::Each(45));
    });
  }
}

TEST(BorrowedThreads, ReturnTheStatusOfTheWorkOrWhyItDidNotRun) {
  using ::nybble::testing::StatusIs;
  ASSERT_OK_AND_ASSIGN(const auto backend, CreateBackend("cpu"));
  auto* threads = backend->FindExtension<BorrowedThreads>();
  const auto work = [] { return NotFound("it ran"); };
  const auto no_team = [](Member) {};
  EXPECT_THAT(threads->Run(2, TeamOf(2), work), StatusIs(absl::StatusCode::kNotFound, "it ran"));
  EXPECT_THAT(threads->Run(0, TeamOf(1), work), StatusIs(absl::StatusCode::kInvalidArgument));
  EXPECT_THAT(threads->Run(2, no_team, work),
              StatusIs(absl::StatusCode::kInvalidArgument, "member 0"));
}

}  // namespace
}  // namespace nybble::cpu
