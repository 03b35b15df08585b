#include "base/thread_pool.h"

#include <algorithm>
#include <atomic>

namespace chunktide {

struct ThreadPool::Loop {
  int64_t count;
  int64_t grain_size;
  Body body;
  std::atomic<int64_t> next_index = 0;
  int worker_count = 0;  // Guarded by the pool's mutex.

  void RunRemainingRanges() {
    for (int64_t begin = next_index.fetch_add(grain_size); begin < count;
         begin = next_index.fetch_add(grain_size)) {
      body(begin, std::min(count, begin + grain_size));
    }
  }
};

ThreadPool::ThreadPool(int thread_count) {
  for (int i = 1; i < thread_count; ++i) workers_.emplace_back([this] { RunWorker(); });
}

ThreadPool::~ThreadPool() {
  const MutexLock lock(mutex_);
  stopping_ = true;
  loop_added_.notify_all();
}

void ThreadPool::ParallelFor(int64_t count, int64_t grain_size, Body body) {
  Loop loop{count, grain_size, body};
  if (count <= grain_size || workers_.empty()) return loop.RunRemainingRanges();
  {
    const MutexLock lock(mutex_);
    active_loops_.push_back(&loop);
  }
  loop_added_.notify_all();
  loop.RunRemainingRanges();
  const MutexLock lock(mutex_);
  active_loops_.remove(&loop);
  while (loop.worker_count > 0) mutex_.Wait(workers_finished_);
}

void ThreadPool::RunWorker() {
  const MutexLock lock(mutex_);
  while (!stopping_) {
    if (active_loops_.empty()) {
      mutex_.Wait(loop_added_);
      continue;
    }
    Loop* loop = active_loops_.front();
    ++loop->worker_count;
    mutex_.Unlock();
    loop->RunRemainingRanges();
    mutex_.Lock();
    active_loops_.remove(loop);
    if (--loop->worker_count == 0) workers_finished_.notify_all();
  }
}

}  // namespace chunktide
