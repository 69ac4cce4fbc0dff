// How the kernels of the masked product cut it up. They go by entries, so uneven lines cost
// nothing.
#pragma once

#include "cuda/launch.cuh"

namespace sparse_ext::cuda {

// The task with its divisors. A patch is a rectangle of a block.
template <class T>
struct Sample : SddmmTask {
  using Sum = Accumulator<T>;

  int patch_rows;
  int patch_columns;
  Divisor entries;
  Divisor lines;
  Divisor down;
  Divisor across;
  int64_t patches;
  Scale<Sum> scaled;
  Sum filler;

  Sample(const SddmmTask& task, int rows, int columns)
      : SddmmTask(task),
        patch_rows(rows),
        patch_columns(columns),
        entries(pattern.nse),
        lines(pattern.lines),
        down(ceil_div(block_rows, rows)),
        across(ceil_div(block_columns, columns)),
        patches(copies * pattern.nse * down.value() * across.value()),
        scaled(scale),
        filler(fill.as<Sum>()) {}

  // What a line's sums take of the depth.
  __device__ Range depth_of(int64_t line) const {
    return groups ? groups[lines.divide(line)] : Range{0, depth};
  }

  __device__ void store(int64_t place, Sum sum) const {
    static_cast<T*>(out)[place] =
        static_cast<T>(keep != nullptr && !keep[place] ? filler : scaled(sum));
  }
};

template <class T>
struct Patch {
  // In one copy of the pattern, the patch of an entry that is so many down and across.
  __device__ Patch(const Sample<T>& s, int64_t copy, int64_t line, int64_t entry, int64_t down,
                   int64_t across) {
    const Division at = s.lines.split(line);
    const int64_t matrix = copy * s.pattern.matrices + at.quotient;
    const Range own = s.depth_of(line);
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
