#include "backends/cpu/thread_pool.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cfenv>
#include <chrono>
#include <limits>
#include <utility>

#include "absl/cleanup/cleanup.h"

namespace nybble::cpu {
namespace {

// Less than this takes a few microseconds, which is what sharing it would cost.
constexpr double kBytesWorthSharing = 128 << 10;

constexpr std::int64_t kMostSharedTasks = std::numeric_limits<std::int32_t>::max();

// A worker looks for the next job for this long, which covers the gaps in a model's step.
constexpr std::chrono::microseconds kIdleTime(2000);
// A caller's last tasks end within about this. If not, their thread may have lost its core, and
// sleeping offers it this one.
constexpr std::chrono::microseconds kFinishTime(100);

void Pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Looks until `is_done()` or the time is up, and calls `rest` every microsecond or so.
template <typename IsDone, typename Rest>
void Spin(std::chrono::microseconds time, const IsDone& is_done, const Rest& rest) {
  constexpr int kLooks = 32;
  const auto deadline = std::chrono::steady_clock::now() + time;
  do {
    for (int i = 0; i < kLooks; ++i) {
      if (is_done()) return;
      Pause();
    }
    rest();
  } while (std::chrono::steady_clock::now() < deadline);
}

// Where this thread's work for a pool goes while it leads a team.
struct Loan {
  const ThreadPool* borrower = nullptr;
  ThreadPool* team = nullptr;
};
thread_local Loan current_loan;

// Round to nearest, keep subnormal numbers and trap nothing, until the result is destroyed.
auto UseDefaultFloatEnvironment() {
  std::fenv_t saved = {};
  std::fegetenv(&saved);
  std::fesetenv(FE_DFL_ENV);
  return absl::Cleanup([saved] { std::fesetenv(&saved); });
}

}  // namespace

void ThreadPool::Share::Assign(std::int64_t first, std::int64_t end) {
  range_.store(static_cast<std::uint64_t>(first | end << 32), std::memory_order_release);
}

std::optional<std::int64_t> ThreadPool::Share::Take(bool from_front) {
  for (std::uint64_t range = range_;;) {
    const auto first = static_cast<std::int64_t>(range & 0xFFFFFFFF);
    const auto end = static_cast<std::int64_t>(range >> 32);
    if (first == end) return std::nullopt;
    const std::uint64_t rest = from_front ? range + 1 : range - (std::uint64_t{1} << 32);
    if (range_.compare_exchange_weak(range, rest)) return from_front ? first : end - 1;
  }
}

// A futex has no lock that a thread could be stopped in.
void ThreadPool::Signal::Wake() {
  if (sleepers_ > 0)
    syscall(SYS_futex, &value_, FUTEX_WAKE_PRIVATE, std::numeric_limits<int>::max());
}

void ThreadPool::Signal::SleepWhile(std::uint32_t value) {
  while (value_ == value) {
    ++sleepers_;
    syscall(SYS_futex, &value_, FUTEX_WAIT_PRIVATE, value, nullptr);
    --sleepers_;
  }
}

ThreadPool::~ThreadPool() {
  // A child has none of its parent's threads to wait for.
  if (!fork_guard_.HasForked()) StopWorkers();
}

int ThreadPool::threads() const {
  return current_loan.borrower == this ? current_loan.team->size() : size();
}

void ThreadPool::ForEach(std::int64_t count, std::int64_t bytes_each, Task task) {
  if (current_loan.borrower == this) return current_loan.team->ForEach(count, bytes_each, task);
  const auto environment = UseDefaultFloatEnvironment();  // New threads inherit it.

  if (size() == 1 || count == 1 ||
      static_cast<double>(count) * static_cast<double>(bytes_each) < kBytesWorthSharing) {
    for (std::int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  const std::lock_guard lock(turn_);
  if (sharers_ == 0 && !StartWorkers(size() - 1)) {
    // At the system's limit, it leaves half to the application.
    const int half = static_cast<int>(workers_.size()) / 2;
    StopWorkers();
    StartWorkers(half);
  }
  if (sharers_ == 0) sharers_ = static_cast<int>(workers_.size()) + 1;
  for (Job job = {task}; job.first < count; job.first += kMostSharedTasks) {
    RunShared(job, std::min(count - job.first, kMostSharedTasks));
  }
}

void ThreadPool::RunOnTeam(int threads, BorrowedThreads::Team team,
                           absl::FunctionRef<void()> work) const {
  ThreadPool shared(threads);
  shared.sharers_ = threads;
  team([&](int member) {
    if (member == 0) {
      const Loan outer = std::exchange(current_loan, {this, &shared});
      work();
      current_loan = outer;
      shared.Dismiss();
    } else if (member > 0 && member < threads) {
      const auto environment = UseDefaultFloatEnvironment();
      // The application waits for every member, so one that gave up its core would hold it up.
      shared.Work(member, [] {});
    }
  });
}

void ThreadPool::RunShared(const Job& job, std::int64_t count) {
  job_.emplace(job);
  unfinished_.Set(static_cast<std::uint32_t>(count));
  for (std::int64_t i = 0; i < sharers_; ++i) {
    shares_[i].Assign(count * i / sharers_, count * (i + 1) / sharers_);
  }
  jobs_.Add(1);
  jobs_.Wake();
  Help(0);
  Spin(kFinishTime, [&] { return unfinished_.value() == 0; }, [] {});
  while (const std::uint32_t left = unfinished_.value()) unfinished_.SleepWhile(left);
}

void ThreadPool::Help(int own) {
  for (int step = 0; step < size(); ++step) {
    Share& share = shares_[(own + step) % size()];
    std::int64_t done = 0;
    for (; const std::optional<std::int64_t> task = share.Take(/*from_front=*/step == 0); ++done) {
      job_->task(job_->first + *task);
    }
    if (done != 0 && unfinished_.Add(-done) == 0) return unfinished_.Wake();
  }
}

bool ThreadPool::StartWorkers(int count) {
  const auto work = [](void* pool) -> void* {
    auto& self = *static_cast<ThreadPool*>(pool);
    // Yielding lets a thread with work have this core, and does so while this one holds no task.
    self.Work(++self.numbered_workers_, [] { sched_yield(); });
    return nullptr;
  };
  workers_.reserve(count);
  for (pthread_t worker = {}; std::ssize(workers_) < count; workers_.push_back(worker)) {
    if (pthread_create(&worker, nullptr, work, this) != 0) return false;
  }
  return true;
}

void ThreadPool::Dismiss() {
  is_stopping_ = true;
  jobs_.Add(1);
  jobs_.Wake();
}

void ThreadPool::StopWorkers() {
  Dismiss();
  for (const pthread_t worker : workers_) pthread_join(worker, nullptr);
  workers_.clear();
  numbered_workers_ = 0;
  is_stopping_ = false;
}

void ThreadPool::Work(int own, void (*rest)()) {
  for (std::uint32_t seen = jobs_.value(); !is_stopping_; seen = jobs_.value()) {
    Help(own);
    Spin(kIdleTime, [&] { return jobs_.value() != seen; }, rest);
    jobs_.SleepWhile(seen);
  }
}

}  // namespace nybble::cpu
