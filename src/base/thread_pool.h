#pragma once

#include <condition_variable>
#include <cstdint>
#include <list>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/mutex.h"

namespace chunktide {

class ParallelExecutor {
 public:
  using Body = absl::FunctionRef<void(int64_t begin, int64_t end)>;

  virtual ~ParallelExecutor() = default;
  // Partitions [0, count) at multiples of `grain_size`, and calls `body`, which must not throw.
  virtual void ParallelFor(int64_t count, int64_t grain_size, Body body) = 0;
};

// Runs fork-join loops, which several threads may start concurrently. It replaces OpenMP, whose
// thread count launchers set to 1 and whose idle threads spin on cores that the model needs.
class ThreadPool final : public ParallelExecutor {
 public:
  // `thread_count` includes the calling thread, which also executes ranges of its loop.
  explicit ThreadPool(int thread_count);
  ~ThreadPool() override;

  int thread_count() const { return static_cast<int>(workers_.size()) + 1; }

  void ParallelFor(int64_t count, int64_t grain_size, Body body) override;

 private:
  struct Loop;
  void RunWorker();

  Mutex mutex_;
  std::condition_variable loop_added_;
  std::condition_variable workers_finished_;
  std::list<Loop*> active_loops_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> workers_;
};

}  // namespace chunktide
