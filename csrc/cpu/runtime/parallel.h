// Threads and scratch memory for CPU kernels.
#pragma once

#include <cstdlib>
#include <memory>
#include <vector>

#include "core/pattern.h"

namespace sparse_ext::cpu {

// The threads worth using for work of `cost`, in units of about a nanosecond.
int threads_for(double cost);

void run_on_threads(int threads, void (*body)(const void* context, int thread),
                    const void* context);

// Calls f(thread) once for each thread in [0, threads), and rethrows the first exception.
template <class F>
void on_threads(int threads, const F& f) {
  if (threads == 1) {
    f(0);
    return;
  }
  run_on_threads(
      threads, [](const void* context, int thread) { (*static_cast<const F*>(context))(thread); },
      &f);
}

// Hands out [0, count) to whichever thread is free.
// Each has a cache line to itself, since threads take from their own queues at once.
class alignas(64) TaskQueue {
 public:
  explicit TaskQueue(int64_t count) : count_(count) {}

  bool take(int64_t& task) {
    task = __atomic_fetch_add(&next_, 1, __ATOMIC_RELAXED);
    return task < count_;
  }

 private:
  int64_t next_ = 0;
  int64_t count_;
};

// Calls f(task) for each task in [0, count), whose total cost is `cost`.
template <class F>
void parallel_tasks(int64_t count, double cost, const F& f) {
  TaskQueue queue(count);
  on_threads(static_cast<int>(smaller<int64_t>(threads_for(cost), larger<int64_t>(count, 1))),
             [&](int) {
               for (int64_t task = 0; queue.take(task);) {
                 f(task);
               }
             });
}

// Where part `part` begins when [0, count) is cut into `parts` nearly equal ones.
inline int64_t part_begin(int64_t count, int64_t parts, int64_t part) {
  return count / parts * part + smaller(count % parts, part);
}

// Calls f(for_each_task) on each thread, where for_each_task(g) calls g(task) for some of [0,
// count). A thread starts on a stretch of its own, where it reuses what it has in cache, and then
// helps others.
template <class F>
void on_threads_with_own_tasks(int threads, int64_t count, const F& f) {
  std::vector<TaskQueue> queues;
  queues.reserve(threads);
  for (int i = 0; i < threads; ++i) {
    queues.emplace_back(part_begin(count, threads, i + 1) - part_begin(count, threads, i));
  }
  on_threads(threads, [&](int thread) {
    f([&](const auto& run) {
      for (int turn = 0; turn < threads; ++turn) {
        const int owner = (thread + turn) % threads;
        for (int64_t i = 0; queues[owner].take(i);) {
          run(part_begin(count, threads, owner) + i);
        }
      }
    });
  });
}

// Calls f(begin, end) over a partition of [0, count), where each index costs `weight`. A few parts
// per thread even out the load, and are long enough that threads fault in different pages.
template <class F>
void parallel_ranges(int64_t count, int64_t weight, const F& f) {
  const double cost = static_cast<double>(count) * static_cast<double>(weight);
  const int threads = threads_for(cost);
  const int64_t parts = smaller<int64_t>(count, threads == 1 ? 1 : 4 * threads);
  parallel_tasks(parts, cost, [&](int64_t task) {
    // Tasks that run at the same time lie far apart.
    const int64_t part = parts == 4 * threads ? task % threads * 4 + task / threads : task;
    f(part_begin(count, parts, part), part_begin(count, parts, part + 1));
  });
}

// Calls f(for_each_part) on each thread, where for_each_part(g) calls g(lines) for some parts of
// the pattern's lines. They have about equal numbers of entries plus lines, each of cost `weight`.
template <class F>
void on_threads_with_lines(const Compressed& pattern, double weight, const F& f) {
  struct WorkBefore {
    const Compressed& pattern;
    int64_t operator[](int64_t line) const {
      return pattern.checked_entries(line, line).begin + line;
    }
  };
  const int64_t work = pattern.nse + pattern.all_lines();
  const int threads = threads_for(static_cast<double>(work) * weight);
  const int64_t parts = threads == 1 ? 1 : 16 * threads;
  std::vector<int64_t> bounds(parts + 1, pattern.all_lines());
  bounds[0] = 0;
  for (int64_t part = 1; part < parts; ++part) {
    bounds[part] = first_at_least(WorkBefore{pattern}, bounds[part - 1], pattern.all_lines(),
                                  part_begin(work, parts, part));
  }
  on_threads_with_own_tasks(threads, parts, [&](const auto& for_each_task) {
    f([&](const auto& g) {
      for_each_task([&](int64_t part) { g(Range{bounds[part], bounds[part + 1]}); });
    });
  });
}

// The same for threads that keep nothing between parts.
template <class F>
void parallel_lines(const Compressed& pattern, double weight, const F& f) {
  on_threads_with_lines(pattern, weight, [&](const auto& for_each_part) { for_each_part(f); });
}

// Of the largest cache, or more than any has if that is unknown.
size_t last_cache_bytes();
int64_t first_cache_bytes();  // For data.
// Whether to read so many bytes with kPassingThrough, which spares a table that they index.
bool should_pass_through(size_t bytes);

// From this size on, memory is aligned to huge pages and asks for them: first touch of small pages
// costs several times more than most kernels.
constexpr size_t kLargeAllocation = size_t{1} << 21;

// Aligned to at least 64 bytes. Null if there is no memory.
void* allocate_aligned(size_t bytes);
void release_aligned(void* data);

// Uninitialized memory that only grows.
template <class T>
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(int64_t count) { reserve(count); }

  // Growing does not keep the contents.
  T* reserve(int64_t count) {
    if (count > capacity_) {
      const bool is_countable = count <= INT64_MAX / static_cast<int64_t>(sizeof(T));
      data_.reset(is_countable ? static_cast<T*>(allocate_aligned(count * sizeof(T))) : nullptr);
      SPARSE_REQUIRE(data_ != nullptr, "not enough memory", " for ", count, " scratch elements");
      capacity_ = count;
    }
    return data();
  }

  T* data() const { return data_.get(); }

 private:
  struct Free {
    void operator()(T* data) const { release_aligned(data); }
  };

  std::unique_ptr<T, Free> data_;
  int64_t capacity_ = 0;
};

}  // namespace sparse_ext::cpu
