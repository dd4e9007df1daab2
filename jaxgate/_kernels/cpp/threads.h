// Shares tasks among XLA's own threads.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <new>
#include <thread>

#include "simd.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Input = ffi::Buffer<ffi::F32>;
using Output = ffi::ResultBuffer<ffi::F32>;

#define RETURN_IF_FAILED(...) \
  if (ffi::Error error = (__VA_ARGS__); error.failure()) return error

inline ffi::Error out_of_memory() {
  return {ffi::ErrorCode::kResourceExhausted, "a CPU kernel ran out of memory"};
}

// Tasks must depend on shapes alone, so that the number of threads never changes a result.
// The caller works too, and waits only for tasks that have started: a busy pool cannot deadlock it.
inline ffi::Error run_tasks(ffi::ThreadPool& pool, Index count, const std::function<void(Index)>& task) {
  struct Progress {
    std::atomic<Index> claimed{0}, finished{0};
    std::atomic<bool> out_of_memory{false};
  };
  auto progress = std::make_shared<Progress>();  // outlives this call, for helpers that wake late
  auto work = [progress, count, task = &task] {
    for (Index index; (index = progress->claimed++) < count; ++progress->finished) {
      try {
        (*task)(index);
      } catch (const std::bad_alloc&) {
        progress->out_of_memory = true;
      }
    }
  };
  for (Index helper = 1; helper < std::min(count, pool.num_threads()); ++helper)
    pool.Schedule(decltype(work)(work));
  work();
  while (progress->finished < count) std::this_thread::yield();
  return progress->out_of_memory ? out_of_memory() : ffi::Error::Success();
}
