#ifndef NYBBLE_BACKENDS_CPU_THREAD_POOL_H_
#define NYBBLE_BACKENDS_CPU_THREAD_POOL_H_

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "backend/fork_guard.h"
#include "nybble/borrowed_threads.h"

namespace nybble::cpu {

// Threads that start with the first work that is worth sharing. Any thread may use it, and callers
// take turns.
//
// A caller waits only for tasks that have begun, and never for a thread. So a thread that the
// system is not running costs nothing: the others take its share.
class ThreadPool {
 public:
  using Task = absl::FunctionRef<void(std::int64_t i)>;

  // The caller counts as one of the `threads`.
  explicit ThreadPool(int threads) : shares_(threads) {}
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  // Those that a `ForEach` from this thread would use.
  int threads() const;

  // Calls `task(i)` for i from 0 to `count` - 1, and returns when all are done. A task must not
  // throw, and takes about as long as reading `bytes_each` bytes of memory. It runs in the default
  // floating-point environment, whatever the application has chosen for its own thread.
  void ForEach(std::int64_t count, std::int64_t bytes_each, Task task);

  // Runs `work`, which must not throw, as member 0 of `team`. Its calls of `ForEach` are shared
  // with the other members, and neither use nor wait for this pool's threads.
  void RunOnTeam(int threads, BorrowedThreads::Team team, absl::FunctionRef<void()> work) const;

 private:
  // Two lines, because processors fetch them in pairs.
  static constexpr int kApart = 128;

  struct Job {
    Task task;
    std::int64_t first = 0;  // Shares count from here.
  };

  // The tasks of one thread that have not begun. It takes them from the front, so that it reads
  // memory in order, and other threads take them from the back.
  class alignas(kApart) Share {
   public:
    void Assign(std::int64_t first, std::int64_t end);
    std::optional<std::int64_t> Take(bool from_front);

   private:
    std::atomic<std::uint64_t> range_ = 0;  // The first in the low half, and the end in the high.
  };

  // A number that threads wait on. They spin for a while, and then sleep.
  class alignas(kApart) Signal {
   public:
    std::uint32_t value() const { return value_; }
    // Wakes nobody.
    void Set(std::uint32_t value) { value_ = value; }
    std::uint32_t Add(std::int64_t step) { return value_ += static_cast<std::uint32_t>(step); }
    void Wake();
    void SleepWhile(std::uint32_t value);

   private:
    std::atomic<std::uint32_t> value_ = 0;
    std::atomic<int> sleepers_ = 0;
  };

  int size() const { return static_cast<int>(shares_.size()); }
  void RunShared(const Job& job, std::int64_t count);
  // Takes tasks until none is left, from share `own` first.
  void Help(int own);

  bool StartWorkers(int count);
  void StopWorkers();
  void Dismiss();
  // Helps with each job until it is dismissed, and calls `rest` while it waits for the next.
  void Work(int own, void (*rest)());

  const ForkGuard fork_guard_;
  std::mutex turn_;  // Held by the caller whose job it is. It guards the next two.
  int sharers_ = 0;  // The threads that there are, with the caller. Zero until they start.
  std::vector<pthread_t> workers_;

  std::vector<Share> shares_;
  // A worker reads it only while it holds a task, which keeps the job from ending.
  alignas(kApart) std::optional<Job> job_;
  std::atomic<int> numbered_workers_ = 0;
  std::atomic<bool> is_stopping_ = false;
  Signal jobs_;        // Counts them.
  Signal unfinished_;  // The job's tasks.
};

}  // namespace nybble::cpu

#endif  // NYBBLE_BACKENDS_CPU_THREAD_POOL_H_
