// Runs the portable kernels on a GPU. See core/portable/positions.h.
#pragma once

#include "cuda/launch.cuh"

namespace sparse_ext::cuda {

template <class F>
__global__ void for_each_kernel(int64_t count, const __grid_constant__ F f) {
  for (int64_t i = thread_index(); i < count; i += thread_count()) {
    f(i);
  }
}

template <class F>
__global__ void for_each_range_kernel(int64_t count, const __grid_constant__ F f) {
  for (int64_t i = thread_index(); i < count; i += thread_count()) {
    f(i, i + 1);
  }
}

constexpr int kItemsPerThread = 8;

// A warp takes a run of items, 32 neighbours at a time, so that accesses coalesce and only each
// thread's first item needs a full search for its line.
template <class OfLine, class F>
__device__ void visit_items(const Compressed& pattern, const Divisor& per_entry,
                            const OfLine& of_line, const F& f) {
  constexpr int kRun = kWarp * kItemsPerThread;
  const int64_t items = pattern.nse * per_entry.value();
  for (int64_t first = thread_index() / kWarp * kRun + threadIdx.x % kWarp; first < items;
       first += thread_count() * kItemsPerThread) {
    int64_t line = pattern.line_of(per_entry.divide(first));
    for (int64_t i = first; i < smaller(first + kRun, items); i += kWarp) {
      const Division item = per_entry.split(i);
      line = pattern.line_of(item.quotient, line);
      f(of_line(line), item.quotient, item.remainder);
    }
  }
}

inline int64_t blocks_for_items(int64_t items) {
  return ceil_div(items, int64_t{kThreads} * kItemsPerThread);
}

template <class OfLine, class F>
__global__ void for_each_item_kernel(const __grid_constant__ Compressed pattern, Divisor per_entry,
                                     const __grid_constant__ OfLine of_line,
                                     const __grid_constant__ F f) {
  visit_items(pattern, per_entry, of_line, f);
}

template <class F, class OfLine, class G>
__global__ void for_each_and_entries_kernel(int64_t count, const __grid_constant__ F f,
                                            const __grid_constant__ Compressed pattern,
                                            const __grid_constant__ OfLine of_line,
                                            const __grid_constant__ G g) {
  for (int64_t i = thread_index(); i < count; i += thread_count()) {
    f(i);
  }
  if (pattern.plain.data != nullptr) {
    visit_items(pattern, Divisor(), of_line, g);
  }
}

struct Executor {
  static constexpr int64_t kChunk = 1;
  static constexpr int kPieceBytes = 0;
  static constexpr int64_t kLongestRun = 128;

  template <class F>
  static void for_each(Stream stream, int64_t count, const F& f, int64_t /*weight*/ = 1) {
    launch(one_thread_each(stream, count), for_each_kernel<F>, count, f);
  }

  template <class F>
  static void for_each_range(Stream stream, int64_t count, const F& f, int64_t /*weight*/ = 1) {
    launch(one_thread_each(stream, count), for_each_range_kernel<F>, count, f);
  }

  template <class OfLine, class F>
  static void for_each_item(Stream stream, const Compressed& pattern, const Divisor& per_entry,
                            const OfLine& of_line, const F& f) {
    launch({stream, blocks_for_items(pattern.nse * per_entry.value())},
           for_each_item_kernel<OfLine, F>, pattern, per_entry, of_line, f);
  }

  template <class F, class OfLine, class G>
  static void for_each_and_entries(Stream stream, int64_t count, const F& f, int64_t /*weight*/,
                                   const Compressed& pattern, const OfLine& of_line, const G& g) {
    const int64_t entries = pattern.plain.data != nullptr ? pattern.nse : 0;
    launch({stream, larger(one_thread_each(stream, count).blocks, blocks_for_items(entries))},
           for_each_and_entries_kernel<F, OfLine, G>, count, f, pattern, of_line, g);
  }

  static void zero(Stream stream, void* data, int64_t bytes) {
    if (bytes > 0) {
      check(cudaMemsetAsync(data, 0, bytes, static_cast<cudaStream_t>(stream)));
    }
  }

  static __device__ void atomic_store(int64_t* place, int64_t value) {
    atomicExch(reinterpret_cast<unsigned long long*>(place),
               static_cast<unsigned long long>(value));
  }

  // For values that are not negative.
  static __device__ void atomic_max(int64_t* place, int64_t value) {
    atomicMax(reinterpret_cast<unsigned long long*>(place), static_cast<unsigned long long>(value));
  }
};

}  // namespace sparse_ext::cuda
