// Strided operands in the form that the product loops read: rows of the accumulator type.
#pragma once

#include <cmath>
#include <utility>

#include "cpu/runtime/parallel.h"
#include "cpu/simd/routines.h"

namespace sparse_ext::cpu {

template <class T>
simd::Tile<T> tile_at(const Matrices& matrices, int64_t matrix, int64_t row, int64_t column) {
  return {static_cast<T*>(matrices.data) + matrices.start(matrix) + row * matrices.row_stride +
              column * matrices.column_stride,
          matrices.row_stride, matrices.column_stride};
}

template <class Stored>
bool is_usable_in_place(const Matrices& matrices, int64_t columns) {
  return std::is_same_v<Stored, Accumulator<Stored>> &&
         (matrices.column_stride == 1 || columns == 1);
}

// A row length that keeps rows aligned, and off the same few cache sets.
template <class T>
int64_t staged_stride(int64_t columns) {
  constexpr auto kLine = static_cast<int64_t>(64 / sizeof(T));
  return columns < kLine ? columns : (ceil_div(columns, kLine) | 1) * kLine;
}

// The matrices of a batch without those that broadcasting repeats.
class Distinct {
 public:
  explicit Distinct(const Matrices& batch) : matrices(batch), numbers_(batch.start) {
    IndexMap& own = matrices.start;
    own = {};
    int axes = 0;
    for (int axis = 0; axis <= numbers_.outermost; ++axis) {
      if (numbers_.stride[axis] != 0) {
        own.outermost = axes++;
        own.size[own.outermost] = numbers_.size[axis];
        own.stride[own.outermost] = std::exchange(numbers_.stride[axis], own.count);
        own.count *= numbers_.size[axis].value();
      }
    }
  }

  int64_t count() const { return matrices.start.count; }
  bool has_repeats() const { return count() < numbers_.count; }

  // The batch again, where distinct matrix i is at data + i * size.
  Matrices batch_in(void* data, int64_t size, int64_t row_stride) const {
    Matrices batch{data, numbers_, row_stride, 1};
    for (int axis = 0; axis <= numbers_.outermost; ++axis) {
      batch.start.stride[axis] *= size;
    }
    return batch;
  }

  Matrices matrices;

 private:
  IndexMap numbers_;
};

// Copies distinct matrices `which` into `buffer` with all threads. The result starts at the first.
template <class Stored, class T>
Matrices stage_rows(const Distinct& from, Range which, int64_t rows, int64_t columns,
                    Scratch<T>& buffer) {
  constexpr int64_t kStrip = 64;
  const int64_t stride = staged_stride<T>(columns);
  T* to = buffer.reserve(which.size() * rows * stride);
  const int64_t strips = ceil_div(rows, kStrip);
  parallel_ranges(which.size() * strips, 1 + smaller(rows, kStrip) * columns / 8,
                  [&](int64_t begin, int64_t end) {
                    for (int64_t i = begin; i < end; ++i) {
                      const int64_t row = i % strips * kStrip;
                      simd::arithmetic<Stored>().widen(
                          tile_at<const Stored>(from.matrices, which.begin + i / strips, row, 0),
                          {to + (i / strips * rows + row) * stride, stride, 1},
                          smaller(kStrip, rows - row), columns);
                    }
                  });
  return from.batch_in(to, rows * stride, stride);
}

template <class Stored, class T>
void widen_run(const Stored* from, T* to, int64_t count) {
  simd::arithmetic<Stored>().widen({from, 0, 1}, {to, 0, 1}, 1, count);
}

template <class Stored, class T>
void narrow_run(const T* from, Stored* to, int64_t count) {
  simd::arithmetic<Stored>().narrow({from, 0, 1}, {to, 0, 1}, 1, count);
}

// How many columns of blocks the lines take together, each with `row_bytes` for each of its own
// columns: as many as the L1 cache holds, or else half the L2 cache, or more if a line would have
// too few entries in them. INT64_MAX if the L2 cache would not hold those either.
inline int64_t run_length(const Compressed& pattern, int64_t block_columns, int64_t row_bytes,
                          bool is_for_l1 = true) {
  constexpr double kL1Bytes = 24 * 1024;
  constexpr double kL2Bytes = 256 * 1024;
  const double fewest_terms = is_for_l1 ? 12 : 256;
  const auto bytes = static_cast<double>(block_columns * row_bytes);
  const auto width = static_cast<double>(pattern.width);
  const double terms =
      static_cast<double>(pattern.nse * block_columns) / static_cast<double>(pattern.all_lines());
  const double runs =
      std::floor(smaller(terms / fewest_terms, is_for_l1 ? width * bytes / kL1Bytes + 0.8
                                                         : width * bytes / kL2Bytes * 2 - 0.5));
  const double run = std::ceil(width / larger(runs, 1.0));
  return run * bytes > kL2Bytes ? INT64_MAX : static_cast<int64_t>(run);
}

// Scales the sums of the rows from stacked line `line` on, and adds their bias.
template <class Stored, class T = Accumulator<Stored>>
void finish_sums(const SpmmTask& task, int64_t line, simd::Tile<T> sums, int64_t rows,
                 int64_t columns) {
  if (!task.scale.is_one() || task.bias != nullptr) {
    const T scale = task.scale.as<T>();
    simd::arithmetic<Stored>().scale_and_shift(
        sums, rows, columns, task.scale.is_one() ? nullptr : &scale,
        task.bias == nullptr ? nullptr
                             : static_cast<const Stored*>(task.bias) + line * task.block_rows);
  }
}

// Scales or fills the sums for the result's places from `first` on. They are already there, unless
// they are wider.
template <class Stored, class T>
void finish_samples(const SddmmTask& task, T* sums, int64_t first, int64_t count) {
  if (task.keep != nullptr || !task.scale.is_one()) {
    simd::arithmetic<Stored>().scale_or_fill(sums, count, task.scale.as<T>(),
                                             task.keep == nullptr ? nullptr : task.keep + first,
                                             task.fill.as<T>());
  }
  if constexpr (!std::is_same_v<Stored, T>) {
    narrow_run(sums, static_cast<Stored*>(task.out) + first, count);
  }
}

}  // namespace sparse_ext::cpu
