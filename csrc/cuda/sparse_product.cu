// Sparse x sparse, with a group of lanes for each line of the result and no memory beyond it.
#include "core/portable/sparse_product.h"

#include "cuda/group.cuh"
#include "cuda/kernels.h"

namespace sparse_ext::cuda {
namespace {

constexpr int kMostWordsPerLane = 32;

// A warp marks a line's columns in a window of bits, which starts at the first one that is left.
// They come out sorted: counted into `starts` or, if that is null, written.
__global__ void product_pattern(const __grid_constant__ SparseProductTask task, int words_per_lane,
                                int64_t* starts) {
  const Group warp(kWarp);
  const int words = words_per_lane * kWarp;
  unsigned* window = shared_memory<unsigned>() + threadIdx.x / kWarp * words;
  unsigned* own = window + warp.lane() * words_per_lane;
  for (int word = warp.lane(); word < words; word += kWarp) {
    window[word] = 0;
  }
  for (int64_t line = warp.index(); line < task.x.all_lines(); line += warp.count()) {
    const Range xs = task.x.checked_line(line);
    int64_t done = 0;
    for (int64_t first = xs.size() > 0 ? 0 : INT64_MAX; first != INT64_MAX;) {
      warp.sync();
      int64_t next = INT64_MAX;
      for (int64_t entry = xs.begin + warp.lane(); entry < xs.end; entry += kWarp) {
        const Range ys = task.y.checked_line(task.x.plain[entry]);
        for (int64_t term = first_at_least(task.y.plain, ys.begin, ys.end, first); term < ys.end;
             ++term) {
          const int64_t bit = task.y.plain[term] - first;
          if (bit >= int64_t{words} * 32) {
            next = smaller(next, first + bit);
            break;
          }
          atomicOr(window + bit / 32, 1U << bit % 32);
        }
      }
      warp.sync();
      int count = 0;
      for (int word = 0; word < words_per_lane; ++word) {
        count += __popc(own[word]);
      }
      const int before = warp.sum_before(count);
      int64_t place = starts == nullptr ? task.out.offsets[line] + done + before : 0;
      for (int word = 0; count > 0 && word < words_per_lane; ++word) {
        const int64_t column = first + int64_t{warp.lane() * words_per_lane + word} * 32;
        for (unsigned bits = own[word]; starts == nullptr && bits != 0; bits &= bits - 1) {
          task.out.plain.set(place++, column + __ffs(static_cast<int>(bits)) - 1);
        }
        own[word] = 0;
      }
      done += warp.from_lane(before + count, kWarp - 1);
      first = warp.reduce(next, [](int64_t a, int64_t b) { return smaller(a, b); });
    }
    if (starts != nullptr && warp.lane() == 0) {
      starts[line + 1] = done;
    }
  }
}

void launch_pattern(Stream stream, const SparseProductTask& task, int64_t* starts) {
  // An odd number keeps the lanes' words in different banks.
  const int words_per_lane = static_cast<int>(
      smaller<int64_t>(ceil_div(task.y.width, int64_t{32} * kWarp), kMostWordsPerLane) | 1);
  launch(one_group_each(stream, task.x.all_lines(), kWarp, words_per_lane * sizeof(unsigned)),
         product_pattern, task, words_per_lane, starts);
}

template <class T, bool kIsSingle>
__global__ void multiply_sparse_lines(const __grid_constant__ SparseProductTask task, int lanes) {
  const Group group(lanes);
  const Compressed& indexed = task.transposes ? task.x : task.out;
  for (int64_t line = group.index(); line < task.x.all_lines(); line += group.count()) {
    portable::multiply_sparse_line<T, kIsSingle>(
        task, line, group, portable::SearchedLine{indexed, indexed.checked_line(line)});
  }
}

int64_t mean_line(const Compressed& pattern) {
  return ceil_div(pattern.nse, larger<int64_t>(pattern.all_lines(), 1));
}

}  // namespace

void count_product(Stream stream, const SparseProductTask& task, int64_t, int64_t* starts) {
  launch_pattern(stream, task, starts);
}

void write_product_pattern(Stream stream, const SparseProductTask& task) {
  launch_pattern(stream, task, nullptr);
}

void multiply_sparse(Stream stream, const SparseProductTask& task) {
  const bool is_single = task.rows * task.depth * task.columns == 1;
  const int lanes =
      group_size_for(!is_single        ? task.columns
                     : task.transposes ? mean_line(task.out)
                                       : smaller(mean_line(task.y), mean_line(task.out)));
  with_wide_number(task.element, [&](auto number) {
    using T = decltype(number);
    launch(one_group_each(stream, task.x.all_lines(), lanes),
           is_single ? multiply_sparse_lines<T, true> : multiply_sparse_lines<T, false>, task,
           lanes);
  });
}

}  // namespace sparse_ext::cuda
