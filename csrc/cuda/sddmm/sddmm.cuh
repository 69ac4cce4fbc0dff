// How the kernels of the masked product cut it up. They go by entries, so uneven lines cost
// nothing.
#pragma once

#include "cuda/cuts.cuh"
#include "cuda/scratch.h"

namespace sparse_ext::cuda {

// The task with its divisors. A patch is a rectangle of a block.
//
// If few results have a long depth, that is split. Each split then counts as a copy of the pattern,
// and its sums go to `partials`.
template <class T>
struct Sample : SddmmTask {
  using Sum = Accumulator<T>;

  static constexpr int64_t kShortestSplit = 512;

  int patch_rows;
  int patch_columns;
  Divisor entries;
  Divisor lines;
  Divisor down;
  Divisor across;
  Divisor splits;
  int64_t patches;
  Sum* partials = nullptr;
  Scale<Sum> scaled;
  Sum filler;

  // Unsplit, the task is the work of so many `warps`.
  Sample(const SddmmTask& task, int rows, int columns, int64_t warps)
      : SddmmTask(task),
        patch_rows(rows),
        patch_columns(columns),
        entries(pattern.nse),
        lines(pattern.lines),
        down(ceil_div(block_rows, rows)),
        across(ceil_div(block_columns, columns)),
        splits(smaller(smaller<int64_t>(8 * kBusyBlocks / larger<int64_t>(warps, 1), kBusyBlocks),
                       depth / kShortestSplit)),
        patches(copies * splits.value() * pattern.nse * down.value() * across.value()),
        scaled(scale),
        filler(fill.as<Sum>()) {}

  // Of one copy.
  SPARSE_HD int64_t results() const { return pattern.nse * block_rows * block_columns; }

  // What a line's sums take of the depth. A split starts on a whole panel.
  __device__ Range depth_of(int64_t copy, int64_t line) const {
    const Range all = experts ? experts[lines.divide(line)] : Range{0, depth};
    const int64_t each = (splits.divide(all.size()) + 32) / 32 * 32;
    const int64_t begin = smaller(all.begin + splits.split(copy).remainder * each, all.end);
    return {begin, smaller(begin + each, all.end)};
  }

  __device__ void finish(int64_t place, Sum sum) const {
    static_cast<T*>(out)[place] =
        static_cast<T>(keep != nullptr && !keep[place] ? filler : scaled(sum));
  }

  __device__ void store(int64_t place, Sum sum) const {
    partials != nullptr ? void(partials[place] = sum) : finish(place, sum);
  }
};

template <class T>
__global__ void join_splits(const __grid_constant__ Sample<T> s, Divisor results) {
  for (int64_t i = thread_index(); i < s.copies * results.value(); i += thread_count()) {
    const auto [copy, place] = results.split(i);
    Accumulator<T> sum{};
#pragma unroll 8
    for (int64_t split = 0; split < s.splits.value(); ++split) {
      sum += s.partials[(copy * s.splits.value() + split) * results.value() + place];
    }
    s.finish(i, sum);
  }
}

// Calls sample(s), which launches a kernel, and then adds up the splits.
template <class T, class Launcher>
void sample_in_splits(Stream stream, Sample<T> s, const Launcher& sample) {
  const int64_t joined = s.splits.value() > 1 ? s.copies * s.results() : 0;
  const Scratch<Accumulator<T>> partials(stream, joined * s.splits.value());
  s.partials = partials.data();
  sample(s);
  launch(one_thread_each(stream, joined), join_splits<T>, s, Divisor(s.results()));
}

// The work of the tile kernels in warps, whatever their tile.
inline int64_t warps_for_blocks(const SddmmTask& task) {
  const int64_t rows = ceil_div(task.block_rows, 32);
  return task.copies * rows * ceil_div(task.pattern.nse * task.block_columns, 64);
}

template <class T>
struct Patch {
  // In one copy of the pattern, the patch of an entry that is so many down and across.
  __device__ Patch(const Sample<T>& s, int64_t copy, int64_t line, int64_t entry, int64_t down,
                   int64_t across) {
    const Division at = s.lines.split(line);
    const int64_t matrix = s.splits.divide(copy) * s.pattern.matrices + at.quotient;
    const Range own = s.depth_of(copy, line);
    depth = own.size();
    row = down * s.patch_rows;
    column = across * s.patch_columns;
    x = static_cast<const T*>(s.x.data) + s.x.start(matrix) +
        (at.remainder * s.block_rows + row) * s.x.row_stride + own.begin * s.x.column_stride;
    y = static_cast<const T*>(s.y_transposed.data) + s.y_transposed.start(matrix) +
        (s.pattern.checked_plain(entry) * s.block_columns + column) * s.y_transposed.row_stride +
        own.begin * s.y_transposed.column_stride;
    place = ((copy * s.pattern.nse + entry) * s.block_rows + row) * s.block_columns + column;
  }

  // In the order of the result.
  static __device__ Patch at(const Sample<T>& s, int64_t index) {
    const Division columns = s.across.split(index);
    const Division rows = s.down.split(columns.quotient);
    const auto [copy, entry] = s.entries.split(rows.quotient);
    return {s, copy, s.pattern.line_of(entry), entry, rows.remainder, columns.remainder};
  }

  int64_t depth;
  int64_t row;
  int64_t column;
  const T* x;
  const T* y;
  int64_t place;
};

}  // namespace sparse_ext::cuda
